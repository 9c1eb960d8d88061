"""The `Metric` protocol, and the base of the metrics that compare position by position.

Mask values, such as -1e9 or -inf, are set apart, since they would swamp the real values' error.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, Protocol

import numpy as np

from tacticopt.accuracy.metrics.vectors import with_ties_settled
from tacticopt.core.records.record import OutputError
from tacticopt.core.records.tensors import Array, Arrays, TensorSpec, format_shape

# An error, and a note on where in the output it lies.
Measured = tuple[float, str]

NEW_NAN = "has NaN or Inf where the reference has none"

# Magnitudes that may separate real values from masks, and the gap that must lie between the two.
_THRESHOLDS = (6e1, 5e2, 5e3, 5e5, 1e8, 1e29)
_GAP = 10
# A value that is plainly a mask, such as -100 or -1e4, needs only this gap.
_GAP_IF_ROUND = 4
_SMALLEST_UNLESS_ROUND = 5e2
_MOST_LEVELS = 4
# A mask beyond this works as well at any other magnitude beyond it, such as FP16's largest.
_SATURATED = 5e3
_AS_INFINITY = 1e29
# A Softmax in FP32 gives nothing to a score this far below the others.
_VANISHING = 80


class IncomparableError(Exception):
    """An output fails whatever the metric and the tolerance. The message says why."""


class Elementwise(ABC):
    """An output of another shape, with a new NaN or Inf, or with a mask lost always fails."""

    kind: ClassVar[str]
    # What both sides get in the place of a mask value.
    masked_as: ClassVar[float] = 0.0

    def __init__(self, outputs: Sequence[TensorSpec], tolerance: float) -> None:
        self.tolerance = tolerance
        self.names = [spec.name for spec in outputs]
        self._faults: dict[str, str] = {}

    @abstractmethod
    def add(self, name: str, reference: Array, candidate: Array) -> None:
        """Take one batch of one output. Floats come as float64, with their masks replaced."""

    @abstractmethod
    def error(self, name: str) -> OutputError: ...

    def update(self, reference: Arrays, candidate: Arrays, labels: Arrays | None) -> None:
        for name in self.names:
            try:
                expected, found = comparable(name, reference, candidate, self.masked_as)
            except IncomparableError as fault:
                self._faults.setdefault(name, str(fault))
                continue
            if expected.dtype.kind == "f":
                expected, found = expected.astype(np.float64), found.astype(np.float64)
            self.add(name, expected, found)

    def result(self) -> tuple[OutputError, ...]:
        return tuple(
            OutputError(name, self.kind, math.inf, self._faults[name])
            if name in self._faults
            else self.error(name)
            for name in self.names
        )


def comparable(
    name: str, reference: Arrays, candidate: Arrays, masked_as: float
) -> tuple[Array, Array]:
    """Both sides of one output, with mask values replaced and near-ties of ids settled."""
    expected, found = reference[name], candidate[name]
    if expected.shape != found.shape:
        shapes = format_shape(found.shape), format_shape(expected.shape)
        raise IncomparableError("has the shape {}, not {}".format(*shapes))
    is_float = expected.dtype.kind == "f"
    masked = masked_places(expected) if is_float else np.zeros((), dtype=bool)
    if not (is_finite := np.isfinite(found)).all() and not np.all(is_finite | masked):
        raise IncomparableError(NEW_NAN)
    if masked.any():
        if not keeps_masks(expected, found, masked):
            raise IncomparableError("has lost mask values, such as -inf, that the reference has")
        return np.where(masked, masked_as, expected), np.where(masked, masked_as, found)
    may_be_ids = not is_float or (
        len(reference) > 1 and np.array_equal(expected, np.rint(expected))
    )
    if not may_be_ids or np.array_equal(expected, found):
        return expected, found
    scores = {
        other: np.where(masked_places(array), -np.inf, array)
        for other, array in reference.items()
        if array.dtype.kind == "f" and array.size >= expected.size and other != name
    }
    return expected, with_ties_settled(name, reference, found, scores)


def check_stays_finite(reference: Array, candidate: Array) -> None:
    """For outputs that need not match place by place."""
    if np.isfinite(reference).all() and not np.isfinite(candidate).all():
        raise IncomparableError(NEW_NAN)


def finite_parts(reference: Array, candidate: Array) -> tuple[Array, Array]:
    """Both arrays in float64, with zeros wherever the reference is not finite."""
    keep = np.isfinite(reference)
    return (
        np.where(keep, reference, 0).astype(np.float64),
        np.where(keep, candidate, 0).astype(np.float64),
    )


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


def masked_places(reference: Array) -> Array:
    """Where the reference is not finite, or holds one of a few values far beyond all others."""
    if -_THRESHOLDS[0] < reference.min(initial=0) <= reference.max(initial=0) < _THRESHOLDS[0]:
        return np.zeros((), dtype=bool)
    hidden = ~np.isfinite(reference)
    sizes = np.abs(np.where(hidden, 0, reference))
    largest = float(sizes.max(initial=0))
    for threshold in (each for each in _THRESHOLDS if each <= largest):
        is_large = sizes >= threshold
        ordinary = float(sizes[~is_large].max(initial=0))
        values, least = reference[is_large], float(sizes[is_large].min())
        if least >= max(_GAP * ordinary, _SMALLEST_UNLESS_ROUND):
            is_mask = _are_constants(values, ordinary, bool(is_large.all()))
        else:
            is_one_value = len(values) > 1 and values.min() == values.max() < 0
            is_mask = is_one_value and least >= _GAP_IF_ROUND * ordinary and _is_round(least)
        if is_mask:
            return np.asarray(hidden | is_large)
    return np.asarray(hidden)


def keeps_masks(reference: Array, candidate: Array, masked: Array) -> bool:
    """Whether the candidate masks the same places, with the same value or a clamped one."""
    expected, found = (side[masked].astype(np.float64) for side in (reference, candidate))
    ordinary = float(np.abs(reference[~masked]).max(initial=0))
    with np.errstate(invalid="ignore"):
        outwards = found * np.sign(expected)
        is_close = np.abs(found - expected) <= 2e-2 * np.abs(expected)
    may_clamp = (expected <= -_SATURATED) | (expected >= _AS_INFINITY)
    is_clamped = may_clamp & (outwards >= max(_SATURATED, ordinary))
    # log(0) is a large finite number where a kernel does not underflow.
    by_infinity = np.isnan(expected) | (outwards >= ordinary + _VANISHING)
    return bool(np.where(np.isfinite(expected), is_close | is_clamped, by_infinity).all())


def _are_constants(values: Array, ordinary: float, is_everything: bool) -> bool:
    """Whether the values are a few constants, each perhaps added to an ordinary value."""
    ordered = np.sort(values.astype(np.float64))
    slack = 2 * ordinary + 1e-3 * np.abs(ordered)
    starts = np.flatnonzero(np.diff(ordered) > slack[1:]) + 1
    return len(starts) < _MOST_LEVELS and all(
        level[-1] - level[0] <= own[0]
        and (_is_round(level[0]) or (len(level) > 1 and not is_everything))
        for level, own in zip(np.split(ordered, starts), np.split(slack, starts), strict=True)
    )


def _is_round(value: float) -> bool:
    power = np.log10(abs(value))
    return bool(abs(power - round(power)) < 2e-3 or abs(value) >= _AS_INFINITY or value == -65504)
