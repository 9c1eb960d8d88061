"""Recognizing the rows that a detector leaves after NMS, by their shapes and values."""

from dataclasses import replace

import numpy as np

from tacticopt.accuracy.metrics.detection.layouts import Rows, side_by_side
from tacticopt.accuracy.metrics.detection.matching import MOSTLY, are_corners, have_a_size
from tacticopt.accuracy.metrics.probabilities import are_probabilities
from tacticopt.core.records.tensors import Array, Arrays

# More rows than these for one picture are anchors.
_MOST_ROWS = 1000
# A whole body's 133 keypoints fit.
_MOST_COLUMNS = 512
# Coordinates above this are pixels, and not shares of the picture.
_IN_PIXELS = 2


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
