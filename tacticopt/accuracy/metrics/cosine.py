"""`--gate cosine`: the largest cosine distance of any vector along the last axis."""

from collections.abc import Sequence

import numpy as np

from tacticopt.accuracy.metrics.elementwise import Elementwise, as_rows
from tacticopt.core.record import OutputError
from tacticopt.core.tensors import Array, TensorSpec


class CosineDistance(Elementwise):
    kind = "cosine"

    def __init__(self, outputs: Sequence[TensorSpec], tolerance: float) -> None:
        super().__init__(outputs, tolerance)
        self._largest = dict.fromkeys(self.names, 0.0)

    def add(self, name: str, reference: Array, candidate: Array) -> None:
        reference, candidate = as_rows(reference), as_rows(candidate)
        lengths = np.linalg.norm(reference, axis=1), np.linalg.norm(candidate, axis=1)
        with np.errstate(invalid="ignore", divide="ignore"):
            cosines = (reference * candidate).sum(axis=1) / (lengths[0] * lengths[1])
        both_zero = (lengths[0] == 0) & (lengths[1] == 0)
        distances = 1 - np.where(both_zero, 1, np.nan_to_num(cosines))
        self._largest[name] = float(distances.max(initial=self._largest[name]))

    def error(self, name: str) -> OutputError:
        return OutputError(name, self.kind, self._largest[name])
