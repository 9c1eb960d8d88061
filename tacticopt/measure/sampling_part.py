"""How many launches to time, and when an engine is warm."""

from collections.abc import Callable, Sequence
from statistics import median

from tacticopt.core.records.request import Objective
from tacticopt.measure.statistics import figure

# Launches an engine so many times and returns each launch's milliseconds.
Timer = Callable[[int], Sequence[float]]

_WARM_BATCH_MS = 2.0
_WARM_LIMIT_MS = 100.0
_WARM_BATCHES = 12
_STABLE = 0.02
# A 99th percentile of fewer samples than this is just their maximum.
TAIL_SAMPLES = 200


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
