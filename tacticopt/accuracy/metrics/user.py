"""`--gate module:function`: a user's own measure.

A `function(reference, candidate)` is called for each batch, and a
`metric(reference, candidate, labels)` once, with the whole dataset's outputs.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tacticopt.accuracy.intervals import Scores, groups_of, jackknife_reach, share_scores
from tacticopt.accuracy.metrics.base import (
    Measured,
    MetricFactory,
    check_stays_finite,
    finite_parts,
)
from tacticopt.accuracy.metrics.task import TaskMetric, own_rows
from tacticopt.core.arrays.saved_sets import CLASS, OBJECTS, Samples
from tacticopt.core.arrays.streaming import Spool, Spooled
from tacticopt.core.errors import InputError
from tacticopt.core.records.record import OutputError
from tacticopt.core.records.tensors import Array, Arrays, TensorSpec
from tacticopt.core.user_code import Function, running

_CURE = (
    "It takes the reference's outputs, the candidate's and the labels, and returns an error, a "
    "bool, or the reference's and the candidate's score from 0 to 1."
)


class _Column:
    """One output or label of every batch, on disk."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._parts: list[Spooled] = []

    def append(self, array: Array) -> None:
        self._parts.append(self._spool.append(array))

    def values(self, is_kept: Array | None) -> Array | list[Array]:
        """One array, or where shapes differ between batches, a list with an array for each row."""
        if len({(part.shape[1:], part.dtype) for part in self._parts}) == 1:
            joined = self._spool.joined(self._parts)
            return joined if is_kept is None else joined[is_kept]
        rows = [row for part in self._parts for row in self._spool.read(part)]
        return rows if is_kept is None else [rows[at] for at in np.flatnonzero(is_kept)]


class UserMetric(TaskMetric):
    is_per_output = False

    def __init__(
        self, kind: str, function: Function, outputs: Sequence[TensorSpec], tolerance: float
    ) -> None:
        super().__init__(outputs, tolerance)
        self.kind = kind
        self._function = function
        self._sides: tuple[dict[str, _Column], ...] = defaultdict(_Column), defaultdict(_Column)
        self._labels = _Column()
        self._objects: list[Array] = []

    @classmethod
    def suited_outputs(cls, reference: Arrays) -> list[str]:
        return list(reference)

    def accumulate(self, reference: Arrays, candidate: Arrays, samples: Samples) -> None:
        labels = samples.labels or {}
        for name in self.names:
            check_stays_finite(reference[name], candidate[name])
        for columns, outputs in zip(self._sides, (reference, candidate), strict=True):
            for name in reference:
                columns[name].append(own_rows(np.atleast_1d(outputs[name]), samples))
        rows = len(samples.names) or len(np.atleast_1d(reference[self.names[0]]))
        self.is_labelled = bool(labels)
        own = own_rows(np.arange(rows), samples)
        if CLASS in labels:
            self._labels.append(own_rows(np.atleast_1d(labels[CLASS]), samples))
        elif OBJECTS in labels:
            table = labels[OBJECTS]
            self._objects += [table[table[:, 0] == row, 1:6] for row in own]
        name = self.names[0]
        changes = _largest_changes(reference[name], candidate[name], rows)[own]
        self.count(samples, changes, lambda row: f"{name!r} differs by up to {changes[row]:.3g}")

    def compute(self) -> Scores:
        answer = self._call(None)

        def without(group: int) -> float:
            # A metric may be undefined on fewer samples, or an output may have no row for each.
            with suppress(IndexError, InputError):
                return _difference(self._call(groups_of(0, self.samples) != group))
            return math.nan

        if isinstance(answer, tuple):
            return share_scores(*answer, without, self.samples)
        if isinstance(answer, bool) or not math.isfinite(answer):
            return Scores(
                None, None, math.inf if answer is True else -math.inf, -math.inf, math.inf
            )
        reach = jackknife_reach(without, self.samples)
        return Scores(None, None, -answer, -answer - reach, -answer + reach)

    def measure(self) -> str:
        return self.kind.rpartition(":")[2]

    def error(self) -> Measured:
        if (scores := self.scores()).reference is not None:
            return max(
                0.0, -scores.difference
            ), f"{scores.candidate:.2%}, from {scores.reference:.2%}"
        error = max(0.0, -scores.difference)
        return error, f"fails {self.kind}" if error == math.inf else ""

    def surely_loses(self, share: float) -> bool:
        with suppress(InputError):
            return super().surely_loses(share)
        return False

    def _call(self, is_kept: Array | None) -> bool | float | tuple[float, float]:
        reference, candidate = (
            {name: column.values(is_kept) for name, column in side.items()} for side in self._sides
        )
        labels: Any = None
        if self._objects:
            labels = [
                each for at, each in enumerate(self._objects) if is_kept is None or is_kept[at]
            ]
        elif self.is_labelled:
            labels = self._labels.values(is_kept)
        with running(f"The gate {self.kind} failed", _CURE):
            answer = as_python(self._function(reference, candidate, labels))
            if isinstance(answer, bool):
                return answer
            if not isinstance(answer, tuple | list):
                return float(answer)
            before, after = map(float, answer)
        if not (0 <= before <= 1 and 0 <= after <= 1):
            raise InputError(f"The gate {self.kind} returned the scores {answer}.", _CURE)
        return before, after


