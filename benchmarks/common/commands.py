"""Running tacticopt as a command of its own, and checking that the machine can."""

import json
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tacticopt.gpu.presence import has_nvidia_gpu

TACTICOPT = [sys.executable, "-m", "tacticopt"]


def require_gpu() -> None:
    if not has_nvidia_gpu():
        sys.exit("This benchmark measures TensorRT. Run it on a machine with an NVIDIA GPU.")


def command(*words: object) -> dict:
    """Run a tacticopt command, and return its JSON."""
    words = (*TACTICOPT, *words, "--json")
    return json.loads(subprocess.check_output(list(map(str, words))))


def watched(command: list[object]) -> tuple[float, dict[str, int]]:
    """The command's seconds, and the peak resident bytes of each kind of process under it."""
    peaks: dict[str, int] = {}
    started = time.perf_counter()
    with psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as root:
        while root.poll() is None:
            with suppress(psutil.Error, OSError, TypeError):
                for process in (root, *root.children(recursive=True)):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    kind = re.search(r"worker|reference|$", " ".join(process.cmdline()[:3]))[0]
                    peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10
                    peaks[kind or "driver"] = max(peak, peaks.get(kind or "driver", 0))
            time.sleep(0.05)
    if root.returncode:
        sys.exit(f"{command} exited with {root.returncode}")
    return time.perf_counter() - started, peaks
