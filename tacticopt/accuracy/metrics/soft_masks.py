"""Telling a soft mask in whole numbers from a map of class ids, and a mask from a depth map."""

import numpy as np

from tacticopt.core.records.tensors import Array

WHITE = 255
_WIDE_WHITE = 65535
# In a map of ids, more pixels than this share equal their next neighbours.
_FLAT = 0.6
# With fewer, there are no regions at all.
_GRAINY = 0.1
# A slope's mean step, in deviations of its levels. Unrelated numbers have 1.1.
_GENTLE = 0.6


def white_of(levels: Array) -> int | None:
    """The level of a pixel that is surely in the mask, if these may be levels at all."""
    is_whole = levels.dtype.kind in "iu" or (
        levels.dtype.kind == "f" and np.array_equal(levels, np.rint(levels))
    )
    if not is_whole or levels.min() < 0:
        return None
    if levels.dtype == np.uint16:
        return _WIDE_WHITE
    return WHITE if levels.max() <= WHITE else None


def is_soft(levels: Array) -> bool:
    """Whether the levels pass through greys on their way to white, where ids fill regions."""
    if not (white := white_of(levels)) or levels.max() < white / 2:
        return False
    planes = levels.squeeze(-1) if levels.shape[-1] == 1 and levels.ndim > 2 else levels
    corner, right = planes[..., :-1, :-1], planes[..., :-1, 1:]
    is_grey = (corner > 0.06 * white) & (corner < 0.94 * white)
    is_flat = (corner == planes[..., 1:, :-1]) & (corner == right)
    greys = corner[is_grey]
    if not (greys.size and greys.min() < white / 2 < greys.max()):
        return False
    if (flat := is_flat[is_grey].mean()) >= _FLAT:
        return False
    # Small regions of many ids are not flat either, but their neighbours' numbers are unrelated.
    steps = np.abs(greys.astype(np.float32) - right[is_grey])
    is_smooth = steps.sum() < _GENTLE * greys.std() * np.count_nonzero(steps)
    has_white = levels.max() >= 0.75 * white
    return bool(is_smooth or (has_white and (flat < _GRAINY or is_grey.mean() < 0.5)))


def is_decided(shares: Array) -> bool:
    """Whether a map from 0 to 1 is mostly near those two ends, and reaches both."""
    low, high = np.mean(shares < 0.2), np.mean(shares > 0.8)
    between = 1 - low - high
    return bool(between < 0.3 and min(low, high) > between / 3)
