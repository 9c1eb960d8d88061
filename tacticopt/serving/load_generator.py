"""An open-loop load generator with a dynamic batcher, and whether its run met the latency limit.

Arrivals are a schedule and not a thread, so no sender can fall behind and a request costs nothing.
"""

import math
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np

from tacticopt.core.records.serving import LoadRun, ServerConfig
from tacticopt.core.records.tensors import Array

# Runs a batch of a kind and a size, and returns once its outputs are on the host.
RunBatch = Callable[[int, int], object]

# Longer spells with no request in the system are skipped. Poisson arrivals have no memory, so no
# latency changes, and a low rate takes seconds and not hours.
LONGEST_IDLE_S = 0.002

# The fewest requests of which, if none is late, the p99 is shown to be within the limit.
FEWEST_REQUESTS = 459

_LATE_SHARE = 0.01
_RISK = 0.01
# A queue keeps growing if latency rises by more than this share of the time that passes.
_GROWTH = 0.03


@dataclass(frozen=True)
class Responses:
    """Times in seconds. A run that was given up has fewer latencies than arrivals."""

    latencies: Array
    # For each batch, how long it kept its context.
    service_times: Array

    def followed_by(self, later: "Responses") -> "Responses":
        return Responses(
            np.concatenate([self.latencies, later.latencies]),
            np.concatenate([self.service_times, later.service_times]),
        )


def poisson_arrivals(rate_per_s: float, count: int, random: np.random.Generator) -> list[float]:
    """Arrival times at exactly this mean rate, so that no run passes by drawing a light load."""
    times = np.cumsum(random.exponential(size=count))
    arrivals: list[float] = (times * (count / rate_per_s / times[-1])).tolist()
    return arrivals


class Queue:
    """Requests in front of Triton's dynamic batcher, which joins only neighbours of one kind."""

    def __init__(
        self, arrivals: Sequence[float], kinds: Sequence[int], config: ServerConfig
    ) -> None:
        self.arrivals, self.kinds = arrivals, kinds
        self._delay_s, self._limit = config.queue_delay_ms / 1000, config.max_batch
        changes = np.flatnonzero(np.diff(kinds, append=-1)) + 1
        # For each request, the next one of another kind.
        self._stops: list[int] = np.repeat(changes, np.diff(changes, prepend=0)).tolist()

    def due_time(self, head: int) -> float:
        """When the batch that starts with this request may run: it cannot grow, or has waited."""
        due = self.arrivals[head] + self._delay_s
        last = min(head + self._limit - 1, self._stops[head])
        return min(due, self.arrivals[last]) if last < len(self.arrivals) else due

    def batch_end(self, head: int, now: float) -> int:
        """The first request that a batch which starts now leaves in the queue."""
        most = min(head + self._limit, self._stops[head])
        return bisect_right(self.arrivals, now, head + 1, most)


@dataclass
class LoadGenerator:
    """Serves one schedule of arrivals, with a thread for each context."""

    queue: Queue
    # The run is given up once more than `most_late` requests have taken longer than `late_s`.
    late_s: float = math.inf
    most_late: int = 0
    clock: Callable[[], float] = time.perf_counter
    sleep: Callable[[float], None] = time.sleep

    def __post_init__(self) -> None:
        self.arrivals = self.queue.arrivals
        self._forming = threading.Lock()
        self._origin = 0.0
        self._head = self._late = 0
        self._is_stopped = False
        # A list of numbers for each field, since tuples would bring on the garbage collector.
        self._sizes: list[int] = []
        self._started: list[float] = []
        self._finished: list[float] = []
        self._running: set[int] = set()

    def run(self, contexts: Sequence[RunBatch]) -> Responses:
        start = threading.Barrier(len(contexts), self._start)
        with ThreadPoolExecutor(len(contexts)) as threads:
            try:
                for served in [threads.submit(self._serve, each, start) for each in contexts]:
                    served.result()
            finally:
                self._is_stopped = True
                start.abort()
        finished = np.array(self._finished)
        latencies = np.repeat(finished, self._sizes) - self.arrivals[: self._head]
        return Responses(latencies, finished - self._started)

    def _start(self) -> None:
        self._origin = self.clock()

    def _now(self) -> float:
        return self.clock() - self._origin

    def _serve(self, run_batch: RunBatch, start: threading.Barrier) -> None:
        start.wait()
        free_since = 0.0
        try:
            while True:
                with self._forming:
                    if (head := self._head) == len(self.arrivals) or self._is_stopped:
                        return
                    due = self.queue.due_time(head)
                    self._head = end = self.queue.batch_end(head, self._await(due))
                    self._running.add(batch := len(self._sizes))
                    self._sizes.append(end - head)
                    self._started.append(max(due, free_since))
                    self._finished.append(math.nan)
                run_batch(self.queue.kinds[head], end - head)
                self._finished[batch] = free_since = self._now()
                self._running.remove(batch)
                self._late += (
                    bisect_right(self.arrivals, free_since - self.late_s, head, end) - head
                )
                if self._late > self.most_late:
                    self._is_stopped = True
        except BaseException:
            self._is_stopped = True
            raise

    def _await(self, due: float) -> float:
        """Sleep until then, and return the time."""
        while (now := self._now()) < due and not self._is_stopped:
            idle_s = self.arrivals[self._head] - now
            if not self._running and idle_s > 2 * LONGEST_IDLE_S:
                self._origin -= idle_s - LONGEST_IDLE_S
            else:
                self.sleep(min(due - now, LONGEST_IDLE_S))
        return now


@cache
def allowed_late(requests: int) -> int:
    """The most late requests that a system with 1% late would get away with once in 100 runs.

    This is the binomial test of MLPerf's server scenario. It is -1 for too few requests.
    """
    log_chance, total = requests * math.log1p(-_LATE_SHARE), 0.0
    for late in range(requests):
        if (total := total + math.exp(log_chance)) > _RISK:
            return late - 1
        log_chance += math.log((requests - late) / (late + 1) * _LATE_SHARE / (1 - _LATE_SHARE))
    return -1


def judge(
    config: ServerConfig, rate_per_s: float, sent: int, responses: Responses, limit_ms: float | None
) -> LoadRun:
    ms = 1000 * responses.latencies
    tenth = max(1, len(ms) // 10)
    rise_ms = float(np.median(ms[-tenth:]) - np.median(ms[:tenth]))
    # Under a generous limit, an overload would not show before the run ends.
    kept_up = len(ms) == sent and rise_ms <= _GROWTH * 1000 * sent / rate_per_s
    is_in_time = limit_ms is None or int(np.sum(ms > limit_ms)) <= allowed_late(sent)
    p50, p99 = map(float, np.quantile(ms, (0.5, 0.99), method="higher"))
    mean_batch = len(ms) / len(responses.service_times)
    return LoadRun(
        config, rate_per_s, len(ms), p50, p99, mean_batch, kept_up, kept_up and is_in_time
    )
