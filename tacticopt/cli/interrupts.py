"""Signal handling: Ctrl-C and SIGTERM end a command promptly, even inside native code."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

INTERRUPTED = 130
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# The grace period for cleanup. Exiting without cleanup is safe, as the store survives a kill.
_GRACE_S = 3.0


@contextmanager
def prompt_interrupts(announce: Callable[[], None]) -> Iterator[None]:
    """Turn any exception that ends the block after a signal into KeyboardInterrupt.

    If the block outlasts the grace period, since native code is busy or a library has swallowed the
    exception, a watchdog thread calls `announce` and ends the process.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    was_signalled, is_over = False, threading.Event()

    def on_signal(number: int, frame: object) -> None:
        nonlocal was_signalled
        # A second signal would only interrupt the cleanup.
        if not was_signalled:
            was_signalled = True
            raise KeyboardInterrupt

    # Python runs a handler only between its own instructions, but writes to this socket at once.
    listener, alarm = socket.socketpair()
    alarm.setblocking(False)
    earlier_alarm = signal.set_wakeup_fd(alarm.fileno(), warn_on_full_buffer=False)
    # A shell starts background jobs with SIGINT ignored, and they must keep ignoring it.
    heard = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, on_signal) for number in heard}
    threading.Thread(target=_watch, args=(listener, is_over, announce), daemon=True).start()
    try:
        yield
    except Exception as error:
        # An interrupted import, for example, raises a different exception.
        if was_signalled:
            raise KeyboardInterrupt from error
        raise
    finally:
        is_over.set()
        signal.set_wakeup_fd(earlier_alarm)
        alarm.close()
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_IGN if was_signalled else handler or signal.SIG_DFL)


def _watch(listener: socket.socket, is_over: threading.Event, announce: Callable[[], None]) -> None:
    with listener:
        while number := listener.recv(1):
            if number[0] in _SIGNALS and not is_over.wait(_GRACE_S):
                with suppress(OSError, SystemExit):
                    announce()
                os._exit(INTERRUPTED)
