"""Detects an NVIDIA GPU and its driver's version, without relying on the driver to work.

Only the standard library is needed, so set-up scripts can call this before anything is installed.
"""

import ctypes
import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from tacticopt.core.errors import MachineError

_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"
_SIGNS = ("dev/nvidia[0-9]*", "etc/nv_tegra_release", "dev/nvgpu", "usr/lib/wsl/lib/libcuda.so*")


def has_nvidia_gpu(root: Path = Path("/")) -> bool:
    if sys.platform == "win32":
        return driver_cuda_version() is not None
    if any(any(root.glob(pattern)) for pattern in _SIGNS):
        return True
    for device in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == _NVIDIA_VENDOR and kind.startswith(_DISPLAY_CLASS):
                return True
    return False


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the installed driver serves, or None if there is no driver."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if library.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return None
    return version.value // 1000, version.value % 1000 // 10


def cuda_major() -> int:
    """The CUDA release whose wheels suit this machine's driver."""
    version = driver_cuda_version()
    return 12 if version and version[0] < 13 else 13


def bindings_requirement() -> str:
    return f"cuda-bindings=={cuda_major()}.*"


def tensorrt_requirement(backend: str) -> str:
    return f"{backend}-cu{cuda_major()}"


def driver_failure(error: object) -> MachineError:
    """The error for CUDA failing to start, with the likeliest cure."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not has_nvidia_gpu():
        cure = "This machine has no NVIDIA GPU."
    elif driver_cuda_version() is None:
        cure = (
            "Install NVIDIA's driver (on Ubuntu: sudo ubuntu-drivers install), "
            "or start the container with: docker run --gpus all"
        )
    elif hidden is not None:
        cure = f"CUDA_VISIBLE_DEVICES is {hidden!r}; try: unset CUDA_VISIBLE_DEVICES"
    else:
        cure = (
            "Run nvidia-smi. If it fails too, restart the machine or reinstall the driver; "
            f"if it works: pip install '{bindings_requirement()}'"
        )
    return MachineError(
        f"CUDA does not start: {error}", f"{cure}\nTo use the processor instead, add --backend cpu."
    )


def has_bindings() -> bool:
    return bool(find_spec("cuda") and find_spec("cuda.bindings"))
