"""One picture's detections: overlap, non-maximum suppression, and matching two sets of them."""

from typing import NamedTuple

import numpy as np

from tacticopt.core.records.tensors import Array

# A detection with this score is an object, and needs a partner on the other side.
CONFIDENT = 0.5
_FAINT = 0.35
# A partner has the object's class and this IoU with it, and scores at most so much lower.
_SAME_PLACE = 0.75
_SCORE_SLACK = 0.25
# The IoU above which raw boxes of one class are duplicates. It is the default of YOLO's validation.
_DUPLICATE = 0.7
# Lower scores hardly move mAP, and would be most of the work.
_LOWEST_SCORE = 0.01
_MOST_RAW = 3000
# The share of boxes that must have a size. A poor detection may be inside out.
MOSTLY = 0.8


class Detections(NamedTuple):
    """Sorted by falling score."""

    # Corners: x1, y1, x2, y2.
    boxes: Array
    scores: Array
    classes: Array
    # Whether one object may have many boxes, as before NMS.
    is_raw: bool = False
    # Each detection's anchor, or after NMS its place among all the rows of its batch.
    rows: Array | None = None
    # Whether the boxes are undecoded, and so in the units of the anchors that `rows` names.
    is_by_anchor: bool = False

    @classmethod
    def of(
        cls,
        boxes: Array,
        scores: Array,
        classes: Array,
        is_raw: bool = False,
        rows: Array | None = None,
    ) -> "Detections":
        (kept,) = np.nonzero((scores >= _LOWEST_SCORE) & np.isfinite(boxes).all(axis=1))
        kept = kept[np.argsort(-scores[kept], kind="stable")[:_MOST_RAW]]
        boxes, classes = boxes[kept].astype(np.float32), classes[kept].astype(int)
        return cls(boxes, scores[kept], classes, is_raw, None if rows is None else rows[kept])

    @classmethod
    def of_table(
        cls, boxes: Array, scores: Array, is_raw: bool, is_by_anchor: bool = False
    ) -> "Detections":
        """From a score for each box and class. A box counts for every class that scores."""
        rows, classes = np.nonzero(scores >= _LOWEST_SCORE)
        found = cls.of(boxes[rows], scores[rows, classes], classes, is_raw, rows)
        return found._replace(is_by_anchor=is_by_anchor)

    @property
    def has_objects(self) -> bool:
        return bool(len(self.scores) and self.scores[0] >= CONFIDENT)

    def best(self, lowest_score: float, most: int) -> "Detections":
        """The best detections, after class-wise NMS if they are raw."""
        left = np.flatnonzero(self.scores >= lowest_score)
        kept = [] if self.is_raw else left[:most].tolist()
        while self.is_raw and len(left) and len(kept) < most:
            kept.append(first := left[0])
            left = left[1:]
            overlaps = iou(self.boxes[first], self.boxes[left])
            left = left[(overlaps <= _DUPLICATE) | (self.classes[left] != self.classes[first])]
        rows = None if self.rows is None else self.rows[kept]
        columns = self.boxes[kept], self.scores[kept], self.classes[kept]
        return Detections(*columns, rows=rows, is_by_anchor=self.is_by_anchor)

    def alike(self, other: "Detections", index: int) -> Array:
        """Which of these detections may stand for one of the other side's."""
        is_alike = self.classes == other.classes[index]
        if self.is_by_anchor and self.rows is not None and other.rows is not None:
            is_alike &= self.rows == other.rows[index]
        return np.asarray(is_alike)


def corners(boxes: Array) -> Array:
    """From centre x, centre y, width and height."""
    centres, halves = boxes[..., :2].astype(np.float32), boxes[..., 2:].astype(np.float32) / 2
    return np.concatenate([centres - halves, centres + halves], axis=-1)


def are_corners(boxes: Array, share: float) -> bool:
    is_upright = (boxes[..., 2:4] >= boxes[..., :2]).all(axis=-1)
    return bool((~is_upright).sum() <= max(is_upright.size > 2, (1 - share) * is_upright.size))


def have_a_size(sizes: Array) -> bool:
    return bool((sizes > 2e-3).sum() >= MOSTLY * sizes.size)


def has_objectness(scores: Array) -> bool:
    """Class scores that are conditional on an object are high beside it, and often without it."""
    if scores.shape[2] < 2:
        return False
    first, best = scores[..., 0], scores[..., 1:].max(axis=-1)
    if (is_object := first >= CONFIDENT).any():
        return bool(np.median(best[is_object]) >= CONFIDENT / 2)
    return bool(np.median(best) >= 0.05)


def iou(box: Array, others: Array) -> Array:
    """Intersection over union. Equal boxes have 1, even with no area."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = np.maximum(sides, 0).prod(axis=1)
    union = np.prod(box[2:] - box[:2]) + (others[:, 2:] - others[:, :2]).prod(axis=1) - shared
    return np.where((others == box).all(axis=1), 1.0, shared / np.maximum(union, 1e-30))


def match(objects: Detections, others: Detections) -> tuple[list[int], list[int]]:
    """Match greedily and one to one. Returns the objects that have a partner, and the partners.

    `others` are not suppressed first, since near-ties decide which duplicate NMS keeps.
    """
    is_free = np.ones(len(others.scores), dtype=bool)
    matched, partners = [], []
    for index, (box, score) in enumerate(zip(objects.boxes, objects.scores, strict=True)):
        may_match = is_free & others.alike(objects, index) & (others.scores >= score - _SCORE_SLACK)
        (near,) = np.nonzero(may_match)
        overlaps = iou(box, others.boxes[near])
        if overlaps.max(initial=0) >= _SAME_PLACE:
            is_free[partner := near[overlaps.argmax()]] = False
            matched.append(index)
            partners.append(int(partner))
    return matched, partners


def out_of_nothing(candidate: Detections, reference: Detections, most: int) -> list[int]:
    """The classes of the raw boxes, short of confident, of which the reference has no trace.

    An application's own threshold may let them through.
    """
    faint = candidate.best(_FAINT if candidate.is_raw or candidate.is_by_anchor else np.inf, most)
    return [
        int(faint.classes[index])
        for index in np.flatnonzero(faint.scores < CONFIDENT).tolist()
        if not iou(faint.boxes[index], reference.boxes[reference.alike(faint, index)]).any()
    ]
