"""The vectors in an output: finding them, telling probabilities from scores, and near-ties.

A near-tie is a decision that healthy rounding may settle either way.
"""

import numpy as np

from tacticopt.core.records.tensors import Array, Arrays

# Two scores tie within this share of their row's range, or within a few FP16 steps of their size.
_OF_RANGE = 1e-2
_OF_SIZE = 2e-3
_FEW_CLASSES = 3
_FEW_ROWS = 8

# Rounding may put a probability this far outside 0 to 1. ONNX Runtime's Sigmoid exceeds 1.
SLACK = 1e-3


def row_ranges(scores: Array) -> Array:
    """Each row's range along the last axis, or the mean range if that is larger. Masks are -inf."""
    is_real = np.isfinite(scores)
    highest = scores.max(axis=-1, keepdims=True, where=is_real, initial=-np.inf)
    lowest = scores.min(axis=-1, keepdims=True, where=is_real, initial=np.inf)
    ranges = np.maximum(highest - lowest, 0)
    return np.asarray(np.maximum(ranges, np.median(ranges) if ranges.size else 0))


def tie_widths(scores: Array) -> Array:
    best = np.abs(np.nan_to_num(scores.max(axis=-1, keepdims=True), posinf=0, neginf=0))
    # Where a few scores all but tie, their range says nothing. They are logits or probabilities.
    least = _OF_RANGE if scores.shape[-1] <= _FEW_CLASSES and best.size < _FEW_ROWS else 0.0
    return np.asarray(np.maximum(_OF_RANGE * row_ranges(scores), _OF_SIZE * best).clip(min=least))


def with_ties_settled(name: str, reference: Arrays, candidate: Array, scores: Arrays) -> Array:
    """The candidate's ids or booleans, with the reference's wherever its `scores` nearly tie.

    An output's scores are another output, of which it is the argmax, the top k or a threshold.
    """
    expected = reference[name]
    for values in scores.values():
        if (is_tie := _ties(expected, candidate, values)) is not None:
            return np.where(is_tie, expected, candidate)
    return candidate


def _ties(expected: Array, found: Array, scores: Array) -> Array | None:
    if expected.shape == scores.shape:
        for threshold in (0.5, 0.0):
            if np.array_equal(scores > threshold, expected):
                scale = 1.0 if threshold else np.abs(scores[np.isfinite(scores)]).max(initial=0)
                return np.asarray(np.abs(scores - threshold) <= _OF_RANGE * scale)
    if expected.dtype.kind == "b" or np.any(found != np.rint(found)):
        return None
    for axis in reversed(range(scores.ndim)):
        rows = np.moveaxis(scores, axis, -1)
        is_dropped = expected.ndim == scores.ndim - 1
        if not (is_dropped or expected.ndim == scores.ndim):
            continue
        wanted, given = (
            ids[..., None] if is_dropped else np.moveaxis(ids, axis, -1)
            for ids in (expected, found)
        )
        count = rows.shape[-1]
        fits = wanted.shape[:-1] == rows.shape[:-1] and 0 < wanted.shape[-1] <= count
        if not (fits and wanted.min() >= 0 and wanted.max() < count):
            continue
        deserved = np.take_along_axis(rows, wanted.astype(np.intp), axis=-1)
        if np.array_equal(deserved, np.sort(rows)[..., ::-1][..., : wanted.shape[-1]]):
            places = np.clip(given.astype(np.intp), 0, count - 1)
            with np.errstate(invalid="ignore"):
                gaps = np.abs(np.take_along_axis(rows, places, axis=-1) - deserved)
            is_tie = (gaps <= tie_widths(rows)) & (places == given)
            return np.asarray(is_tie[..., 0] if is_dropped else np.moveaxis(is_tie, -1, axis))
    return None


def without_pooled_axes(array: Array) -> Array:
    """[N, C, 1, 1] as [N, C]."""
    while array.ndim > 2 and array.shape[-1] == 1:
        array = array[..., 0]
    return array


def as_rows(array: Array) -> Array:
    """The vectors along the last axis, in float64. An empty array has none."""
    width = array.shape[-1] if array.ndim and array.size else 1
    return array.reshape(-1, width).astype(np.float64, copy=False)


def are_probabilities(values: Array) -> bool:
    return bool(values.min(initial=0) >= -SLACK and values.max(initial=0) <= 1 + SLACK)


def are_distributions(scores: Array, axis: int = -1) -> bool:
    """Whether a softmax along the axis made these scores, or its logarithm."""
    if scores.size == 0 or scores.shape[axis] < 2 or not scores.max() <= 1 + SLACK:
        return False
    shares = scores if are_probabilities(scores) else np.exp(scores)
    return bool(np.abs(shares.sum(axis=axis, dtype=np.float32) - 1).max() <= 1e-2)
