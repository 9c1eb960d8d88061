"""The layouts of detectors' outputs, and how each is decoded."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from tacticopt.accuracy.metrics.detection.matching import (
    CONFIDENT,
    Detections,
    corners,
    has_objectness,
)
from tacticopt.accuracy.metrics.vectors import SLACK, are_probabilities
from tacticopt.core.records.tensors import Array, Arrays

_FEWEST_ANCHORS = 64
# Offsets and logarithms stay below this, and pixels do not.
_LARGEST = 12
# At most this share of the anchors is on an object.
_MOST_CONFIDENT = 0.2
_ANCHORS_IN_A_CELL = (1, 3)
# YOLOX's grids, without and with its coarsest level.
_STRIDES = ((8, 16, 32), (8, 16, 32, 64))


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


# Detectors that leave decoding to their caller: each anchor has an offset and a log size. The
# anchors' places and sizes are not in the outputs. So a box is read in its own anchor's units, and
# its partner on the other side must be of the same anchor.


class _Form(NamedTuple):
    has_channels_first: bool
    per_cell: int = 1

    def width(self, output: Array) -> int:
        """The channels of one anchor, or 0 if the output's do not divide so."""
        width, over = divmod(output.shape[1 if self.has_channels_first else -1], self.per_cell)
        return 0 if over else width

    def table(self, output: Array) -> Array:
        """As [pictures, anchors, channels]."""
        output = np.moveaxis(output, 1, -1) if self.has_channels_first else output
        return output.reshape(len(output), -1, output.shape[-1] // self.per_cell)


@dataclass(frozen=True)
class RawHeads:
    """For each anchor: a box and its scores, in one tensor, or in one for each level."""

    outputs: tuple[str, ...]
    form: _Form
    has_logits: bool
    # The channels from here on are something else, such as mask coefficients.
    scores_end: int
    has_objectness: bool = False

    def decode(self, outputs: Arrays) -> list[Detections]:
        tables = self._tables(outputs)
        return list(map(_by_anchor, tables[..., :4], self._scores(tables)))

    def in_pixels(self, outputs: Arrays, size: Array) -> list[Detections] | None:
        """Decode as YOLOX does, if the anchors are those of its grids for an input of this size."""
        tables = self._tables(outputs)
        for strides in _STRIDES:
            cells = np.array(
                [(x, y, s) for s in strides for y, x in np.ndindex(*(size[::-1] // s).astype(int))]
            )
            if len(cells) == tables.shape[1]:
                parts = tables[..., :2] + cells[:, :2], _sizes(tables)
                boxes = corners(np.concatenate(parts, axis=-1) * cells[:, 2:])
                pictures = zip(boxes, self._scores(tables), strict=True)
                return [Detections.of_table(*picture, is_raw=True) for picture in pictures]
        return None

    def extras(self, reference: Arrays, candidate: Arrays) -> tuple[Array, Array]:
        """The further channels of both sides, at the anchors where the reference has an object."""
        expected, found = self._tables(reference), self._tables(candidate)
        is_object = self._scores(expected).max(axis=-1) >= CONFIDENT
        return expected[is_object, self.scores_end :], found[is_object, self.scores_end :]

    def chances(self, outputs: Arrays) -> Array:
        return self._chances(self._tables(outputs))

    def _chances(self, tables: Array) -> Array:
        scores = tables[..., 4 : self.scores_end]
        return sigmoid(scores) if self.has_logits else scores

    def _scores(self, tables: Array) -> Array:
        chances = self._chances(tables)
        return chances[..., :1] * chances[..., 1:] if self.has_objectness else chances

    def _tables(self, outputs: Arrays) -> Array:
        return np.concatenate([self.form.table(outputs[name]) for name in self.outputs], axis=1)


@dataclass(frozen=True)
class RawPair:
    """For each anchor: class scores in one tensor, and a box's deltas in another, as SSD has."""

    scores: str
    boxes: str
    form: _Form
    has_logits: bool
    # The class that stands for "no object". With it, logits are a softmax's.
    background: int | None = None

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.scores, self.boxes

    def decode(self, outputs: Arrays) -> list[Detections]:
        return list(map(_by_anchor, self.form.table(outputs[self.boxes]), self.chances(outputs)))

    def in_pixels(self, outputs: Arrays, size: Array) -> None:
        """Each such model has anchors of its own."""

    def chances(self, outputs: Arrays) -> Array:
        scores = self.form.table(outputs[self.scores]).astype(np.float32)
        if self.background is None:
            return sigmoid(scores) if self.has_logits else scores
        return np.delete(softmax(scores) if self.has_logits else scores, self.background, axis=-1)


def find_raw_heads(outputs: Arrays) -> RawHeads | None:
    heads = [head for name, array in outputs.items() if (head := _head_of(name, array))]
    if not heads:
        return None
    widths = [head.form.table(outputs[head.outputs[0]]).shape[::2] for head in heads]
    levels = (
        head.outputs[0]
        for head, width in zip(heads, widths, strict=True)
        if (head.form, head.has_logits, width) == (heads[0].form, heads[0].has_logits, widths[0])
    )
    layout = replace(heads[0], outputs=tuple(levels))
    chances = layout.chances(outputs)
    layout = replace(layout, has_objectness=has_objectness(chances))
    return layout if _is_sparse(chances[..., :1] if layout.has_objectness else chances) else None


def find_raw_pair(scores: str, boxes: str, outputs: Arrays) -> RawPair | None:
    if not all(outputs[name].ndim == 3 and outputs[name].size for name in (scores, boxes)):
        return None
    for form in (_Form(False), _Form(True)):
        table, deltas = (form.table(outputs[name]) for name in (scores, boxes))
        if deltas.shape != (*table.shape[:2], 4) or not _are_undecoded(deltas):
            continue
        has_logits = not are_probabilities(table)
        # A background class leads at most anchors, with a high score. Under sigmoids none does.
        leaders = table.argmax(axis=-1)
        ends = (0, table.shape[2] - 1) if table.shape[2] > 1 else ()
        background = next((at for at in ends if np.mean(leaders == at) > 0.5), None)
        if np.median(table.max(axis=-1)) < (-1 if has_logits else CONFIDENT):
            background = None
        layout = RawPair(scores, boxes, form, has_logits, background)
        if _is_sparse(layout.chances(outputs)):
            return layout
    return None


def _head_of(name: str, output: Array) -> RawHeads | None:
    if not 3 <= output.ndim <= 5 or not output.size:
        return None
    forms = [_Form(False), *(_Form(True, count) for count in _ANCHORS_IN_A_CELL[: output.ndim - 2])]
    for form in sorted(forms, key=lambda form: form.width(output)):
        if (width := form.width(output)) < 5:
            continue
        # A cell's last anchor, looked at before the table is made, which may copy the whole output.
        cells = np.moveaxis(output, 1, -1) if form.has_channels_first else output
        boxes, first = cells[..., -width:][..., :4], cells[..., 4 - width]
        has_logits = not are_probabilities(first)
        if np.median(first) > (-3 if has_logits else 0.1) or not _are_undecoded(boxes):
            continue
        rest = form.table(output)[..., 4:]
        if has_logits:
            is_score = np.median(rest[:, :: 1 + rest.shape[1] // 512], axis=(0, 1)) < -1
        else:
            is_score = (rest.min(axis=(0, 1)) >= -SLACK) & (rest.max(axis=(0, 1)) <= 1 + SLACK)
        count = int(np.append(is_score, False).argmin())
        if count > (rest.shape[2] / 2 - 1 if has_logits or form.per_cell > 1 else 0):
            return RawHeads((name,), form, has_logits, 4 + count)
    return None


def _are_undecoded(boxes: Array) -> bool:
    """Whether the numbers are too small for pixels, and too free for shares of the picture."""
    is_free = (boxes < -0.2).any(axis=-1) | (boxes > 1.5).any(axis=-1)
    is_free |= (boxes[..., 2:] < -0.02).any(axis=-1)
    is_small = np.mean(np.abs(boxes) < _LARGEST) > 0.999
    return bool(is_small and is_free.mean() > 0.1 and np.median(boxes) > -2)


def _is_sparse(chances: Array) -> bool:
    is_confident = chances.max(axis=-1) >= CONFIDENT / 2
    return bool(chances.shape[1] >= _FEWEST_ANCHORS and is_confident.mean() < _MOST_CONFIDENT)


def _sizes(boxes: Array) -> Array:
    return np.asarray(np.exp(np.clip(boxes[..., 2:4], -_LARGEST, 2 * _LARGEST)))


def _by_anchor(boxes: Array, scores: Array) -> Detections:
    sizes = _sizes(boxes)
    # Some models scale their deltas up. A box that only seems tiny may move as far as a cell's.
    centres = boxes[:, :2] * np.minimum(sizes, 1)
    return Detections.of_table(corners(np.hstack([centres, sizes])), scores, False, True)
