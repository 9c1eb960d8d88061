"""The check that an accurate engine gives the same answers on a few hundred calls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tacticopt.accuracy.wandering import RepeatGate
from tacticopt.backends.protocol import Plan
from tacticopt.core.arrays.saved_sets import load_sets
from tacticopt.core.errors import BackendError
from tacticopt.core.records.record import WANDERING, Accuracy, OutputError
from tacticopt.core.records.tensors import Arrays
from tacticopt.workers.group import WorkerGroup
from tacticopt.workers.job_specs import RepeatJob
from tacticopt.workers.jobs import Jobs


@dataclass(frozen=True)
class RepeatCheck:
    workers: WorkerGroup
    gate: RepeatGate
    # For each of the workers' input sets.
    reference: Sequence[Arrays]

    def run(
        self,
        plan: Plan,
        accuracy: Accuracy,
        indexes: Sequence[int],
        seconds: float,
        timeout_s: float,
    ) -> tuple[Accuracy, int]:
        """The engine's accuracy, failed if its answers wander, and the number of calls."""
        scratch = self.workers.job_inputs.source.scratch
        job = RepeatJob(plan, tuple(indexes), seconds, scratch / "disagreeing.npz")
        try:
            repeats = self.workers.call(Jobs.repeat, job, timeout_s + seconds)
        except BackendError as error:
            detail = f"is lost when the engine is called again and again: {error.cause}"
            failed = OutputError(accuracy.worst.output, WANDERING, math.inf, detail.rstrip("."))
            return replace(accuracy, outputs=(failed,)), 0
        if found := repeats.disagreement:
            answers, expected = load_sets(job.disagreeing), self.reference[found.index]
            accuracy = self.gate.judge(accuracy, expected, answers, found.launches)
        return accuracy, repeats.calls
