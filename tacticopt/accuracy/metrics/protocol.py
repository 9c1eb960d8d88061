"""The `Metric` protocol."""

from collections.abc import Callable, Sequence
from typing import Protocol

from tacticopt.core.records.record import OutputError
from tacticopt.core.records.tensors import Arrays, TensorSpec

# An error, and a note on where in the output it lies.
Measured = tuple[float, str]

NEW_NAN = "has NaN or Inf where the reference has none"


class Metric(Protocol):
    """One candidate's errors on some outputs, accumulated batch by batch."""

    def update(self, reference: Arrays, candidate: Arrays, labels: Arrays | None) -> None:
        """Accumulate one batch. The dicts hold all of the model's outputs."""

    def result(self) -> tuple[OutputError, ...]:
        """One error for each output that the metric was made for. Lower is better."""


# Takes the outputs to judge, and the tolerance.
MetricFactory = Callable[[Sequence[TensorSpec], float], Metric]


def worst(measured: Sequence[Measured]) -> Measured:
    return max(measured, key=lambda each: each[0])
