"""The layouts of detectors' outputs, and how each is decoded."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tacticopt.accuracy.detections import CONFIDENT, Detections, corners
from tacticopt.core.tensors import Array, Arrays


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
    # The channels from here on are something else: mask coefficients, keypoints or an angle.
    scores_end: int

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.name,)

    def decode(self, outputs: Arrays) -> list[Detections]:
        return [
            Detections.of_table(
                corners(table[:, :4]),
                table[:, 4:5] * table[:, 5:] if self.has_objectness else table[:, 4:],
                is_raw=True,
            )
            for table in self._tables(outputs)[..., : self.scores_end]
        ]

    def extras(self, reference: Arrays, candidate: Arrays) -> tuple[Array, Array]:
        """The further channels of both sides, at the anchors where the reference has an object."""
        expected, found = self._tables(reference), self._tables(candidate)
        scores = expected[..., 4 : 5 if self.has_objectness else self.scores_end]
        is_object = scores.max(axis=-1) >= CONFIDENT
        return expected[is_object, self.scores_end :], found[is_object, self.scores_end :]

    def _tables(self, outputs: Arrays) -> Array:
        return outputs[self.name].swapaxes(1, 2) if self.has_anchors_last else outputs[self.name]


@dataclass(frozen=True)
class Anchors:
    """For each anchor: class probabilities in one tensor, and a box in another."""

    scores: str
    boxes: str
    has_corners: bool
    # The class that stands for "no object", as SSD's first does.
    background: int | None

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.scores, self.boxes

    def decode(self, outputs: Arrays) -> list[Detections]:
        scores = outputs[self.scores].copy()
        if self.background is not None:
            scores[..., self.background] = 0
        boxes = outputs[self.boxes] if self.has_corners else corners(outputs[self.boxes])
        pictures = zip(boxes, scores, strict=True)
        return [Detections.of_table(own, table, is_raw=True) for own, table in pictures]


@dataclass(frozen=True)
class Detr:
    """For each query: class logits in one tensor, and centre and size in another."""

    logits: str
    boxes: str
    # DETR has a softmax whose last class is "no object". Its successors have a sigmoid for each.
    has_no_object: bool

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.logits, self.boxes

    def decode(self, outputs: Arrays) -> list[Detections]:
        logits = outputs[self.logits].astype(np.float32)
        scores = softmax(logits)[..., :-1] if self.has_no_object else (1 + np.tanh(logits / 2)) / 2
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
        tables = list(side_by_side([outputs[name] for name in self.names]))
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


def side_by_side(arrays: list[Array]) -> Array:
    """Join the outputs into one array of pictures, rows and columns."""
    rank = arrays[0].ndim
    columns = [array if array.ndim == rank else array[..., None] for array in arrays]
    joined = np.concatenate(columns, axis=-1, dtype=np.float64)
    return joined if rank == 3 else joined[None]


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))
