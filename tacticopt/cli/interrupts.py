"""Signal handling: Ctrl-C and SIGTERM end a command promptly and quietly, wherever they land."""

import _thread
import atexit
import logging
import os
import signal
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NoReturn, TypeVar

from tacticopt.core.signals import INTERRUPTED, STOP_SIGNALS, hold_signals

T = TypeVar("T")

# The grace period for cleanup. Exiting without cleanup is safe, as the store survives a kill.
_GRACE_S = 3.0
_WAKING_S = 0.05


class _Interrupt(KeyboardInterrupt):
    """Unlike its base, it can be referred to weakly."""


class _Resender(weakref.ref[_Interrupt]):
    """Repeats the signal as soon as its exception is dropped.

    Python drops an exception in a weakref callback or a `__del__`, and libraries swallow some. A
    callback in Python would itself be interrupted, so the built-in `interrupt_main` is called with
    this reference, which it reads as the signal's number.
    """

    number: int

    def __index__(self) -> int:
        return self.number


class Interrupts:
    """Runs a command so that a signal ends it with one call of `announce` and no traceback.

    If the cleanup outlasts the grace period, or native code is too busy to begin it, a watchdog
    thread ends the process. A command that owns its process is guarded until the process ends.
    """

    def __init__(self, announce: Callable[[], None], owns_process: bool) -> None:
        self._announce = announce
        self._owns_process = owns_process
        self._announcing = threading.Lock()
        self._is_running = False
        self._was_signalled = False
        self._raised: _Resender | None = None

    def run(self, command: Callable[[], T]) -> T:
        """Signals that were held back until now take effect."""
        with ExitStack() as guarding:
            if threading.current_thread() is threading.main_thread():
                guarding.enter_context(self._listening())
            try:
                try:
                    self._is_running = True
                    hold_signals(False)
                    result = command()
                finally:
                    self._is_running = False
                if self._was_signalled:
                    raise KeyboardInterrupt
                return result
            except BaseException as error:
                # An interrupted import, for example, raises a different exception.
                if not (self._was_signalled or isinstance(error, KeyboardInterrupt)):
                    raise
                self._announce_once()
                sys.exit(INTERRUPTED)

    @contextmanager
    def _listening(self) -> Iterator[None]:
        # Python runs a handler only between its instructions, but writes to this socket at once.
        listener, self._alarm = socket.socketpair()
        self._alarm.setblocking(False)
        earlier_alarm = signal.set_wakeup_fd(self._alarm.fileno(), warn_on_full_buffer=False)
        earlier = _handle_with(self._on_signal)
        if self._owns_process and sys.platform != "win32":
            os.register_at_fork(
                before=partial(hold_signals, True),
                after_in_parent=partial(hold_signals, False),
                after_in_child=_stop_listening,
            )
        is_over = threading.Event()
        threading.Thread(target=self._watch, args=(listener, is_over), daemon=True).start()
        try:
            yield
        finally:
            if self._was_signalled:
                # A handler would be taken away as Python shuts down.
                _handle_with(signal.SIG_IGN)
            if not self._owns_process:
                is_over.set()
                signal.set_wakeup_fd(earlier_alarm)
                self._alarm.close()
                if not self._was_signalled:
                    for number, handler in earlier.items():
                        signal.signal(number, handler or signal.SIG_DFL)
                atexit.unregister(_guard_exit)
                atexit.register(_guard_exit)

    def _on_signal(self, number: int, frame: object) -> None:
        if not self._was_signalled:
            if not self._is_running:
                _exit_now()
            self._was_signalled = True
            _silence_tracebacks()
        # While the exception lives, a second one would only interrupt the cleanup.
        if self._is_running and not self._is_unwinding():
            raise self._new_interrupt(number)

    def _new_interrupt(self, number: int) -> _Interrupt:
        interrupt = _Interrupt()
        self._raised = _Resender(interrupt, _thread.interrupt_main)  # type: ignore[arg-type]
        self._raised.number = number
        return interrupt

    def _is_unwinding(self) -> bool:
        return self._raised is not None and self._raised() is not None

    def _watch(self, listener: socket.socket, is_over: threading.Event) -> None:
        with listener:
            while (number := listener.recv(1)) and number[0] not in STOP_SIGNALS:
                pass
            deadline = time.monotonic() + _GRACE_S
            while number and not is_over.wait(_WAKING_S):
                if time.monotonic() > deadline:
                    self._announce_once()
                    _exit_now()
                is_lost = self._is_running and not self._is_unwinding()
                if (is_lost or not self._was_signalled) and sys.platform != "win32":
                    # Only a signal that the main thread itself gets ends its blocking call.
                    signal.pthread_kill(threading.main_thread().ident or 0, number[0])

    def _announce_once(self) -> None:
        if self._announcing.acquire(blocking=False):
            with suppress(OSError, SystemExit):
                self._announce()


def _handle_with(handler: "signal._HANDLER") -> "dict[int, signal._HANDLER]":
    """Returns the earlier handlers."""
    # A shell starts background jobs with SIGINT ignored, and they must keep ignoring it.
    heard = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    return {number: signal.signal(number, handler) for number in heard}


def _stop_listening() -> None:
    """A forked child, such as a data loader's, dies quietly of a signal, and keeps it to itself."""
    signal.set_wakeup_fd(-1)
    # An exception releases the locks that it shares with its siblings.
    _handle_with(lambda *_: sys.exit(INTERRUPTED))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    hold_signals(False)


def _guard_exit() -> None:
    """Python would print an interrupt in an exit handler, and go on to the next."""
    _handle_with(_exit_now)


def _exit_now(*_: object) -> NoReturn:
    os._exit(INTERRUPTED)


def _silence_tracebacks() -> None:
    """What fails from now on, in finalizers, threads or native imports, fails of the interrupt."""

    def ignore(*_: object) -> None:
        pass

    sys.excepthook = sys.unraisablehook = threading.excepthook = ignore
    logging.disable()
