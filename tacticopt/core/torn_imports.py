"""A fork while another thread imports for tacticopt. That import never ends in the child.

The package loads this module first, so it imports only what Python has at its start.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

# Whether that is so for the latest fork from this process, and for the fork that made it.
_torn = {"child": False, "own": False}


def check_imports() -> None:
    """Raise where an import could wait for ever."""
    if _torn["own"]:
        from tacticopt.core.errors import InputError

        raise InputError(
            "This process was forked while another thread was importing for tacticopt.",
            'Start processes with multiprocessing.get_context("spawn"), or fork before or after '
            "that thread's call.",
        )


def _is_importing(frame: "FrameType | None") -> bool:
    """Whether the stack has an import, and further out a frame of this package."""
    has_import = False
    while frame:
        if has_import and frame.f_globals.get("__name__", "").partition(".")[0] == "tacticopt":
            return True
        has_import |= frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        frame = frame.f_back
    return False


def _before_fork() -> None:
    own = sys._getframe()
    others = [frame for frame in sys._current_frames().values() if frame is not own]
    _torn["child"] = _torn["own"] or any(map(_is_importing, others))
    if _torn["child"]:
        # The child needs this one whole, for its error.
        __import__("tacticopt.core.errors")


if sys.platform != "win32":
    os.register_at_fork(
        before=_before_fork, after_in_child=lambda: _torn.update(own=_torn["child"])
    )