def as_python(answer: Any) -> Any:
    """Unwrap a NumPy or PyTorch scalar, since `True` as a number would be an error of 1."""
    return answer.item() if hasattr(answer, "item") else answer


def _largest_changes(reference: Array, candidate: Array, rows: int) -> Array:
    """For each sample, if the output has a row for each."""
    if reference.shape != candidate.shape or reference.shape[:1] != (rows,) or not reference.size:
        return np.zeros(rows)
    expected, found = finite_parts(reference, candidate)
    return np.asarray(np.abs(found - expected).reshape(rows, -1).max(axis=1))


def _difference(answer: float | tuple[float, float]) -> float:
    return answer[1] - answer[0] if isinstance(answer, tuple) else -answer


def metric_of(kind: str, function: Function) -> MetricFactory:
    """A function that takes labels, as its third argument, is a metric of the whole dataset."""
    parameters = []
    # A function that is written in C may have no signature.
    with suppress(ValueError):
        parameters = list(inspect.signature(function).parameters.values())
    takes_labels = any(
        each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        and (each.default is each.empty or each.name == "labels")
        for each in parameters[2:3]
    )
    return partial(UserMetric if takes_labels else UserFunction, kind, function)


class UserFunction:
    """A user's metric, which returns an error or a pass/fail bool. The worst batch counts."""

    def __init__(
        self,
        kind: str,
        function: Callable[[Array, Array], Any],
        outputs: Sequence[TensorSpec],
        tolerance: float,
    ) -> None:
        self._kind = kind
        self._function = function
        self._largest = {spec.name: -math.inf for spec in outputs}

    def update(self, reference: Arrays, candidate: Arrays, labels: Arrays | None) -> None:
        for name, largest in self._largest.items():
            self._largest[name] = max(largest, self._call(reference[name], candidate[name]))

    def result(self) -> tuple[OutputError, ...]:
        kind = self._kind
        return tuple(
            OutputError(name, kind, error, f"fails {kind}" if error == math.inf else "")
            for name, error in self._largest.items()
        )

    def _call(self, reference: Array, candidate: Array) -> float:
        cure = "It takes a reference and a candidate array, and returns a number or a bool."
        with running(f"The gate {self._kind} failed", cure):
            result = as_python(self._function(reference.copy(), candidate.copy()))
            if isinstance(result, bool):
                return 0.0 if result else math.inf
            return math.inf if math.isnan(result) else float(result)
