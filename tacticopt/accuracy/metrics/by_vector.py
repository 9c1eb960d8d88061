"""`--gate cosine` and `topk`, which compare an output vector by vector along its last axis."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tacticopt.accuracy.metrics.base import Elementwise
from tacticopt.accuracy.metrics.l2 import RelativeL2
from tacticopt.accuracy.metrics.vectors import as_rows, row_ranges, without_pooled_axes
from tacticopt.core.records.record import OutputError
from tacticopt.core.records.tensors import Array, TensorSpec

_TOP_K = 5
# A place that goes to an entry this share of the range too low shows a wrong sample, which no
# number of right ones may hide.
_BLUNDER = 0.2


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
