"""`--gate abs`: the largest absolute error of any element."""

from collections.abc import Sequence

import numpy as np

from tacticopt.accuracy.metrics.base import Elementwise
from tacticopt.accuracy.metrics.vectors_part import as_rows
from tacticopt.core.records.record import OutputError
from tacticopt.core.records.tensors import Array, TensorSpec


class AbsoluteError(Elementwise):
    kind = "abs"

    def __init__(self, outputs: Sequence[TensorSpec], tolerance: float) -> None:
        super().__init__(outputs, tolerance)
        self._largest = dict.fromkeys(self.names, 0.0)

    def add(self, name: str, reference: Array, candidate: Array) -> None:
        differences = np.abs(as_rows(candidate) - as_rows(reference))
        self._largest[name] = float(differences.max(initial=self._largest[name]))

    def error(self, name: str) -> OutputError:
        return OutputError(name, self.kind, self._largest[name])
