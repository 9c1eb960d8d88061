"""Reads a Jetson's power mode and GPU clock from files, since it has little or no NVML."""

import re
from contextlib import suppress
from pathlib import Path

_GPU_CLOCKS = ("*.gpu", "*.ga10b", "*.gv11b", "*.gp10b", "gpu-gpc-*")


def power_mode(root: Path = Path("/")) -> str | None:
    """nvpmodel's mode, which changes how many cores run and how fast."""
    with suppress(OSError):
        if mode := re.search(r"pmode:(\d+)", (root / "var/lib/nvpmodel/status").read_text()):
            return str(int(mode[1]))
    return None


def clock_mhz(which: str = "cur", root: Path = Path("/")) -> int | None:
    """The GPU's `cur` or `max` clock."""
    for pattern in _GPU_CLOCKS:
        for path in root.glob(f"sys/class/devfreq/{pattern}/{which}_freq"):
            with suppress(OSError, ValueError):
                return int(path.read_text()) // 1_000_000
    return None
