"""`--gate detections`: order-independent comparison of rows selected by score (top-k, NMS).

The default metric for such outputs compares them in order, and failing that as sets.

Healthy FP16 swaps rows whose scores nearly tie, and swaps the last row kept for the first row
dropped. So rows are matched by content, and only rows safely above the score cutoff need a match.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tacticopt.accuracy.metrics.base import NEW_NAN, Measured, finite_parts, worst
from tacticopt.accuracy.metrics.l2 import RelativeL2, relative_l2
from tacticopt.accuracy.metrics.vectors import as_rows
from tacticopt.core.records.record import OutputError
from tacticopt.core.records.tensors import Array, Arrays, TensorSpec

# A row needs a match if its score is this many tolerances above the lowest kept score.
_SAFE_MARGIN = 5
# Rows further apart than this, relative to their columns' scale, are different objects.
_SAME_OBJECT = 0.1


@dataclass(frozen=True)
class _Image:
    """One image's rows: every picked output side by side, padding removed."""

    reference: Array
    candidate: Array


class MatchedDetections:
    """Keeps every batch's rows, since column scales and label columns are found over all rows."""

    def __init__(self, outputs: Sequence[TensorSpec], tolerance: float) -> None:
        self._outputs = outputs
        self._tolerance = tolerance
        self.reference: list[Arrays] = []
        self.candidate: list[Arrays] = []

    def update(self, reference: Arrays, candidate: Arrays, labels: Arrays | None) -> None:
        self.reference.append({spec.name: reference[spec.name] for spec in self._outputs})
        self.candidate.append({spec.name: candidate[spec.name] for spec in self._outputs})

    def result(self) -> tuple[OutputError, ...]:
        if _count_non_finite(self.candidate) > _count_non_finite(self.reference):
            measured = math.inf, NEW_NAN
        else:
            keeps_k = all(spec.selection == "topk" for spec in self._outputs)
            sides = _zeroed(self.reference), _zeroed(self.candidate)
            measured = _detections_error(*sides, keeps_k, self._tolerance)
        return tuple(OutputError(spec.name, "detections", *measured) for spec in self._outputs)


def label_columns(table: Array) -> Array:
    """A mask of the columns that hold only whole numbers, such as a class id beside a box."""
    return np.asarray(np.all(table == np.round(table), axis=0))


def _count_non_finite(sets: Sequence[Arrays]) -> int:
    return sum(int((~np.isfinite(array)).sum()) for arrays in sets for array in arrays.values())


def _zeroed(sets: Sequence[Arrays]) -> list[Arrays]:
    return [
        {name: np.nan_to_num(array, posinf=0, neginf=0) for name, array in arrays.items()}
        for arrays in sets
    ]


def _detections_error(
    reference: Sequence[Arrays], candidate: Sequence[Arrays], keeps_k: bool, tolerance: float
) -> Measured:
    """The worst of: the share of rows without a partner, and the L2 errors of scores and rows.

    `keeps_k` says that a two-dimensional output is images by rows, not rows by columns.
    """
    images: list[_Image] = []
    for expected, found in zip(reference, candidate, strict=True):
        tables = [list(_tables(outputs, keeps_k)) for outputs in (expected, found)]
        layouts = [[table.shape[1] for table in side] for side in tables]
        if layouts[0] != layouts[1] or not layouts[0]:
            return math.inf, "does not have the reference's layout of rows"
        images.extend(_Image(*pair) for pair in zip(*tables, strict=True))
    if len({image.reference.shape[1] for image in images}) != 1:
        return math.inf, "has rows whose width changes between input sets"

    everything = np.concatenate([image.reference for image in images])
    if not len(everything):
        invented = sum(len(image.candidate) for image in images)
        return float(bool(invented)), "rows where the reference has none"
    is_label = label_columns(everything)
    scales = np.sqrt(np.square(everything).mean(axis=0))
    scales[scales == 0] = 1.0
    score = _score_column(images, is_label)

    required = unmatched = 0
    matched: list[tuple[Array, Array, Array]] = []
    for image in images:
        rows, partners = _match(image, scales, is_label)
        safe = [_is_safe(t, image, score, tolerance) for t in (image.reference, image.candidate)]
        matched.append((image.reference[rows], image.candidate[partners], safe[0][rows]))
        for is_safe, found_partner in zip(safe, (rows, partners), strict=True):
            required += int(is_safe.sum())
            unmatched += int(is_safe.sum() - is_safe[found_partner].sum())

    kept, partnered, counts = (np.concatenate(side) for side in zip(*matched, strict=True))
    if not len(kept):
        return 1.0, "no row has a partner"
    kept, partnered = ((side / scales)[:, ~is_label] for side in (kept, partnered))
    if not counts.any():
        # Every score nearly ties with the cutoff. Trust only the closer half of the matches.
        distances = np.linalg.norm(partnered - kept, axis=1)
        counts = distances <= np.median(distances)
    errors = [
        (unmatched / max(required, 1), f"{unmatched} of {required} rows have no partner"),
        (relative_l2(kept[counts], partnered[counts]), "values of matched rows"),
    ]
    if score is not None:
        errors.append((_sorted_score_error(images, score), "sorted scores"))
    return worst(errors)


