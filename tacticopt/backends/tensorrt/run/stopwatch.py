"""Timing work on a stream with CUDA events."""

import time
from collections.abc import Callable
from itertools import pairwise
from statistics import median

from tacticopt.core.records.timing import Trace
from tacticopt.gpu.driver import DeviceMemory, Driver, Event, Stream

# Event times are quantized, and the statistics take logarithms.
_RESOLUTION_MS = 1e-4
_QUEUE_DEPTH = 32


class Stopwatch:
    def __init__(self, driver: Driver, stream: Stream) -> None:
        self._driver = driver
        self._stream = stream
        self._events: list[Event] = []
        self._filler: DeviceMemory | None = None

    def trace(self, work: Callable[[], None], launches: int, flush_l2: bool = False) -> Trace:
        """Time each launch alone, so that another process's time slice spoils only one sample."""
        start, end = self._take_events(2)
        trace = Trace([], [], [])
        for _ in range(launches):
            if flush_l2:
                self._flush_l2()
            started = time.perf_counter()
            start.record()
            work()
            end.record()
            issued = time.perf_counter()
            end.synchronize()
            trace.wall_ms.append((time.perf_counter() - started) * 1000)
            trace.host_ms.append((issued - started) * 1000)
            trace.device_ms.append(max(end.ms_since(start), _RESOLUTION_MS))
        return trace

    def time_queued(self, work: Callable[[], None], launches: int) -> list[float]:
        samples: list[float] = []
        while len(samples) < launches:
            marks = self._take_events(min(_QUEUE_DEPTH, launches - len(samples)) + 1)
            # One launch ahead of the first mark, so that the queue is never empty when timed.
            for mark in marks:
                work()
                mark.record()
            marks[-1].synchronize()
            samples += [max(end.ms_since(start), _RESOLUTION_MS) for start, end in pairwise(marks)]
        return samples

    def host_ms(self, work: Callable[[], None], launches: int) -> float:
        """Return the median time for which enqueueing blocks the calling thread."""
        samples = []
        for _ in range(launches):
            started = time.perf_counter()
            work()
            samples.append((time.perf_counter() - started) * 1000)
            self._stream.synchronize()
        return median(samples)

    def close(self) -> None:
        while self._events:
            self._events.pop().close()
        if self._filler:
            self._filler.close()
            self._filler = None

    def _flush_l2(self) -> None:
        size = 2 * self._driver.device.l2_bytes
        self._filler = self._filler or self._driver.allocate(size)
        self._stream.fill(self._filler.address, size, 0)
        # Or the launch would be issued during the flush, and look faster than a warm launch.
        self._stream.synchronize()

    def _take_events(self, count: int) -> list[Event]:
        while len(self._events) < count:
            self._events.append(self._driver.event(self._stream))
        return self._events[:count]
