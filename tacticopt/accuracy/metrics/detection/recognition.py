"""Recognizing a detector's outputs by their shapes and values.

With `only_if_sure`, as when no gate is given, the values must also look like detections: mostly
background, with boxes that have a size.
"""

from itertools import permutations, product

import numpy as np

from tacticopt.accuracy.metrics.detection.layouts import Anchors, Detr, Layout, Yolo, softmax
from tacticopt.accuracy.metrics.detection.matching import (
    CONFIDENT,
    are_corners,
    has_objectness,
    have_a_size,
)
from tacticopt.accuracy.metrics.detection.row_recognition import find_other_rows, find_rows
from tacticopt.accuracy.metrics.detection.undecoded import find_raw_heads, find_raw_pair
from tacticopt.accuracy.metrics.probabilities import SLACK, are_probabilities
from tacticopt.core.records.tensors import Array, Arrays

# Fewer anchors or queries than these are more likely something else.
_FEWEST_ANCHORS = 64
_FEWEST_QUERIES = 5
# So many raw boxes must be upright for their four numbers to be corners.
_NEARLY_ALL = 0.99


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
