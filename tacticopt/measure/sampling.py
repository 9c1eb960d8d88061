"""Timing one engine: how many launches, when it is warm, and a series from its first launch."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from tacticopt.core.records.request import Objective
from tacticopt.core.records.tensors import Array
from tacticopt.core.records.timing import Conditions, Trace
from tacticopt.measure.statistics import figure

_BATCH_MS = 10.0
_READING_S = 0.05
# Beyond these counts a long run is decimated, so that its memory stays bounded.
_MOST_SAMPLES = 2_000_000
_MOST_READINGS = 5000

# Launches an engine so many times and returns each launch's milliseconds.
Timer = Callable[[int], Sequence[float]]

_WARM_BATCH_MS = 2.0
_WARM_LIMIT_MS = 100.0
_WARM_BATCHES = 12
_STABLE = 0.02
# A 99th percentile of fewer samples than this is just their maximum.
TAIL_SAMPLES = 200


@dataclass(frozen=True)
class Series:
    at_s: Array
    device_ms: Array
    host_ms: Array
    wall_ms: Array
    readings: tuple[tuple[float, Conditions], ...] = ()

    @property
    def columns(self) -> tuple[Array, ...]:
        return self.at_s, self.device_ms, self.host_ms, self.wall_ms

    def between(self, start_s: float, end_s: float) -> "Series":
        inside = (self.at_s >= start_s) & (self.at_s < end_s)
        readings = tuple(reading for reading in self.readings if start_s <= reading[0] < end_s)
        at_s, device_ms, host_ms, wall_ms = (column[inside] for column in self.columns)
        return Series(at_s, device_ms, host_ms, wall_ms, readings)


def record_series(
    tracer: Callable[[int], Trace],
    seconds: float,
    interval_ms: float | None = None,
    watch: Callable[[], Conditions] = Conditions,
    clock: Callable[[], float] = time.perf_counter,
    sleep: Callable[[float], None] = time.sleep,
) -> Series:
    """Record launches for `seconds`. There is no warm-up, since the first launches matter too."""
    latency_ms = tracer(1).wall_ms[0]
    batches: list[Array] = []
    readings: list[tuple[float, Conditions]] = []
    reading_s = max(_READING_S, seconds / _MOST_READINGS)
    kept = seen = 0
    stride = 1
    origin = clock()
    while (started := clock() - origin) < seconds or not batches:
        launches = 1 if interval_ms else launches_within(_BATCH_MS, latency_ms, most=200)
        trace = tracer(launches)
        ended = clock() - origin
        latency_ms = median(trace.wall_ms)
        at_s = started + (np.cumsum(trace.wall_ms) - trace.wall_ms) / 1000
        batch = np.array([at_s, *trace])
        batches.append(batch[:, -seen % stride :: stride].copy())
        seen += launches
        kept += batches[-1].shape[1]
        if kept > _MOST_SAMPLES:
            batches, stride = [np.hstack(batches)[:, ::2].copy()], 2 * stride
            kept = batches[0].shape[1]
        if not readings or ended - readings[-1][0] >= reading_s:
            readings.append((ended, watch()))
        if interval_ms:
            # To the next tick, so that a late frame is dropped and not caught up on.
            now, period = clock() - origin, interval_ms / 1000
            sleep((math.floor(now / period + 1e-9) + 1) * period - now)
    at_s, device_ms, host_ms, wall_ms = np.hstack(batches)
    return Series(at_s, device_ms, host_ms, wall_ms, tuple(readings))


def launches_within(milliseconds: float, latency_ms: float, most: int) -> int:
    return max(1, min(most, round(milliseconds / latency_ms)))


def warm_up(timer: Timer) -> float:
    """Launch until two batches in a row agree, and return the latency that they settled at."""
    # The very first launch pays for lazy loading, and says nothing about the rest.
    timer(1)
    level = timer(1)[0]
    spent = level
    for batch in range(_WARM_BATCHES):
        if spent > _WARM_LIMIT_MS:
            break
        samples = timer(launches_within(_WARM_BATCH_MS, level, most=20))
        previous, level = level, median(samples)
        spent += sum(samples)
        if batch and abs(level - previous) <= _STABLE * level:
            break
    return level


def screen(timer: Timer, objective: Objective = "median", sampling_ms: float = 100.0) -> float:
    """Screening: a quick latency from one load, for choosing finalists but not for any claim."""
    fewest = TAIL_SAMPLES if objective == "p99" else 3
    launches = launches_within(sampling_ms, warm_up(timer), most=500)
    return figure(timer(max(fewest, launches)), objective)
