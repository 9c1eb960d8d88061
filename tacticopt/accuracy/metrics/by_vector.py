"""The base of the metrics that compare an output vector by vector."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tacticopt.accuracy.metrics.base import Elementwise
from tacticopt.accuracy.metrics.l2 import RelativeL2
from tacticopt.accuracy.metrics.vectors_part import as_rows, without_pooled_axes
from tacticopt.core.records.record import OutputError
from tacticopt.core.records.tensors import Array, TensorSpec


class ByVector(Elementwise):
    """A lone number has no direction and no ranking, so L2 judges an output such as [N, 1]."""

    def __init__(self, outputs: Sequence[TensorSpec], tolerance: float) -> None:
        super().__init__(outputs, tolerance)
        self._lone_numbers = RelativeL2(outputs, tolerance)

    @abstractmethod
    def add_vectors(self, name: str, reference: Array, candidate: Array) -> None:
        """Take one batch of one output, with a vector in each row."""

    @abstractmethod
    def vector_error(self, name: str) -> OutputError: ...

    def add(self, name: str, reference: Array, candidate: Array) -> None:
        expected, found = (as_rows(without_pooled_axes(side)) for side in (reference, candidate))
        if expected.shape[1] > 1:
            self.add_vectors(name, expected, found)
        else:
            self._lone_numbers.add(name, *np.nan_to_num([expected, found], neginf=0))

    def error(self, name: str) -> OutputError:
        detail = f"one number for each sample is too few for {self.kind}"
        errors = self.vector_error(name), replace(self._lone_numbers.error(name), detail=detail)
        return max(errors, key=lambda each: each.error)
