"""Short turns on a device: with TACTICOPT_LOCK=timing a worker takes the lock, not its driver.

A job has it from loading an engine until it loads the next one or ends. So builds and loads, which
keep only the host busy, go on beside other searches.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tacticopt.backends.protocol import EngineFiles, Runtime, Session
from tacticopt.core.records.progress import BUILD_WATCHER
from tacticopt.gpu.lock import device_lock, holding

# The phase that a worker reports until its turn comes.
WAITING = "waiting for the device"


class Turns:
    def __init__(self, device_id: str | None, clock: Callable[[], float]) -> None:
        """With no `device_id` the driver holds the lock, and a turn is no more than a word."""
        self._lock = device_lock(device_id) if device_id else None
        self._clock = clock
        self._held = ExitStack()
        self._waited_s = 0.0

    def now(self) -> float:
        """A clock that stands still during waits."""
        return self._clock() - self._waited_s

    def take(self) -> None:
        if self._lock:
            self._held.enter_context(holding(self._lock, self._waiting))

    def give_back(self) -> None:
        self._held.close()

    @contextmanager
    def taken(self) -> Iterator[None]:
        self.take()
        with self._held:
            yield

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        began, report = self._clock(), BUILD_WATCHER.get()
        report(WAITING, 0.0)
        yield
        self._waited_s += self._clock() - began
        report("", 0.0)


class RuntimeInTurns:
    """A runtime that loads each engine out of turn, and hands it over when the turn has come."""

    def __init__(self, runtime: Runtime, turns: Turns) -> None:
        self._runtime, self._turns = runtime, turns

    def open(self, plan: EngineFiles) -> Session:
        self._turns.give_back()
        session = self._runtime.open(plan)
        self._turns.take()
        return session

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runtime, name)
