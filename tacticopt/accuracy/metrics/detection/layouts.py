"""The layouts of detectors' outputs, and how each is decoded."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tacticopt.accuracy.metrics.detection.matching import CONFIDENT, Detections, corners
from tacticopt.core.records.tensors import Array, Arrays


class Layout(Protocol):
    @property
    def outputs(self) -> tuple[str, ...]: ...

    def decode(self, outputs: Arrays) -> list[Detections]:
        """The detections of each picture in the batch."""


@dataclass(frozen=True)
class Yolo:
    """One tensor with, for each anchor: a box, objectness (up to v7), and class scores."""

    name: str
    has_anchors_last: bool
    has_objectness: bool
    # The channels from here on are something else: mask coefficients, keypoints or an angle.
    scores_end: int
    has_corners: bool = False

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.name,)

    def decode(self, outputs: Arrays) -> list[Detections]:
        return [
            Detections.of_table(
                table[:, :4] if self.has_corners else corners(table[:, :4]),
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
        scores = softmax(logits)[..., :-1] if self.has_no_object else sigmoid(logits)
        pictures = zip(corners(outputs[self.boxes]), scores, strict=True)
        return [Detections.of_table(boxes, table, is_raw=False) for boxes, table in pictures]


@dataclass(frozen=True)
class Rows:
    """Rows after NMS, in one tensor or side by side in several, the box first."""

    names: tuple[str, ...]
    score_column: int
    class_column: int | None
    # The output with the number of rows in use, as EfficientNMS has.
    count: str | None = None
    # Whether a first column holds each row's picture, as in YOLOv7's end-to-end export.
    has_picture_column: bool = False
    # Otherwise a box is a centre and a size.
    has_corners: bool = True
    # The outputs with more values for each row, such as Mask R-CNN's masks.
    attached: tuple[str, ...] = ()

    @property
    def outputs(self) -> tuple[str, ...]:
        return (*self.decoded_outputs, *self.attached)

    @property
    def decoded_outputs(self) -> tuple[str, ...]:
        return (*self.names, self.count) if self.count else self.names

    def decode(self, outputs: Arrays) -> list[Detections]:
        tables = side_by_side([outputs[name] for name in self.names])
        rows = tables.reshape(-1, tables.shape[-1])
        pictures = list(np.arange(len(rows)).reshape(tables.shape[:2]))
        if self.has_picture_column:
            count = int(np.clip(rows[:, 0].max(initial=0), 0, 4096)) + 1
            pictures = [np.flatnonzero(rows[:, 0] == picture) for picture in range(count)]
            rows = rows[:, 1:]
        if self.count:
            used = outputs[self.count].ravel().tolist()
            pictures = [own[: max(0, int(n))] for own, n in zip(pictures, used, strict=False)]
        boxes = rows[:, :4] if self.has_corners else corners(rows[:, :4])
        scores, column = rows[:, self.score_column], self.class_column
        classes = np.rint(rows[:, column]) if column else np.zeros(len(rows))
        return [Detections.of(boxes[own], scores[own], classes[own], rows=own) for own in pictures]

    def extras(self, outputs: Arrays) -> Array:
        """Each row's further columns: mask coefficients, keypoints or an angle."""
        tables = side_by_side([outputs[name] for name in self.names])
        decoded = self.has_picture_column + max(self.score_column, self.class_column or 0) + 1
        return tables.reshape(-1, tables.shape[-1])[:, decoded:]

    def by_row(self, name: str, outputs: Arrays) -> Array | None:
        """Another output with all rows along its first axis, if it has an item for each row."""
        array, leading = outputs[name], outputs[self.names[0]].shape[:-1]
        if array.shape[: len(leading)] != leading:
            return None
        return array.reshape(math.prod(leading), *array.shape[len(leading) :])


def side_by_side(arrays: list[Array]) -> Array:
    """Join the outputs into one array of pictures, rows and columns."""
    rank = arrays[0].ndim
    columns = [array if array.ndim == rank else array[..., None] for array in arrays]
    joined = np.concatenate(columns, axis=-1, dtype=np.float64)
    return joined if rank == 3 else joined[None]


def sigmoid(logits: Array) -> Array:
    return np.asarray((1 + np.tanh(logits / 2)) / 2)


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))
