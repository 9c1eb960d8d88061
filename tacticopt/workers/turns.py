"""Short turns on a device: with TACTICOPT_LOCK=timing a worker takes the lock, not its driver.

A job has it from loading an engine until it loads the next one or ends. So builds and loads, which
keep only the host busy, go on beside other searches.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tacticopt.backends.protocol import EngineFiles, Runtime, Session
from tacticopt.core.records.progress import BUILD_WATCHER
from tacticopt.gpu.lock import holding_device

# The phases that a worker reports before its turn, and during it.
WAITING, IN_TURN = "waiting for the device", "on the device"


class Turns:
    def __init__(self, device_id: str | None, clock: Callable[[], float]) -> None:
        """With no `device_id` the driver holds the lock, and a turn is no more than a word."""
        self._device_id = device_id
        self._clock = clock
        self._held = ExitStack()
        self._waited_s = 0.0

    def now(self) -> float:
        """A clock that stands still during waits."""
        return self._clock() - self._waited_s

    def take(self) -> None:
        """Begin a turn, and end any that this worker has."""
        self.give_back()
        if self._device_id:
            report = BUILD_WATCHER.get()
            self._held.enter_context(holding_device(self._device_id, self._waiting))
            report(IN_TURN, 0.0)
            self._held.callback(report, "", 0.0)

    def give_back(self) -> None:
        self._held.close()

    @contextmanager
    def taken(self) -> Iterator[None]:
        self.take()
        with self._held:
            yield

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        began = self._clock()
        BUILD_WATCHER.get()(WAITING, 0.0)
        yield
        self._waited_s += self._clock() - began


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
