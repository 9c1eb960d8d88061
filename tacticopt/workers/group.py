"""`WorkerGroup`: one task's worker processes across a device pool, and their device locks."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.knobs import Settings
from tacticopt.core.records.record import Environment
from tacticopt.core.records.tensors import ModelInfo
from tacticopt.gpu.lock import POLL_S, WhileWaiting, locks_for_timing_alone
from tacticopt.workers.executors import DevicePool, Executor, Worker
from tacticopt.workers.job_specs import JobSpec
from tacticopt.workers.jobs import JobInputs, Jobs
from tacticopt.workers.turns import IN_TURN, WAITING

A = TypeVar("A", bound=JobSpec)
R = TypeVar("R")

# A worker waits for hundreds of turns, and only the long waits are worth a word.
_LONG_WAIT_S = 3.0


class WorkerGroup:
    def __init__(
        self,
        pool: DevicePool,
        job_inputs: JobInputs,
        logs: Path,
        while_waiting: WhileWaiting,
        while_waiting_briefly: WhileWaiting = nullcontext,
    ) -> None:
        self._pool = pool
        takes_turns = locks_for_timing_alone() and pool.facts.builds_on_host
        self.job_inputs = replace(job_inputs, takes_turns=takes_turns)
        # For how long its workers' waits for their turns have held the driver up.
        self.waited_s = 0.0
        self._while_waiting_briefly = while_waiting_briefly
        self.facts = pool.facts
        self._logs = logs
        self._while_waiting = while_waiting
        self._workers: dict[tuple[Executor, int], Worker] = {}
        self._held: set[str] = set()

    @property
    def device_count(self) -> int:
        return len(self._pool.executors)

    @property
    def source(self) -> BuildInput:
        return self.job_inputs.source

    def now(self) -> float:
        """A clock that stands still while a worker waits for its turn."""
        return time.monotonic() - self.waited_s

    def reference_settings(self, model: ModelInfo) -> Settings:
        return self._pool.ask(lambda executor: executor.reference_settings(model))

    def environment(self) -> Environment:
        return self._pool.ask(lambda executor: executor.environment())

    def worker(self, index: int) -> Worker:
        """The worker with this index. Workers are assigned to executors round-robin."""
        executors = self._pool.executors
        seat, place = divmod(index, len(executors))
        return self._worker_at(executors[place], seat)

    def submit(
        self, job: Callable[[Jobs, A], R], argument: A, needs_device: bool = True
    ) -> Callable[[float], R]:
        """Start a job on the first executor. Returns a function that waits, given a timeout."""
        first = self._pool.executors[0]
        started = {first: self._worker_at(first, 0).submit(job, argument)}

        def result_from(executor: Executor, timeout_s: float) -> R:
            with self._holding([executor] if needs_device else []):
                own = started.pop(executor, None) or self.worker(0).submit(job, argument)
                return own(time.monotonic() + timeout_s)

        return lambda timeout_s: self._pool.ask(lambda executor: result_from(executor, timeout_s))

    def call(self, job: Callable[[Jobs, A], R], argument: A, timeout_s: float) -> R:
        """Run a job on the first executor under its device lock, failing over if it is lost."""
        with self.first_device():
            return self.submit(job, argument)(timeout_s)

    def first_device(self) -> AbstractContextManager[None]:
        return self._holding(self._pool.executors[:1])

    def all_devices(self) -> AbstractContextManager[None]:
        return self._holding(self._pool.executors)

    def host_work(self) -> AbstractContextManager[None]:
        """For work on the host's cores, which leaves a GPU to other searches."""
        return self.all_devices() if self.facts.is_host else nullcontext()

    @contextmanager
    def _holding(self, executors: Sequence[Executor]) -> Iterator[None]:
        if self.job_inputs.takes_turns:
            executors = ()
        with ExitStack() as locks:
            # A global lock order, so that two searches cannot deadlock.
            for executor in sorted(executors, key=lambda each: each.facts.identity):
                if (identity := executor.facts.identity) not in self._held:
                    locks.enter_context(executor.hold(self._while_waiting))
                    self._held.add(identity)
                    locks.callback(self._held.remove, identity)
            yield

    def _sit_out(self, worker: Worker) -> float:
        def waits_for_others() -> bool:
            # Not for one of our own, which might hang, and whose deadline only we can enforce.
            own = (each.phase for each in self._workers.values())
            return worker.phase == WAITING and IN_TURN not in own

        if not waits_for_others():
            return 0.0
        began = time.monotonic()
        for waiting, until in (
            (self._while_waiting_briefly, began + _LONG_WAIT_S),
            (self._while_waiting, math.inf),
        ):
            if waits_for_others():
                with waiting():
                    while waits_for_others() and time.monotonic() < until:
                        time.sleep(POLL_S)
        seconds = time.monotonic() - began
        self.waited_s += seconds
        return seconds

    def stop_idle(self) -> None:
        """Stop all workers but the first, whose telemetry would count them as other processes."""
        first = self.worker(0)
        for worker in self._workers.values():
            if worker is not first:
                worker.stop()

    def stop(self) -> None:
        for worker in self._workers.values():
            worker.stop()

    def _worker_at(self, executor: Executor, seat: int) -> Worker:
        if (executor, seat) not in self._workers:
            log = self._logs / f"worker-{len(self._workers)}.log"
            worker = self._workers[executor, seat] = executor.worker(self.job_inputs, log)
            worker.sit_out = partial(self._sit_out, worker)
        return self._workers[executor, seat]
