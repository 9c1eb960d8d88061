"""The default metric for top-k and NMS outputs: compare in order, and failing that as sets."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tacticopt.accuracy.metrics.base import finite_parts
from tacticopt.accuracy.metrics.detection.rows import MatchedDetections, label_columns
from tacticopt.accuracy.metrics.l2 import RelativeL2
from tacticopt.accuracy.metrics.vectors_part import as_rows
from tacticopt.core.records.record import OutputError
from tacticopt.core.records.tensors import Arrays, TensorSpec


class PickedRows:
    def __init__(self, outputs: Sequence[TensorSpec], tolerance: float) -> None:
        self._tolerance = tolerance
        self._in_order = RelativeL2(outputs, tolerance)
        self._as_sets = MatchedDetections(outputs, tolerance)

    def update(self, reference: Arrays, candidate: Arrays, labels: Arrays | None) -> None:
        self._in_order.update(reference, candidate, labels)
        self._as_sets.update(reference, candidate, labels)

    def result(self) -> tuple[OutputError, ...]:
        in_order = tuple(map(self._with_labels_checked, self._in_order.result()))
        # Rows that kept their order need no matching, and may not be rows at all.
        if _largest(in_order) <= self._tolerance:
            return in_order
        return min(in_order, self._as_sets.result(), key=_largest)

    def _with_labels_checked(self, found: OutputError) -> OutputError:
        """Count rows whose class changed, which L2 would miss beside large box coordinates."""
        if found.gate != RelativeL2.kind or found.error == math.inf:
            return found
        pairs = zip(self._as_sets.reference, self._as_sets.candidate, strict=True)
        finite = (finite_parts(a[found.output], b[found.output]) for a, b in pairs)
        tables = [(as_rows(a), as_rows(b)) for a, b in finite if a.size]
        if len({reference.shape[1] for reference, _ in tables}) != 1:
            return found
        reference, candidate = (np.concatenate(side) for side in zip(*tables, strict=True))
        is_label = label_columns(reference) & (np.ptp(reference, axis=0) > 0)
        differs = np.round(candidate[:, is_label]) != reference[:, is_label]
        share = float(differs.any(axis=1).mean())
        return replace(found, error=share, detail="labels") if share > found.error else found


def _largest(errors: Sequence[OutputError]) -> float:
    return max(each.error for each in errors)
