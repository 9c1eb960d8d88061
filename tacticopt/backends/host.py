"""The facts about this computer that go into a target and a record."""

import os
import platform
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from tacticopt.core.records.record import Environment
from tacticopt.core.version import __version__


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def processor_name() -> str:
    for line in (_read("/proc/cpuinfo") or "").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def host_environment() -> Environment:
    return {
        "tacticopt": __version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "os_release": platform.release(),
        "processor": processor_name(),
        "usable_cores": usable_cores(),
        "cpu_governor": _read("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"),
    }


def others_cpu_seconds() -> float | None:
    """Return the total CPU time that other processes have used on our cores, if known."""
    table = _read("/proc/stat")
    if table is None or not hasattr(os, "sched_getaffinity"):
        return None
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = [line.split() for line in table.splitlines() if line.partition(" ")[0] in ours]
    # The columns for user, nice and system time, and for time that a hypervisor took.
    ticks = sum(int(row[column]) for row in rows for column in (1, 2, 3, 8))
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time() if ticks else None


def _read(path: str) -> str | None:
    with suppress(OSError):
        return Path(path).read_text().strip()
    return None
