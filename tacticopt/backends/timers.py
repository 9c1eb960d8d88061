"""Adapters from a plan to the timer callables that the `measure` package takes."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from itertools import islice
from statistics import fmean

import numpy as np

from tacticopt.backends.protocol import EngineFiles, Runtime, Session, make_ready
from tacticopt.core.records.request import Objective, Workload
from tacticopt.core.records.traffic import Replay

# After a change of shape, the first launches pay for uploading a graph and filling the caches.
_SETTLING_LAUNCHES = 2
_LATEST_REPLAYS = 5


def timer_of(
    session: Session, workload: Workload | Replay, objective: Objective, plainly: bool = False
) -> Callable[[int], list[float]]:
    """Return a timer.

    With several input sets, a sample is the weighted mean of a launch on each.
    """
    if isinstance(workload, Replay):
        return _replay_timer(session, workload.calls, objective, plainly)
    timer = session.time_queued if objective == "throughput" else session.time
    for arrays, _ in workload:
        session.prepare(arrays, plainly)
    if len(workload) == 1:
        return timer

    def time_mix(launches: int) -> list[float]:
        columns = []
        for arrays, weight in workload:
            session.prepare(arrays, plainly)
            samples = timer(_SETTLING_LAUNCHES + launches)[_SETTLING_LAUNCHES:]
            columns.append([weight * sample for sample in samples])
        mean_weight = fmean(weight for _, weight in workload)
        return [fmean(row) / mean_weight for row in zip(*columns, strict=True)]

    return time_mix


def _replay_timer(
    session: Session, calls: Workload, objective: Objective, plainly: bool
) -> Callable[[int], list[float]]:
    """A sample is one call for the p99. Otherwise it is a whole replay, by the calls' weights."""
    inputs, weights = [arrays for arrays, _ in calls], [weight for _, weight in calls]

    def samples() -> Iterator[float]:
        latest: deque[list[float]] = deque(maxlen=_LATEST_REPLAYS)
        while True:
            latest.append(session.replay(inputs, plainly))
            if objective == "p99":
                yield from latest[-1]
            else:
                yield len(inputs) * mean_of_calls(latest, weights)

    make_ready(session)
    # The first call at each shape may compile kernels.
    session.replay(inputs, plainly)
    stream = samples()
    return lambda count: list(islice(stream, count))


def mean_of_calls(replays: Sequence[Sequence[float]], weights: Sequence[float]) -> float:
    """Each call counts with its lower quartile, since a neighbour's slices hit every replay."""
    typical = np.percentile(replays, 25, axis=0, method="lower")
    return float(np.average(typical, weights=weights))


def loaded_timer(
    runtime: Runtime, plan: EngineFiles, workload: Workload | Replay, objective: Objective
) -> AbstractContextManager[Callable[[int], list[float]]]:
    """Loads the engine at once, which any thread may do. Entering captures its CUDA graphs."""
    session = runtime.open(plan)

    @contextmanager
    def prepared() -> Iterator[Callable[[int], list[float]]]:
        with closing(session):
            yield timer_of(session, workload, objective)

    return prepared()
