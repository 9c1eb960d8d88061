"""What a forked child must leave alone: its parent's CUDA state, locks and thread pools."""

import ctypes
import os
from collections.abc import Callable

FORK_CURE = (
    'Start processes with multiprocessing.get_context("spawn"), or fork before anything uses the '
    "GPU, and call tacticopt.load in each of them."
)


def unless_forked(release: Callable[[], object]) -> Callable[[], None]:
    """`release` in this process. In a forked child, what it refers to is never destroyed."""
    owner = os.getpid()

    def guarded() -> None:
        if os.getpid() == owner:
            release()
        else:
            # Native destructors would wait for threads that the child lacks, or call into CUDA.
            # Any reference from Python would be dropped when the interpreter exits.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(release))

    return guarded
