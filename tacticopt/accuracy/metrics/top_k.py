"""`--gate topk`: the share of top-5 places given to entries that the reference ranks lower."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tacticopt.accuracy.metrics.elementwise import Elementwise, as_rows
from tacticopt.core.record import OutputError
from tacticopt.core.tensors import Array, TensorSpec

_TOP_K = 5


class TopKAgreement(Elementwise):
    kind = "topk"

    def __init__(self, outputs: Sequence[TensorSpec], tolerance: float) -> None:
        super().__init__(outputs, tolerance)
        self._wrong: Counter[str] = Counter()
        self._places: Counter[str] = Counter()

    def add(self, name: str, reference: Array, candidate: Array) -> None:
        reference, candidate = as_rows(reference), as_rows(candidate)
        chosen = np.argsort(-candidate, axis=1, kind="stable")[:, :_TOP_K]
        deserved = -np.sort(-reference, axis=1)[:, :_TOP_K]
        # Entries this near each other may swap places.
        tie = self.tolerance * np.ptp(reference, axis=1, keepdims=True)
        is_wrong = np.take_along_axis(reference, chosen, axis=1) < deserved - tie
        self._wrong[name] += int(is_wrong.sum())
        self._places[name] += is_wrong.size

    def error(self, name: str) -> OutputError:
        return OutputError(name, self.kind, self._wrong[name] / max(1, self._places[name]))
