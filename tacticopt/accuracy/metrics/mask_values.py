"""Mask values in an output, such as -1e9 or -inf, which would swamp the real values' error."""

import numpy as np

from tacticopt.core.records.tensors import Array

# Magnitudes that may separate real values from masks, and the gap that must lie between the two.
_THRESHOLDS = (6e1, 5e2, 5e3, 5e5, 1e8, 1e29)
_GAP = 10
# A value that is plainly a mask, such as -100 or -1e4, needs only this gap.
_GAP_IF_ROUND = 4
_SMALLEST_UNLESS_ROUND = 5e2
_MOST_LEVELS = 4
# A mask beyond this works as well at any other magnitude beyond it, such as FP16's largest.
_SATURATED = 5e3
_AS_INFINITY = 1e29
# A Softmax in FP32 gives nothing to a score this far below the others.
_VANISHING = 80


def masked_places(reference: Array) -> Array:
    """Where the reference is not finite, or holds one of a few values far beyond all others."""
    if -_THRESHOLDS[0] < reference.min(initial=0) <= reference.max(initial=0) < _THRESHOLDS[0]:
        return np.zeros((), dtype=bool)
    hidden = ~np.isfinite(reference)
    sizes = np.abs(np.where(hidden, 0, reference))
    largest = float(sizes.max(initial=0))
    for threshold in (each for each in _THRESHOLDS if each <= largest):
        is_large = sizes >= threshold
        ordinary = float(sizes[~is_large].max(initial=0))
        values, least = reference[is_large], float(sizes[is_large].min())
        if least >= max(_GAP * ordinary, _SMALLEST_UNLESS_ROUND):
            is_mask = _are_constants(values, ordinary, bool(is_large.all()))
        else:
            is_one_value = len(values) > 1 and values.min() == values.max() < 0
            is_mask = is_one_value and least >= _GAP_IF_ROUND * ordinary and _is_round(least)
        if is_mask:
            return np.asarray(hidden | is_large)
    return np.asarray(hidden)


def keeps_masks(reference: Array, candidate: Array, masked: Array) -> bool:
    """Whether the candidate masks the same places, with the same value or a clamped one."""
    expected, found = (side[masked].astype(np.float64) for side in (reference, candidate))
    ordinary = float(np.abs(reference[~masked]).max(initial=0))
    with np.errstate(invalid="ignore"):
        outwards = found * np.sign(expected)
        is_close = np.abs(found - expected) <= 2e-2 * np.abs(expected)
    may_clamp = (expected <= -_SATURATED) | (expected >= _AS_INFINITY)
    is_clamped = may_clamp & (outwards >= max(_SATURATED, ordinary))
    # log(0) is a large finite number where a kernel does not underflow.
    by_infinity = np.isnan(expected) | (outwards >= ordinary + _VANISHING)
    return bool(np.where(np.isfinite(expected), is_close | is_clamped, by_infinity).all())


def _are_constants(values: Array, ordinary: float, is_everything: bool) -> bool:
    """Whether the values are a few constants, each perhaps added to an ordinary value."""
    ordered = np.sort(values.astype(np.float64))
    slack = 2 * ordinary + 1e-3 * np.abs(ordered)
    starts = np.flatnonzero(np.diff(ordered) > slack[1:]) + 1
    return len(starts) < _MOST_LEVELS and all(
        level[-1] - level[0] <= own[0]
        and (_is_round(level[0]) or (len(level) > 1 and not is_everything))
        for level, own in zip(np.split(ordered, starts), np.split(slack, starts), strict=True)
    )


def _is_round(value: float) -> bool:
    power = np.log10(abs(value))
    return bool(abs(power - round(power)) < 2e-3 or abs(value) >= _AS_INFINITY or value == -65504)
