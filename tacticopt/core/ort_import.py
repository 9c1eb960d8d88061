"""Importing ONNX Runtime, which from 1.21 on may abort its process on ARM with cores offline.

That is the state of a Jetson in its lower power modes. An abort cannot be caught, so there a child
process tries first.
"""

import platform
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

from tacticopt.core.children import how_it_ended, with_last_words
from tacticopt.core.errors import MachineError

_OFFLINE_CORES = Path("/sys/devices/system/cpu/offline")
# Some releases get as far as their first session.
_TRIAL = """
import sys
sys.path[:] = sys.argv[1:]
import onnxruntime
from contextlib import suppress
with suppress(Exception):
    from onnxruntime.datasets import get_example
    onnxruntime.InferenceSession(get_example("sigmoid.onnx"), providers=["CPUExecutionProvider"])
"""
_REINSTALL = "Run: pip install --force-reinstall onnxruntime"


def import_onnxruntime() -> Any:
    is_risky = "onnxruntime" not in sys.modules and _has_arm_cores_offline()
    if is_risky and (failure := failure_in_a_child()):
        raise failure
    try:
        import onnxruntime
    except ImportError as error:
        raise MachineError(
            f"ONNX Runtime cannot be imported: {error}.", "Install it with: pip install onnxruntime"
        ) from error
    return onnxruntime


@cache
def failure_in_a_child() -> MachineError | None:
    command = [sys.executable, "-c", _TRIAL, *sys.path]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if not done.returncode:
        return None
    cause = f"A process that starts ONNX Runtime {how_it_ended(done.returncode)}"
    cure = (
        "From 1.21 on it does so on ARM while cores are offline. Run: pip install "
        "'onnxruntime==1.20.*'. Or choose a power mode with all cores (sudo nvpmodel), though an "
        "engine is stored for the mode that it was tuned in."
    )
    return MachineError(
        with_last_words(cause, done.stderr.decode(errors="replace")),
        cure if done.returncode < 0 and _has_arm_cores_offline() else _REINSTALL,
    )


def _has_arm_cores_offline() -> bool:
    try:
        return platform.machine() == "aarch64" and bool(_OFFLINE_CORES.read_text().strip())
    except OSError:
        return False
