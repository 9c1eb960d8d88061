"""Recognizing a detector's outputs by their shapes and values.

With `only_if_sure`, as when no gate is given, the values must also look like detections: mostly
background, with boxes that have a size.
"""

from itertools import permutations

import numpy as np

from tacticopt.accuracy.box_layouts import Anchors, Detr, Layout, Rows, Yolo, side_by_side, softmax
from tacticopt.accuracy.detections import CONFIDENT
from tacticopt.core.tensors import Array, Arrays

# Fewer anchors or queries than these are more likely something else.
_FEWEST_ANCHORS = 64
_FEWEST_QUERIES = 5
# Rounding may put a probability this far outside 0 to 1.
_SLACK = 1e-3
# The share of boxes that must have a size. A poor detection may be inside out.
_MOSTLY = 0.8


def find_layout(outputs: Arrays, only_if_sure: bool = False) -> Layout | None:
    floats = {name: array for name, array in outputs.items() if array.dtype.kind == "f"}
    for name in floats:
        if rows := _find_rows(name, outputs, only_if_sure):
            return rows
    for scores, boxes in permutations(floats, 2):
        if pair := _find_pair(scores, boxes, floats, only_if_sure):
            return pair
    return next(filter(None, (_find_yolo(*each, only_if_sure) for each in floats.items())), None)


def _find_pair(first: str, second: str, outputs: Arrays, only_if_sure: bool) -> Layout | None:
    scores, boxes = outputs[first], outputs[second]
    if not (scores.ndim == 3 and scores.size and boxes.shape == (*scores.shape[:2], 4)):
        return None
    is_distribution = np.allclose(boxes.sum(axis=-1), 1, atol=1e-2)
    if is_distribution or not _have_a_size(boxes[..., 2:]):
        return None
    if only_if_sure and boxes.shape[1] < _FEWEST_QUERIES:
        return None
    if _are_shares(scores):
        shares = {at: (scores[..., at] > CONFIDENT).mean() for at in (0, -1) if scores.shape[2] > 1}
        background = next((at for at, share in shares.items() if share > 0.5), None)
        if only_if_sure and background is None and not _is_sparse(scores >= CONFIDENT):
            return None
        return Anchors(first, second, _are_corners(boxes, 0.99), background)
    is_sparse = _is_sparse(scores >= 0)
    is_empty = softmax(scores.astype(np.float32))[..., -1] > CONFIDENT
    has_no_object = scores.shape[2] > 1 and is_empty.mean() > (0.5 if is_sparse else 0)
    choices = np.bincount(scores.argmax(axis=-1).ravel(), minlength=scores.shape[2])
    is_commonest = is_empty.sum() >= 2 * choices[:-1].max(initial=1)
    if only_if_sure and not (is_sparse or (has_no_object and is_commonest)):
        return None
    return Detr(first, second, bool(has_no_object))


def _find_yolo(name: str, array: Array, only_if_sure: bool) -> Yolo | None:
    if array.ndim != 3 or not array.size:
        return None
    for has_anchors_last in sorted((True, False), key=lambda last: -array.shape[1 + last]):
        tables = array.swapaxes(1, 2) if has_anchors_last else array
        rest = tables[..., 4:]
        is_share = (rest.min(axis=(0, 1)) >= -_SLACK) & (rest.max(axis=(0, 1)) <= 1 + _SLACK)
        scores = rest[..., : int(np.append(is_share, False).argmin())]
        if not (scores.size and _have_a_size(tables[..., 2:4])):
            continue
        has_objectness = not has_anchors_last and _has_objectness(scores)
        chances = scores[..., :1] if has_objectness else scores
        if np.median(tables[..., 2:4]) <= 2 * np.median(chances):
            continue
        is_sure = tables.shape[1] >= _FEWEST_ANCHORS and _is_sparse(chances >= CONFIDENT / 2)
        if is_sure or not only_if_sure:
            return Yolo(name, has_anchors_last, has_objectness, 4 + scores.shape[2])
    return None


def _has_objectness(scores: Array) -> bool:
    """Class scores that are conditional on an object are high beside it, and often without it."""
    if scores.shape[2] < 2:
        return False
    first, best = scores[..., 0], scores[..., 1:].max(axis=-1)
    if (is_object := first >= CONFIDENT).any():
        return bool(np.median(best[is_object]) >= CONFIDENT / 2)
    return bool(np.median(best) >= 0.05)


def _find_rows(name: str, outputs: Arrays, only_if_sure: bool) -> Rows | None:
    array = outputs[name]
    if array.ndim not in (2, 3) or not 4 <= array.shape[-1] <= 7:
        return None
    others = {other: each for other, each in outputs.items() if other != name}
    leading = array.shape[:-1]
    columns = [other for other, each in others.items() if each.shape in (leading, (*leading, 1))]
    counts = (
        other
        for other, each in others.items()
        if array.ndim == 3 and other not in columns and each.size == len(array) and _are_whole(each)
    )
    names, count = (name, *columns), next(counts, None)
    tables = side_by_side([outputs[each] for each in names])
    if count:
        tables = tables[np.arange(tables.shape[1]) < outputs[count].reshape(-1, 1)]
    table = tables.reshape(-1, tables.shape[-1])
    # Padding is all zeros or all -1.
    table = table[~np.isin(table, (0, -1)).all(axis=1)]
    has_pictures = array.shape[-1] == 7 and array.ndim == 2 and _are_whole(table[:, 0])
    table = table[:, 1:] if has_pictures else table
    if table.shape[1] not in (5, 6) or not _are_corners(table, _MOSTLY):
        return None
    if table.shape[1] == 5:
        is_sorted = len(table) < 2 or (np.diff(table[:, 4]) <= 0).mean() >= _MOSTLY
        is_sure = not only_if_sure or (is_sorted and table[:, :4].max(initial=0) > 2)
        return Rows(names, 4, None, count) if is_sure and _are_shares(table[:, 4]) else None
    for score, kind in ((5, 4), (4, 5)) if has_pictures else ((4, 5), (5, 4)):
        if _are_shares(table[:, score]) and _are_whole(table[:, kind]):
            return Rows(names, score, kind, count, has_pictures)
    return None


def _is_sparse(is_confident: Array) -> bool:
    """Whether most anchors or queries have no confident class."""
    return bool(is_confident.any(axis=-1).mean() < 0.5)


def _have_a_size(sizes: Array) -> bool:
    return bool((sizes > 2e-3).mean() >= _MOSTLY)


def _are_corners(boxes: Array, share: float) -> bool:
    is_upright = (boxes[..., 2:4] >= boxes[..., :2]).all(axis=-1)
    return bool((~is_upright).sum() <= max(is_upright.size > 2, (1 - share) * is_upright.size))


def _are_shares(values: Array) -> bool:
    return bool(values.min(initial=0) >= -_SLACK and values.max(initial=0) <= 1 + _SLACK)


def _are_whole(values: Array) -> bool:
    return values.dtype.kind != "f" or bool(np.all(values == np.rint(values)))
