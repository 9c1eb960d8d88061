"""A plan as the measurement core sees it: something to load, and then to ask for times."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from tacticopt.backends.protocol import Plan, Runtime, Session
from tacticopt.core.request import Objective
from tacticopt.core.tensors import Arrays


def timer_of(session: Session, objective: Objective) -> Callable[[int], list[float]]:
    return session.time_queued if objective == "throughput" else session.time


@contextmanager
def loaded_timer(
    runtime: Runtime, plan: Plan, inputs: Arrays, objective: Objective
) -> Iterator[Callable[[int], list[float]]]:
    with closing(runtime.open(plan)) as session:
        session.prepare(inputs)
        yield timer_of(session, objective)
