"""Holding back Ctrl-C and SIGTERM while a process cannot answer them yet.

A command imports this before it can handle a signal, so it imports next to nothing.
"""

import signal
import sys

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# The exit status after either.
INTERRUPTED = 130


def hold_signals(is_held: bool) -> bool:
    """Set whether they wait, in this thread and in what it starts. Returns whether they did."""
    if sys.platform == "win32":
        return False
    how = signal.SIG_BLOCK if is_held else signal.SIG_UNBLOCK
    return signal.SIGINT in signal.pthread_sigmask(how, STOP_SIGNALS)
