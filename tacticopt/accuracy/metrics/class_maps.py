"""Reading a segmentation's output as a map of classes, unless it is a soft mask or a depth map."""

from collections.abc import Iterable, Iterator

import numpy as np

from tacticopt.accuracy.metrics.vectors import are_probabilities, tie_widths
from tacticopt.core.records.tensors import Array, Arrays

# A probability or a logit this near its threshold may fall on either side.
_PROBABILITY_TIE = 1e-2
_LOGIT_TIE = 4e-2
# Among sigmoids' logits, the order of the classes that are absent is noise up to this gap.
_CLEAR_LEAD = 1.0

# The reference's and the candidate's class ids, or booleans with a channel for each class.
Maps = tuple[Array, Array]
# A class, the pixels that only one side gives it, and the pixels that either side does.
Overlap = tuple[str, int, int]

WHITE = 255
_WIDE_WHITE = 65535
# In a map of ids, more pixels than this share equal their next neighbours.
_FLAT = 0.6
# With fewer, there are no regions at all.
_GRAINY = 0.1
# A slope's mean step, in deviations of its levels. Unrelated numbers have 1.1.
_GENTLE = 0.6


def class_maps(
    reference: Array, candidate: Array, white: int | None = None
) -> tuple[Maps, Maps | None]:
    """Near-ties get the reference's class. With `white`, whole numbers are a soft mask's levels.

    Mostly negative logits may be for sigmoids or, as SegFormer's are, for a softmax. They get a
    second pair of maps, by the largest logit.
    """
    if white:
        expected, found = (
            channels_first(side / np.float32(white)) for side in (reference, candidate)
        )
        if expected.shape[1] > 1 and np.abs(expected.sum(axis=1) - 1).max() < 0.1:
            return _by_largest(expected, found, 2 / WHITE), None
        return _by_threshold(expected, found, True), None
    if reference.dtype.kind == "b":
        return (channels_first(reference), channels_first(candidate > 0.5)), None
    if reference.dtype.kind != "f":
        return (reference, np.rint(candidate).astype(int)), None
    expected, found = channels_first(reference), channels_first(candidate)
    is_share = are_probabilities(expected)
    if expected.shape[1] > 1:
        if _are_exclusive(expected, is_share):
            return _by_largest(expected, found, 0.0), None
        by_largest = None if is_share else _by_largest(expected, found, _CLEAR_LEAD)
        return _by_threshold(expected, found, is_share), by_largest
    if expected.min() >= 0 and np.array_equal(expected, np.rint(expected)):
        return (expected.astype(int), np.rint(found).astype(int)), None
    plain = _by_threshold(expected, found, is_share)
    if is_share or not are_probabilities(expected / WHITE):
        return plain, None
    greys = _by_threshold(expected / WHITE, found / WHITE, True)
    if greys[0].any():
        return greys, None
    # An empty mask from 0 to 255 looks like the logits of a full one, so both readings count.
    return (greys[0], greys[1] | (plain[0] ^ plain[1])), None


def holds_masks(name: str, reference: Iterable[Arrays]) -> bool:
    """Whether the output gives its pixels more than one class in any of these sets."""
    for outputs in reference:
        if (output := np.atleast_2d(outputs[name])).size:
            readings = (maps[0] for maps in class_maps(output, output) if maps)
            if any(np.any(each != each.flat[0]) for each in readings):
                return True
    return False


def _by_largest(expected: Array, found: Array, least_tie: float) -> Maps:
    scores = np.moveaxis(expected, 1, -1)
    before, after = expected.argmax(axis=1), found.argmax(axis=1)
    if (differs := before != after).any():
        rows = scores[differs]
        regrets = rows.max(axis=1) - rows[np.arange(len(rows)), after[differs]]
        is_tie = regrets <= np.maximum(tie_widths(scores)[differs][:, 0], least_tie)
        after[differs] = np.where(is_tie, before[differs], after[differs])
    return before, after


def _by_threshold(expected: Array, found: Array, is_share: bool) -> Maps:
    threshold, tie = (0.5, _PROBABILITY_TIE) if is_share else (0.0, _LOGIT_TIE)
    is_tie = (np.abs(expected - threshold) <= tie) & (np.abs(found - threshold) <= 2 * tie)
    return expected > threshold, np.where(is_tie, expected, found) > threshold


def _are_exclusive(scores: Array, is_share: bool) -> bool:
    """Whether the classes compete, as under a softmax, and do not each have a sigmoid."""
    # Logits for sigmoids leave the background with no positive class.
    if not is_share and (scores.max(axis=1) >= 0).mean() > 0.5:
        return True
    shares = scores if is_share else np.exp(np.minimum(scores, 1))
    return bool(np.abs(shares.sum(axis=1) - 1).max() <= 1e-2)


def channels_first(array: Array) -> Array:
    if array.ndim < 4:
        return array[:, None]
    *_, first, second, last = array.shape
    is_last = last < second and (first == second or 4 * last <= min(first, second))
    return np.moveaxis(array, -1, 1) if is_last else array


def overlaps(expected: Array, found: Array, reading: str = "") -> Iterator[Overlap]:
    """The overlap of each class in one sample."""
    if expected.dtype.kind == "b":
        # The background is a class too, and channel n is class n + 1.
        planes = [(~expected.any(axis=0), ~found.any(axis=0)), *zip(expected, found, strict=True)]
        for kind, (before, after) in enumerate(planes):
            differing, union = np.count_nonzero(before ^ after), np.count_nonzero(before | after)
            yield f"class {kind}", int(differing), int(union)
        return
    differs = expected != found
    areas, lost, gained = (
        dict(zip(*(each.tolist() for each in np.unique(ids, return_counts=True)), strict=True))
        for ids in (expected, expected[differs], found[differs])
    )
    for kind in areas.keys() | gained.keys():
        yield (
            f"class {kind}{reading}",
            lost.get(kind, 0) + gained.get(kind, 0),
            areas.get(kind, 0) + gained.get(kind, 0),
        )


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
