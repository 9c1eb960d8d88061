"""What a worker does with an engine and the calls of its traffic, besides racing it."""

import random
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from statistics import median

import numpy as np

from tacticopt.backends.protocol import EngineFiles, Runtime, Session, make_ready
from tacticopt.backends.repeating import distance
from tacticopt.backends.timers import mean_of_calls
from tacticopt.core.records.knobs import CUDA_GRAPH
from tacticopt.core.records.request import Workload
from tacticopt.core.records.tensors import Arrays
from tacticopt.core.records.traffic import CallTimes
from tacticopt.measure.sampling import TAIL_SAMPLES

_LAUNCHES = 3
_TIMING_S = 1.0


def steady_times(session: Session, calls: Workload) -> tuple[float, ...]:
    """What each call takes once its shape has settled, as it has in a bucket."""
    times = []
    for arrays, _ in calls:
        session.prepare(arrays)
        first_ms = session.time(1)[0]
        times.append(median(session.time(_LAUNCHES)) if first_ms < 10 else first_ms)
    return tuple(times)


def call_times(session: Session, calls: Workload, clock: Callable[[], float]) -> CallTimes:
    """Of an engine that is warmed up on the same calls."""
    inputs, weights = [arrays for arrays, _ in calls], [weight for _, weight in calls]
    make_ready(session)
    session.replay(inputs, with_transfers=True)
    end, replays = clock() + _TIMING_S, [session.replay(inputs, with_transfers=True)]
    while len(replays) * len(calls) < 2 * TAIL_SAMPLES and clock() < end:
        replays.append(session.replay(inputs, with_transfers=True))
    return CallTimes(mean_of_calls(replays, weights), float(np.percentile(replays, 99)))


def graphs_error(runtime: Runtime, plan: EngineFiles, calls: Sequence[Arrays]) -> float:
    """How far a kept graph's answer lies at worst from a plain launch's, in mixed order.

    TensorRT promises nothing for a graph once its context has run other shapes.
    """
    plain = replace(plan, settings={**plan.settings, CUDA_GRAPH: False})
    order = random.Random(0).sample(calls, len(calls))
    with closing(runtime.open(plain)) as yardstick, closing(runtime.open(plan)) as session:
        make_ready(session)
        # A shape that is no bucket gets its graph on the second call, and keeps it for the third.
        for arrays in (*calls, *calls):
            session.run(arrays)
        # What another shape has left behind shows each time, unlike a plain launch's rare race.
        rounds = [
            [_apart(yardstick.run(each), session.run(each)) for each in order] for _ in range(2)
        ]
    return float(np.min(rounds, axis=0).max())


def _apart(expected: Arrays, found: Arrays) -> float:
    return max(distance(expected[name], found[name]) for name in expected)
