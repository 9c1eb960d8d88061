"""Recognizing a detector's outputs, before or after NMS, by their shapes and values.

With `only_if_sure`, as when no gate is given, the values must also look like detections: mostly
background, with boxes that have a size.
"""

from dataclasses import replace
from itertools import permutations, product

import numpy as np

from tacticopt.accuracy.metrics.detection.layouts import (
    Anchors,
    Detr,
    Layout,
    Rows,
    Yolo,
    find_raw_heads,
    find_raw_pair,
    side_by_side,
    softmax,
)
from tacticopt.accuracy.metrics.detection.matching import (
    CONFIDENT,
    MOSTLY,
    are_corners,
    has_objectness,
    have_a_size,
)
from tacticopt.accuracy.metrics.vectors import SLACK, are_probabilities
from tacticopt.core.records.tensors import Array, Arrays

# Fewer anchors or queries than these are more likely something else.
_FEWEST_ANCHORS = 64
_FEWEST_QUERIES = 5
# So many raw boxes must be upright for their four numbers to be corners.
_NEARLY_ALL = 0.99

# More rows than these for one picture are anchors.
_MOST_ROWS = 1000
# A whole body's 133 keypoints fit.
_MOST_COLUMNS = 512
# Coordinates above this are pixels, and not shares of the picture.
_IN_PIXELS = 2


def find_layout(outputs: Arrays, only_if_sure: bool = False) -> Layout | None:
    floats = {name: array for name, array in outputs.items() if array.dtype.kind == "f"}
    strictness = (True,) if only_if_sure else (True, False)
    for name in floats:
        if rows := find_rows(name, outputs, only_if_sure):
            return rows
    for scores, boxes in permutations(floats, 2):
        if deltas := find_raw_pair(scores, boxes, floats):
            return deltas
    # Hidden states beside the boxes have the shape of logits, but not their values.
    for is_sure, (scores, boxes) in product(strictness, permutations(floats, 2)):
        if pair := _find_pair(scores, boxes, floats, is_sure):
            return pair
    for name in floats:
        if rows := find_other_rows(name, outputs, only_if_sure):
            return rows
    yolos = (_find_yolo(*each, sure) for sure in strictness for each in floats.items())
    return find_raw_heads(floats) or next(filter(None, yolos), None)


def _find_pair(first: str, second: str, outputs: Arrays, only_if_sure: bool) -> Layout | None:
    scores, boxes = outputs[first], outputs[second]
    if not (scores.ndim == 3 and scores.size and boxes.shape == (*scores.shape[:2], 4)):
        return None
    is_distribution = np.allclose(boxes.sum(axis=-1), 1, atol=1e-2)
    if is_distribution or not have_a_size(boxes[..., 2:]):
        return None
    if only_if_sure and boxes.shape[1] < _FEWEST_QUERIES:
        return None
    if are_probabilities(scores):
        shares = {at: (scores[..., at] > CONFIDENT).mean() for at in (0, -1) if scores.shape[2] > 1}
        background = next((at for at, share in shares.items() if share > 0.5), None)
        if only_if_sure and background is None and not _is_sparse(scores >= CONFIDENT):
            return None
        return Anchors(first, second, are_corners(boxes, _NEARLY_ALL), background)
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
        is_share = (rest.min(axis=(0, 1)) >= -SLACK) & (rest.max(axis=(0, 1)) <= 1 + SLACK)
        scores = rest[..., : int(np.append(is_share, False).argmin())]
        if not (scores.size and have_a_size(tables[..., 2:4])):
            continue
        is_conditional = not has_anchors_last and has_objectness(scores)
        chances = scores[..., :1] if is_conditional else scores
        if np.median(tables[..., 2:4]) <= 2 * np.median(chances):
            continue
        is_sure = tables.shape[1] >= _FEWEST_ANCHORS and _is_sparse(chances >= CONFIDENT / 2)
        if is_sure or not only_if_sure:
            has_corners = are_corners(tables, _NEARLY_ALL)
            return Yolo(name, has_anchors_last, is_conditional, 4 + scores.shape[2], has_corners)
    return None


