"""`--gate cosine`: the largest cosine distance of any vector along the last axis."""

from collections.abc import Sequence

import numpy as np

from tacticopt.accuracy.metrics.by_vector import ByVector
from tacticopt.core.records.record import OutputError
from tacticopt.core.records.tensors import Array, TensorSpec


class CosineDistance(ByVector):
    kind = "cosine"

    def __init__(self, outputs: Sequence[TensorSpec], tolerance: float) -> None:
        super().__init__(outputs, tolerance)
        self._largest = dict.fromkeys(self.names, 0.0)

    def add_vectors(self, name: str, reference: Array, candidate: Array) -> None:
        lengths = np.linalg.norm(reference, axis=1), np.linalg.norm(candidate, axis=1)
        with np.errstate(invalid="ignore", divide="ignore"):
            cosines = (reference * candidate).sum(axis=1) / (lengths[0] * lengths[1])
        both_zero = (lengths[0] == 0) & (lengths[1] == 0)
        distances = 1 - np.where(both_zero, 1, np.nan_to_num(cosines))
        self._largest[name] = float(distances.max(initial=self._largest[name]))

    def vector_error(self, name: str) -> OutputError:
        return OutputError(name, self.kind, self._largest[name])
