"""Detects an NVIDIA GPU and its driver's version, without relying on the driver to work.

Only the standard library is needed, so set-up scripts can call this before anything is installed.
"""

import ctypes
import os
import shlex
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tacticopt.core.errors import MachineError
from tacticopt.core.forks import FORK_CURE

_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"
_JETSON_SIGNS = ("etc/nv_tegra_release", "dev/nvgpu")
_SIGNS = ("dev/nvidia[0-9]*", *_JETSON_SIGNS, "usr/lib/wsl/lib/libcuda.so*")
# cuda-bindings 13 knows only this release's revision of cuEventElapsedTime.
_TIMES_WITH_BINDINGS_13 = (12, 8)
# One error, in the words of cuda-bindings and of PyCUDA.
_AFTER_A_FORK = ("CUDA_ERROR_NOT_INITIALIZED", "initialization error")
_CAPABILITY_ATTRIBUTES = (75, 76)


class Dropped(NamedTuple):
    # The GPUs below this compute capability, the first TensorRT without them, and the last with.
    below: tuple[int, int]
    since: tuple[int, int]
    requirement: str


# Pascal, and then Volta.
DROPPED_GPUS = (
    Dropped((7, 0), (10, 0), "tensorrt==8.6.*"),
    Dropped((7, 5), (10, 5), "tensorrt-cu12==10.4.*"),
)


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


def is_jetson(root: Path = Path("/")) -> bool:
    return any((root / sign).exists() for sign in _JETSON_SIGNS)


def driver_library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the installed driver serves, or None if there is no driver."""
    library, version = driver_library(), ctypes.c_int()
    if library is None or library.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return None
    return version.value // 1000, version.value % 1000 // 10


def first_capability() -> tuple[int, ...] | None:
    """The compute capability of the first GPU. This starts CUDA, so it is only for advice."""
    library, device = driver_library(), ctypes.c_int()
    if library is None or library.cuInit(0) or library.cuDeviceGet(ctypes.byref(device), 0):
        return None
    parts = ctypes.c_int(), ctypes.c_int()
    for part, attribute in zip(parts, _CAPABILITY_ATTRIBUTES, strict=True):
        if library.cuDeviceGetAttribute(ctypes.byref(part), attribute, device):
            return None
    return tuple(part.value for part in parts)


def cuda_major() -> int:
    """The CUDA release whose wheels suit this machine's driver."""
    version = driver_cuda_version()
    return 12 if version and version[0] < 13 else 13


def bindings_requirement() -> str:
    return f"cuda-bindings=={cuda_major()}.*"


def tensorrt_requirement(
    backend: str, version: str = "", gpu: tuple[int, ...] | None = None
) -> str:
    """Without a version, the newest that suits `gpu`, a compute capability, or the first GPU."""
    newest = f"{backend}-cu{cuda_major()}"
    if version:
        return f"{newest}=={version}"
    gpu = gpu or first_capability()
    return next((each.requirement for each in DROPPED_GPUS if gpu and gpu < each.below), newest)


def tensorrt_cure(
    backend: str, version: str = "", is_broken: bool = False, gpu: tuple[int, ...] | None = None
) -> str:
    """How to install TensorRT, as a clause. On a Jetson pip's installer refuses."""
    if is_jetson() and backend == "tensorrt":
        jetpack = f"the JetPack release that has {version}" if version else "JetPack's packages"
        return (
            f"install {jetpack} (sudo apt install nvidia-jetpack), and make the environment from "
            "the system's Python: /usr/bin/python3 -m venv --system-site-packages"
        )
    requirement = tensorrt_requirement(backend, version, gpu)
    again = ["--force-reinstall"] if is_broken and not is_jetson() else []
    return f"run: {shlex.join(['pip', 'install', *again, requirement])}"


def timing_failure(bindings: str, driver_cuda: tuple[int, int] | None) -> MachineError | None:
    """The error for cuda-bindings that start on this driver, but cannot time anything."""
    major = int(bindings.partition(".")[0])
    if major < 13 or driver_cuda is None or driver_cuda >= _TIMES_WITH_BINDINGS_13:
        return None
    return MachineError(
        f"cuda-bindings {bindings} cannot time anything on this driver, which serves CUDA "
        f"{driver_cuda[0]}.{driver_cuda[1]}.",
        "Run: pip install 'cuda-bindings==12.*'",
    )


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
    elif any(words in str(error) for words in _AFTER_A_FORK):
        cure = (
            "CUDA says so in a process that was forked from one that had started it. "
            f"{FORK_CURE} If there was no fork, run nvidia-smi."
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
