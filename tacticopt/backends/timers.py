"""Adapters from a plan to the timer callables that the `measure` package takes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from statistics import fmean

from tacticopt.backends.protocol import EngineFiles, Runtime, Session
from tacticopt.core.records.request import Objective, Workload

# After a change of shape, the first launches pay for uploading a graph and filling the caches.
_SETTLING_LAUNCHES = 2


def timer_of(
    session: Session, workload: Workload, objective: Objective, plainly: bool = False
) -> Callable[[int], list[float]]:
    """Return a timer.

    With several input sets, a sample is the weighted mean of a launch on each.
    """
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


def loaded_timer(
    runtime: Runtime, plan: EngineFiles, workload: Workload, objective: Objective
) -> AbstractContextManager[Callable[[int], list[float]]]:
    """Loads the engine at once, which any thread may do. Entering captures its CUDA graphs."""
    session = runtime.open(plan)

    @contextmanager
    def prepared() -> Iterator[Callable[[int], list[float]]]:
        with closing(session):
            yield timer_of(session, workload, objective)

    return prepared()
