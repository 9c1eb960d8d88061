"""The base of the metrics that compare each output with its reference position by position."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from tacticopt.accuracy.metrics.mask_values import keeps_masks, masked_places
from tacticopt.accuracy.metrics.protocol import NEW_NAN
from tacticopt.accuracy.metrics.vectors import with_ties_settled
from tacticopt.core.records.record import OutputError
from tacticopt.core.records.tensors import Array, Arrays, TensorSpec, format_shape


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
