"""The workers of one piece of work, spread over a pool, and the locks on their devices."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from tacticopt.gpu.lock import WhileWaiting
from tacticopt.tuning.jobs import Jobs, Materials
from tacticopt.tuning.stations import Pool, Station, Worker

A = TypeVar("A")
R = TypeVar("R")


class Crew:
    def __init__(
        self, pool: Pool, materials: Materials, logs: Path, while_waiting: WhileWaiting
    ) -> None:
        self._pool = pool
        self._materials = materials
        self._logs = logs
        self._while_waiting = while_waiting
        self._workers: dict[tuple[Station, int], Worker] = {}
        self._held: set[str] = set()

    def worker(self, index: int) -> Worker:
        """Every station gets a worker before any gets a second."""
        stations = self._pool.stations
        seat, place = divmod(index, len(stations))
        return self._worker_at(stations[place], seat)

    def submit(self, job: Callable[[Jobs, A], R], argument: A) -> Callable[[float], R]:
        """Start a job on the first station. The result waits for it, for so many seconds."""
        started = self._pool.stations[0]
        wait = self._worker_at(started, 0).submit(job, argument)

        def result_from(station: Station, timeout_s: float) -> R:
            with self.devices([station]):
                own = wait if station is started else self.worker(0).submit(job, argument)
                return own(time.monotonic() + timeout_s)

        return lambda timeout_s: self._pool.ask(lambda station: result_from(station, timeout_s))

    def call(self, job: Callable[[Jobs, A], R], argument: A, timeout_s: float) -> R:
        """On the first station, with its device to ourselves; on the next if that one is lost."""
        with self.first_device():
            return self.submit(job, argument)(timeout_s)

    def first_device(self) -> AbstractContextManager[None]:
        return self.devices(self._pool.stations[:1])

    @contextmanager
    def devices(self, stations: Sequence[Station]) -> Iterator[None]:
        with ExitStack() as locks:
            # In one order for everyone, so that two searches cannot each wait for the other.
            for station in sorted(stations, key=lambda each: each.facts.identity):
                if (identity := station.facts.identity) not in self._held:
                    locks.enter_context(station.hold(self._while_waiting))
                    self._held.add(identity)
                    locks.callback(self._held.remove, identity)
            yield

    def stop_idle(self) -> None:
        """All but the first, to which they would count as neighbours."""
        first = self.worker(0)
        for worker in self._workers.values():
            if worker is not first:
                worker.stop()

    def stop(self) -> None:
        for worker in self._workers.values():
            worker.stop()

    def _worker_at(self, station: Station, seat: int) -> Worker:
        if (station, seat) not in self._workers:
            log = self._logs / f"worker-{len(self._workers)}.log"
            self._workers[station, seat] = station.worker(self._materials, log)
        return self._workers[station, seat]
