"""Child processes, which share their parent's import path and never outlive the parent."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tacticopt.core.signals import STOP_SIGNALS, hold_signals

_LIFELINE = "TACTICOPT_LIFELINE"
_PACKAGE = Path(__file__).parent.parent


class Child:
    """Runs `python -m module`, which must call `become_child`. `options` go to Popen."""

    def __init__(self, module: str, arguments: Sequence[str] = (), **options: Any) -> None:
        search_path = [*(Path(entry).absolute() for entry in sys.path if entry), _PACKAGE.parent]
        environment = {"CUDA_MODULE_LOADING": "LAZY", **os.environ}
        environment["PYTHONPATH"] = os.pathsep.join(map(str, search_path))
        # Not the user's folder, where `-m` would let a file shadow a library.
        options.setdefault("cwd", _PACKAGE)
        theirs, ours = os.pipe()
        self._lifeline = os.fdopen(ours, "wb")
        if sys.platform == "linux":
            environment[_LIFELINE], options["pass_fds"] = str(theirs), [theirs]
        if sys.platform == "win32":
            options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
        # The child inherits this, so that no signal reaches it during its imports.
        were_held = hold_signals(True)
        try:
            command = [sys.executable, "-m", module, *arguments]
            self.process: subprocess.Popen[Any] = subprocess.Popen(
                command, env=environment, **options
            )
        finally:
            os.close(theirs)
            hold_signals(were_held)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self._lifeline.close()
        if self.process.stdin:
            with suppress(OSError):
                self.process.stdin.close()


def become_child() -> int:
    """Set up a child process.

    Returns a private descriptor for replies, since native libraries print to standard output.
    """
    # A terminal or a service manager signals the whole group. The parent decides what that means.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    hold_signals(False)
    if sys.platform == "linux" and _LIFELINE in os.environ:
        _die_when_closed(int(os.environ.pop(_LIFELINE)))
        # When memory runs out, losing a child costs one trial, and losing the parent the search.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
    answers = os.dup(1)
    os.dup2(2, 1)
    return answers


def ran_out_of_memory(status: int) -> bool:
    return sys.platform != "win32" and status == -signal.SIGKILL


def how_it_ended(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    return f"died of {name}" + (", likely out of memory" if ran_out_of_memory(status) else "")


def with_last_words(cause: str, output: str) -> str:
    """The cause as a sentence, followed by the last line that the process printed."""
    return ". It last said: ".join([cause, *output.strip().splitlines()[-1:]]).rstrip(".") + "."


def _die_when_closed(pipe: int) -> None:
    """Have the kernel send SIGKILL when the parent's end of the pipe closes.

    A watchdog thread could not run while native code holds the GIL, and PR_SET_PDEATHSIG would fire
    as soon as the thread that started this process ends.
    """
    import fcntl
    import select

    with suppress(OSError):
        fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    watch = select.poll()
    watch.register(pipe)
    if watch.poll(0):
        os._exit(0)