def _is_sparse(is_confident: Array) -> bool:
    """Whether most anchors or queries have no confident class."""
    return bool(is_confident.any(axis=-1).mean() < 0.5)


def find_rows(name: str, outputs: Arrays, only_if_sure: bool) -> Rows | None:
    """Rows of corners, a score and perhaps a class."""
    array = outputs[name]
    if array.ndim not in (2, 3) or not 4 <= array.shape[-1] <= 7:
        return None
    rows, tables, is_used = _gathered(name, outputs)
    table = tables[is_used]
    has_pictures = array.shape[-1] == 7 and array.ndim == 2 and _are_whole(table[:, 0])
    table = table[:, 1:] if has_pictures else table
    if table.shape[1] not in (5, 6) or not are_corners(table, MOSTLY):
        return None
    if table.shape[1] == 5:
        is_sorted = len(table) < 2 or (np.diff(table[:, 4]) <= 0).mean() >= MOSTLY
        is_sure = not only_if_sure or (is_sorted and table[:, :4].max(initial=0) > _IN_PIXELS)
        return rows if is_sure and are_probabilities(table[:, 4]) else None
    for score, kind in ((5, 4), (4, 5)) if has_pictures else ((4, 5), (5, 4)):
        if are_probabilities(table[:, score]) and _are_whole(table[:, kind]):
            return replace(
                rows, score_column=score, class_column=kind, has_picture_column=has_pictures
            )
    return None


def find_other_rows(name: str, outputs: Arrays, only_if_sure: bool) -> Rows | None:
    """Rows with a centre and a size, or with further columns after the score and class.

    Raw anchors may have the same columns, so these rows must also be sorted by their scores.
    """
    array = outputs[name]
    if array.ndim not in (2, 3) or not 4 <= array.shape[-1] <= _MOST_COLUMNS:
        return None
    if array.ndim == 3 and array.shape[1] > _MOST_ROWS:
        return None
    rows, tables, is_used = _gathered(name, outputs)
    table = tables[is_used]
    if table.shape[1] < 5 or not (are_probabilities(table[:, 4]) and have_a_size(table[:, 2:4])):
        return None
    has_class_scores = table.shape[1] > 6 and len(table) and are_probabilities(table[:, 5:])
    has_class = table.shape[1] > 5 and _are_whole(table[:, 5])
    if has_class_scores or not (has_class or np.all(table[:, 2:4].max(axis=1) > _IN_PIXELS)):
        return None
    steps = np.diff(tables[..., 4])[is_used[:, 1:]]
    falls, rises = np.count_nonzero(steps < 0), np.count_nonzero(steps > 0)
    is_padded = is_used[:, :1].any() and not is_used[:, -1].any()
    if falls < MOSTLY * (falls + rises) or (only_if_sure and falls < 2 and not is_padded):
        return None
    has_corners = bool((table[:, 2:4] >= table[:, :2]).all(axis=1).sum() >= MOSTLY * len(table))
    return replace(rows, class_column=5 if has_class else None, has_corners=has_corners)


def _gathered(name: str, outputs: Arrays) -> tuple[Rows, Array, Array]:
    """The outputs that go with these boxes, their table for each picture, and its rows in use."""
    array = outputs[name]
    others = {other: each for other, each in outputs.items() if other != name}
    leading = array.shape[:-1]
    columns = [other for other, each in others.items() if each.shape in (leading, (*leading, 1))]
    others = {other: each for other, each in others.items() if other not in columns}
    counts = (
        other
        for other, each in others.items()
        if array.ndim == 3 and each.size == len(array) and _are_whole(each)
    )
    attached = tuple(n for n, each in others.items() if each.shape[: len(leading)] == leading)
    rows = Rows((name, *columns), 4, None, next(counts, None), attached=attached)
    tables = side_by_side([outputs[each] for each in rows.names])
    # Padding is all zeros or all -1.
    is_used = ~((tables == 0) | (tables == -1)).all(axis=-1)
    if rows.count:
        is_used &= np.arange(tables.shape[1]) < outputs[rows.count].reshape(-1, 1)
    return rows, tables, is_used


def _are_whole(values: Array) -> bool:
    return values.dtype.kind != "f" or bool(np.all(values == np.rint(values)))
