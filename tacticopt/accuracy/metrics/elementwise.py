"""The base of the metrics that compare each output with its reference position by position."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from tacticopt.accuracy.metrics.protocol import NEW_NAN
from tacticopt.core.record import OutputError
from tacticopt.core.tensors import Array, Arrays, TensorSpec, format_shape


class Elementwise(ABC):
    """An output of another shape, or with a new NaN or Inf, fails whatever the metric."""

    kind: ClassVar[str]

    def __init__(self, outputs: Sequence[TensorSpec], tolerance: float) -> None:
        self.tolerance = tolerance
        self.names = [spec.name for spec in outputs]
        self._faults: dict[str, str] = {}

    @abstractmethod
    def add(self, name: str, reference: Array, candidate: Array) -> None:
        """Take one batch of one output. Floats come as float64, with no NaN or Inf."""

    @abstractmethod
    def error(self, name: str) -> OutputError: ...

    def update(self, reference: Arrays, candidate: Arrays, labels: Arrays | None) -> None:
        for name in self.names:
            expected, found = reference[name], candidate[name]
            if expected.shape != found.shape:
                shapes = format_shape(found.shape), format_shape(expected.shape)
                self._faults.setdefault(name, "has the shape {}, not {}".format(*shapes))
            elif np.any(np.isfinite(expected) & ~np.isfinite(found)):
                self._faults.setdefault(name, NEW_NAN)
            elif expected.dtype.kind == "f":
                self.add(name, *finite_parts(expected, found))
            else:
                self.add(name, expected, found)

    def result(self) -> tuple[OutputError, ...]:
        return tuple(
            OutputError(name, self.kind, math.inf, self._faults[name])
            if name in self._faults
            else self.error(name)
            for name in self.names
        )


def finite_parts(reference: Array, candidate: Array) -> tuple[Array, Array]:
    """Both arrays in float64, with zeros wherever the reference is not finite."""
    keep = np.isfinite(reference)
    return (
        np.where(keep, reference, 0).astype(np.float64),
        np.where(keep, candidate, 0).astype(np.float64),
    )


def as_rows(array: Array) -> Array:
    """The vectors along the last axis, in float64. An empty array has none."""
    width = array.shape[-1] if array.ndim and array.size else 1
    return array.reshape(-1, width).astype(np.float64, copy=False)
