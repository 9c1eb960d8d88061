"""The facts about this computer that go into a target and a record."""

import os
import platform
from contextlib import suppress
from pathlib import Path

import numpy as np

from tacticopt.core.record import Environment
from tacticopt.core.version import __version__


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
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
    }
