"""The check that an accurate engine gives the same answers on a few hundred calls."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tacticopt.accuracy.wandering import WANDERING, with_wandering
from tacticopt.backends.protocol import Plan
from tacticopt.core.errors import BackendError
from tacticopt.core.record import Accuracy, OutputError
from tacticopt.core.saved_sets import load_sets
from tacticopt.core.tensors import Arrays
from tacticopt.workers.group import WorkerGroup
from tacticopt.workers.job_specs import RepeatJob
from tacticopt.workers.jobs import Jobs


def check_repeats(
    workers: WorkerGroup,
    plan: Plan,
    accuracy: Accuracy,
    reference: Sequence[Arrays],
    indexes: Sequence[int],
    seconds: float,
    timeout_s: float,
) -> tuple[Accuracy, int]:
    """The engine's accuracy, failed if it wanders on the workers' sets, and the number of calls."""
    source = workers.job_inputs.source
    job = RepeatJob(plan, tuple(indexes), seconds, source.scratch / "disagreeing.npz")
    try:
        repeats = workers.call(Jobs.repeat, job, timeout_s + seconds)
    except BackendError as error:
        detail = f"is lost when the engine is called again and again: {error.cause}"
        failed = OutputError(accuracy.worst.output, WANDERING, math.inf, detail.rstrip("."))
        return replace(accuracy, outputs=(failed,)), 0
    if found := repeats.disagreement:
        answers, expected = load_sets(job.disagreeing), reference[found.index]
        accuracy = with_wandering(accuracy, source.model, expected, answers, found.launches)
    return accuracy, repeats.calls
