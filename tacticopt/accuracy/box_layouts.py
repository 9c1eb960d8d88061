"""Recognizing a detector's outputs by their shapes and values, and decoding them."""

from dataclasses import dataclass
from itertools import permutations
from typing import Protocol

import numpy as np

from tacticopt.accuracy.detections import CONFIDENT, Detections, corners
from tacticopt.core.tensors import Array, Arrays

# Fewer anchors or queries than these are more likely something else.
_FEWEST_ANCHORS = 64
_FEWEST_QUERIES = 5


class Layout(Protocol):
    @property
    def outputs(self) -> tuple[str, ...]: ...

    def decode(self, outputs: Arrays) -> list[Detections]:
        """The detections of each picture in the batch."""


@dataclass(frozen=True)
class Yolo:
    """One tensor with, for each anchor: centre and size, objectness (up to v7), class scores."""

    name: str
    has_anchors_last: bool
    has_objectness: bool

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.name,)

    def decode(self, outputs: Arrays) -> list[Detections]:
        tables = outputs[self.name].swapaxes(1, 2) if self.has_anchors_last else outputs[self.name]
        return [
            Detections.of_table(
                corners(table[:, :4]),
                table[:, 4:5] * table[:, 5:] if self.has_objectness else table[:, 4:],
                is_raw=True,
            )
            for table in tables
        ]


@dataclass(frozen=True)
class Detr:
    """For each query: class logits in one tensor, and centre and size from 0 to 1 in another."""

    logits: str
    boxes: str
    # DETR has a softmax whose last class is "no object". Its successors have a sigmoid for each.
    has_no_object: bool

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.logits, self.boxes

    def decode(self, outputs: Arrays) -> list[Detections]:
        logits = outputs[self.logits].astype(np.float32)
        scores = _softmax(logits)[..., :-1] if self.has_no_object else (1 + np.tanh(logits / 2)) / 2
        pictures = zip(corners(outputs[self.boxes]), scores, strict=True)
        return [Detections.of_table(boxes, table, is_raw=False) for boxes, table in pictures]


@dataclass(frozen=True)
class Rows:
    """Rows after NMS, in one tensor or side by side in several, the corners first."""

    names: tuple[str, ...]
    score_column: int
    class_column: int | None
    # The output with the number of rows in use, as EfficientNMS has.
    count: str | None = None
    # Whether a first column holds each row's picture, as in YOLOv7's end-to-end export.
    has_picture_column: bool = False

    @property
    def outputs(self) -> tuple[str, ...]:
        return (*self.names, self.count) if self.count else self.names

    def decode(self, outputs: Arrays) -> list[Detections]:
        tables = list(_side_by_side([outputs[name] for name in self.names]))
        if self.has_picture_column:
            (rows,) = tables
            count = int(np.clip(rows[:, 0].max(initial=0), 0, 4096)) + 1
            tables = [rows[rows[:, 0] == picture, 1:] for picture in range(count)]
        if self.count:
            used = outputs[self.count].ravel().tolist()
            tables = [table[: max(0, int(n))] for table, n in zip(tables, used, strict=False)]
        column = self.class_column
        return [
            Detections.of(
                table[:, :4],
                table[:, self.score_column],
                np.rint(table[:, column]) if column else np.zeros(len(table)),
            )
            for table in tables
        ]


def find_layout(outputs: Arrays, only_if_sure: bool = False) -> Layout | None:
    """`only_if_sure` passes over forms that other kinds of model have too."""
    floats = {name: array for name, array in outputs.items() if array.dtype.kind == "f"}
    for name in floats:
        if rows := _find_rows(name, outputs, only_if_sure):
            return rows
    for (logits, scores), (name, boxes) in permutations(floats.items(), 2):
        is_pair = scores.ndim == boxes.ndim == 3 and boxes.shape == (*scores.shape[:2], 4)
        if not is_pair or (only_if_sure and boxes.shape[1] < _FEWEST_QUERIES):
            continue
        if _are_shares(boxes) and not _are_shares(scores):
            is_empty = _softmax(scores.astype(np.float32))[..., -1] > CONFIDENT
            is_dominant = (is_empty & (scores[..., -1] > scores.mean(axis=-1))).mean() > 0.25
            return Detr(logits, name, bool(is_dominant))
    return next(filter(None, (_find_yolo(*each, only_if_sure) for each in floats.items())), None)


def _find_yolo(name: str, array: Array, only_if_sure: bool) -> Yolo | None:
    if array.ndim != 3 or not array.size:
        return None
    for has_anchors_last in sorted((True, False), key=lambda last: -array.shape[1 + last]):
        tables = array.swapaxes(1, 2) if has_anchors_last else array
        if tables.shape[2] < 5 or not _are_shares(tables[..., 4:]) or tables[..., 2:4].min() < 0:
            continue
        is_in_pixels = np.median(tables[..., :4]) > 1
        if only_if_sure and not (is_in_pixels and tables.shape[1] >= _FEWEST_ANCHORS):
            continue
        return Yolo(name, has_anchors_last, not has_anchors_last and _has_objectness(tables))
    return None


def _has_objectness(tables: Array) -> bool:
    """Class scores that are conditional on an object are high beside it, and often without it."""
    if tables.shape[2] < 6:
        return False
    first, best = tables[..., 4], tables[..., 5:].max(axis=-1)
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
    tables = _side_by_side([outputs[each] for each in names])
    if count:
        tables = tables[np.arange(tables.shape[1]) < outputs[count].reshape(-1, 1)]
    table = tables.reshape(-1, tables.shape[-1])
    # Padding is all zeros or all -1.
    table = table[~np.isin(table, (0, -1)).all(axis=1)]
    has_pictures = array.shape[-1] == 7 and array.ndim == 2 and _are_whole(table[:, 0])
    table = table[:, 1:] if has_pictures else table
    if table.shape[1] not in (5, 6) or not np.all(table[:, 2:4] >= table[:, :2]):
        return None
    if table.shape[1] == 5:
        is_sure = not only_if_sure or table[:, :4].max(initial=0) > 2
        return Rows(names, 4, None, count) if is_sure and _are_shares(table[:, 4]) else None
    for score, kind in ((5, 4), (4, 5)) if has_pictures else ((4, 5), (5, 4)):
        if _are_shares(table[:, score]) and _are_whole(table[:, kind]):
            return Rows(names, score, kind, count, has_pictures)
    return None


def _side_by_side(arrays: list[Array]) -> Array:
    """Join the outputs into one array of pictures, rows and columns."""
    rank = arrays[0].ndim
    columns = [array if array.ndim == rank else array[..., None] for array in arrays]
    joined = np.concatenate(columns, axis=-1, dtype=np.float64)
    return joined if rank == 3 else joined[None]


def _softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def _are_shares(values: Array) -> bool:
    return bool(values.min(initial=0) >= 0 and values.max(initial=0) <= 1)


def _are_whole(values: Array) -> bool:
    return values.dtype.kind != "f" or bool(np.all(values == np.rint(values)))
