"""The base of the task metrics, which score a whole dataset as a model's user would."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from tacticopt.accuracy.intervals import Scores
from tacticopt.accuracy.metrics.base import IncomparableError, Measured
from tacticopt.core.arrays.saved_sets import Samples
from tacticopt.core.errors import InputError
from tacticopt.core.records.record import ChangedSample, OutputError, TaskFigure
from tacticopt.core.records.tensors import Array, Arrays, TensorSpec, format_shape

_MOST_CHANGED = 10


class Changes(NamedTuple):
    """The share of the reference's decisions that changed, and how many it made."""

    share: float = 0.0
    decisions: float = 0.0


class TaskMetric(ABC):
    kind: str
    # The outputs that the metric can judge, for its refusal of others.
    takes: ClassVar[str]
    # Whether each output gets an instance of its own.
    is_per_output: ClassVar[bool] = True
    # Whether the same answer may lie elsewhere in the output, so that L2 says nothing of it.
    may_shift: ClassVar[bool] = False

    def __init__(self, outputs: Sequence[TensorSpec], tolerance: float) -> None:
        self.outputs = outputs
        self.names = [spec.name for spec in outputs]
        self.tolerance = tolerance
        self._forget()

    def _forget(self) -> None:
        self.samples = 0
        self.is_labelled = False
        self._sets = 0
        self._fault: str | None = None
        self._changed: list[tuple[float, ChangedSample]] = []
        self._scores: Scores | None = None

    @classmethod
    @abstractmethod
    def suited_outputs(cls, reference: Arrays) -> list[str]: ...

    @classmethod
    def refusal(cls, reference: Arrays) -> InputError:
        found = (f"{n!r} ({a.dtype.name}, {format_shape(a.shape)})" for n, a in reference.items())
        return InputError(
            f"The gate {cls.kind} cannot judge {' or '.join(found)}.",
            f"It takes {cls.takes}. Choose another --gate.",
        )

    @abstractmethod
    def accumulate(self, reference: Arrays, candidate: Arrays, samples: Samples) -> None:
        """Take one batch, and end by calling `count`. May raise `IncomparableError`."""

    @abstractmethod
    def compute(self) -> Scores: ...

    @abstractmethod
    def measure(self) -> str:
        """What the scores measure, in words."""

    def error(self) -> Measured:
        scores = self.scores()
        detail = f"{self.measure()} {scores.candidate:.2%}"
        if self.is_labelled:
            detail += f", from {scores.reference:.2%}"
        return max(0.0, -scores.difference), detail

    def notices(self) -> Iterator[str]:
        yield from ()

    def changes(self) -> Changes:
        return Changes()

    def sibling(self) -> "TaskMetric | None":
        """For a metric that counts `changes`: an empty one that reads the outputs as it does."""
        return None

    @property
    def is_faulty(self) -> bool:
        return self._fault is not None

    def update(self, reference: Arrays, candidate: Arrays, labels: Arrays | None) -> None:
        self.add(reference, candidate, Samples(labels))

    def add(self, reference: Arrays, candidate: Arrays, samples: Samples) -> None:
        self._scores = None
        self._sets += 1
        try:
            self.accumulate(reference, candidate, samples)
        except IncomparableError as fault:
            self._fault = self._fault or str(fault)

    def count(self, samples: Samples, changes: Array, describe: Callable[[int], str]) -> None:
        """Count a batch's own samples. `changes` has a size for each, and 0 where none."""
        self.samples += len(changes)
        places = own_rows(np.arange(samples.rows or len(changes) + samples.repeated), samples)
        is_aligned = len(places) == len(changes)
        least = self._changed[-1][0] if len(self._changed) == _MOST_CHANGED else 0.0
        for row in np.argsort(-changes, kind="stable")[:_MOST_CHANGED].tolist():
            if changes[row] > least:
                name = f"set {self._sets}, row {places[row] if is_aligned else row}"
                if samples.names and is_aligned:
                    name = samples.names[places[row]]
                self._changed.append((float(changes[row]), ChangedSample(name, describe(row))))
        self._changed = sorted(self._changed, key=lambda each: -each[0])[:_MOST_CHANGED]

    def scores(self) -> Scores:
        self._scores = self._scores or self.compute()
        return self._scores

    def result(self) -> tuple[OutputError, ...]:
        measured = (math.inf, self._fault) if self._fault else self.error()
        return tuple(OutputError(name, self.kind, *measured) for name in self.names)

    def figure(self) -> TaskFigure | None:
        if self._fault or not math.isfinite(self.scores().difference):
            return None
        changed = tuple(sample for _, sample in self._changed)
        return TaskFigure(
            self.kind,
            self.measure(),
            *self.scores(),
            self.samples,
            self.is_labelled,
            changed=changed,
        )

    def surely_loses(self, share: float) -> bool:
        return bool(self._fault) or -self.scores().high > share


def own_rows(array: Array, samples: Samples) -> Array:
    """Leave out the rows that only fill the batch, and the copies."""
    if samples.copies and len(array) == samples.rows:
        return np.delete(array, [*range(samples.repeated), *samples.copies], axis=0)
    is_batch = len(array) > samples.repeated and len(samples.names) in (0, len(array))
    return array[samples.repeated :] if is_batch else array
