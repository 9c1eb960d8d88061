"""`--gate topk`: the share of top-5 places given to entries that the reference ranks lower."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tacticopt.accuracy.metrics.by_vector import ByVector
from tacticopt.accuracy.metrics.vectors import row_ranges
from tacticopt.core.records.record import OutputError
from tacticopt.core.records.tensors import Array, TensorSpec

_TOP_K = 5
# A place that goes to an entry this share of the range too low shows a wrong sample, which no
# number of right ones may hide.
_BLUNDER = 0.2


class TopKAgreement(ByVector):
    kind = "topk"
    masked_as = -np.inf

    def __init__(self, outputs: Sequence[TensorSpec], tolerance: float) -> None:
        super().__init__(outputs, tolerance)
        self._wrong: Counter[str] = Counter()
        self._places: Counter[str] = Counter()
        self._blunders = dict.fromkeys(self.names, 0.0)

    def add_vectors(self, name: str, reference: Array, candidate: Array) -> None:
        chosen = np.argsort(-candidate, axis=1, kind="stable")[:, :_TOP_K]
        deserved = -np.sort(-reference, axis=1)[:, :_TOP_K]
        is_real = np.isfinite(deserved)
        given = np.take_along_axis(reference, chosen, axis=1)
        gaps = np.where(is_real, deserved, 0) - np.where(is_real, given, 0)
        regrets = gaps / np.maximum(row_ranges(reference), np.finfo(np.float64).tiny)
        # Entries within the tolerance of each other may swap places.
        self._wrong[name] += int((regrets > self.tolerance).sum())
        self._places[name] += int(is_real.sum())
        if (regret := float(regrets.max(initial=0))) > _BLUNDER:
            self._blunders[name] = max(self._blunders[name], regret)

    def vector_error(self, name: str) -> OutputError:
        share = self._wrong[name] / max(1, self._places[name])
        if self._blunders[name] > self.tolerance >= share:
            return OutputError(name, self.kind, self._blunders[name], "the worst sample")
        return OutputError(name, self.kind, share)