def _tables(outputs: Arrays, keeps_k: bool) -> Iterator[Array]:
    """Yield a table of rows for each image, or nothing if the outputs do not line up as rows."""
    largest = max(outputs.values(), key=lambda array: (array.ndim, array.size))
    # Fixed-size detectors add the number of rows in use: one integer an image.
    counts = {
        name: array.ravel()
        for name, array in outputs.items()
        if largest.ndim >= 3 and array.dtype.kind in "iu" and array.size == len(largest)
    }
    columns = [array for name, array in outputs.items() if name not in counts] or [largest]
    lowest_rank = min(array.ndim for array in columns)
    per_image = lowest_rank > 2 or (lowest_rank == 2 and (keeps_k or largest.ndim > 2))
    if not per_image:
        columns = [np.atleast_1d(array)[np.newaxis] for array in columns]
    if len({array.shape[:2] for array in columns}) != 1:
        return
    flat = [a.reshape(*a.shape[:2], math.prod(a.shape[2:])).astype(np.float64) for a in columns]
    for index, table in enumerate(np.concatenate(flat, axis=2)):
        used = table[: max(0, min((int(c[index]) for c in counts.values()), default=len(table)))]
        # Padding is all zeros or -1; a table of indices alone has none, and may start at zero.
        has_floats = any(array.dtype.kind == "f" for array in columns)
        yield used[~np.isin(used, (0, -1)).all(axis=1)] if has_floats else used


def _score_column(images: Sequence[_Image], is_label: Array) -> int | None:
    """Infer the score column: the most steadily decreasing one, if any nearly always decreases."""
    steps = np.concatenate([np.diff(image.reference, axis=0) for image in images])
    if not len(steps):
        return None
    # NMS sorts within each class, so a score may rise where the next class starts.
    falling = np.where(is_label, 0.0, (steps <= 0).mean(axis=0) * (steps < 0).any(axis=0))
    return int(falling.argmax()) if falling.max() >= 0.8 else None


def _match(image: _Image, scales: Array, is_label: Array) -> tuple[list[int], list[int]]:
    """Greedy matching: each reference row takes the nearest free candidate row with its labels."""
    rows: list[int] = []
    partners: list[int] = []
    is_free = np.ones(len(image.candidate), dtype=bool)
    for index, row in enumerate(image.reference):
        gaps = (image.candidate - row) / scales
        distances = np.sqrt(np.square(gaps).sum(axis=1) / max(1, int((~is_label).sum())))
        distances[~is_free | np.any(gaps[:, is_label] != 0, axis=1)] = np.inf
        if distances.min(initial=np.inf) <= _SAME_OBJECT:
            rows.append(index)
            partners.append(int(distances.argmin()))
            is_free[partners[-1]] = False
    return rows, partners


def _is_safe(table: Array, image: _Image, score: int | None, tolerance: float) -> Array:
    if score is None or not len(image.reference):
        return np.ones(len(table), dtype=bool)
    cut = image.reference[:, score].min()
    return np.asarray(table[:, score] > cut + _SAFE_MARGIN * tolerance * abs(cut))


def _sorted_score_error(images: Sequence[_Image], score: int) -> float:
    """Relative L2 error of the sorted scores. It applies even if no row needs a match."""
    expected, found = [], []
    for image in images:
        ranked = [-np.sort(-table[:, score]) for table in (image.reference, image.candidate)]
        # One row more or fewer is a near-tie at the threshold; beyond that, rows count as zeros.
        rows = max(min(map(len, ranked)), max(map(len, ranked)) - 1, 1)
        padded = [np.pad(scores[:rows], (0, max(0, rows - len(scores)))) for scores in ranked]
        expected.append(padded[0])
        found.append(padded[1])
    return relative_l2(np.concatenate(expected), np.concatenate(found))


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
