"""`--gate boxes`: the share of confident objects that changed, or with labels, the drop in mAP.

An object's mask, keypoints or angle are compared too.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from tacticopt.accuracy.intervals import Scores, Tally
from tacticopt.accuracy.metrics.base import (
    IncomparableError,
    Measured,
    check_stays_finite,
    comparable,
    worst,
)
from tacticopt.accuracy.metrics.detection.layouts import Layout, RawHeads, RawPair, Rows, Yolo
from tacticopt.accuracy.metrics.detection.matching import (
    CONFIDENT,
    Detections,
    match,
    out_of_nothing,
)
from tacticopt.accuracy.metrics.detection.mean_ap import (
    MOST_SCORED,
    LabelledPicture,
    are_scored,
    mean_ap_scores,
)
from tacticopt.accuracy.metrics.detection.recognition import find_layout
from tacticopt.accuracy.metrics.l2 import ChannelEnergies
from tacticopt.accuracy.metrics.task import Changes, TaskMetric, own_rows
from tacticopt.core.arrays.saved_sets import INPUT_SIZE, OBJECTS, Samples
from tacticopt.core.records.tensors import Array, Arrays, TensorSpec

_MOST_OBJECTS = 1000
# Stands for the class of an object in a crowd that mAP does not reach.
_UNSCORED = -1
# Scores may not all move one way by this much, though each one may.
_DRIFT = 0.15
# A picture that loses all of so many objects is a fault, which right pictures may not hide.
_WHOLE_PICTURE = 3
_WRONG_PICTURE_ERROR = 0.1
# A reference with a lower mAP does not know the labels.
_POOR = 0.05
_NOTHING = Detections(np.zeros((0, 4), np.float32), np.zeros(0), np.zeros(0, int))

# Keypoints' confidences must be told from their coordinates in a picture with few people too.
_FEWEST_OBJECTS = 4


class BoxAgreement(TaskMetric):
    kind = "boxes"
    takes = "YOLO's raw output, DETR's logits with its boxes, or rows of a box, score and class"
    is_per_output = False

    def __init__(self, outputs: Sequence[TensorSpec], tolerance: float) -> None:
        super().__init__(outputs, tolerance)
        self._layout: Layout | None = None
        self._is_settled = False
        self._objects = Tally()
        self._has_wrong_picture = False
        # For matched objects: their number, and the sum of their scores' changes.
        self._drift = np.zeros(2)
        self._extras = ObjectValues("the objects' other channels")
        self._attached = {name: ObjectValues(f"the objects' {name!r}") for name in self.names}
        self._labelled: list[LabelledPicture] = []
        self._has_unused_labels = False
        # By class: the reference's average precision, and the objects that changed.
        self._precisions: dict[int, float] = {}
        self._changed_by_class: Counter[int] = Counter()

    @classmethod
    def suited_outputs(cls, reference: Arrays) -> list[str]:
        layout = find_layout(reference)
        return list(layout.outputs) if layout else []

    def accumulate(self, reference: Arrays, candidate: Arrays, samples: Samples) -> None:
        judged = {name: reference[name] for name in self.names}
        # Only a batch with objects tells for sure which column is which.
        layout = self._layout if self._is_settled else find_layout(judged) or self._layout
        if layout is None:
            raise self.refusal(judged)
        expected, found = layout.decode(reference), _decoded(layout, reference, candidate)
        self._layout = layout
        self._is_settled |= any(each.has_objects for each in expected)
        if isinstance(layout, Yolo | RawHeads):
            self._extras.add(*layout.extras(reference, candidate))
        count = max(len(expected), len(found))
        if isinstance(layout, Rows) and layout.has_picture_column:
            count = max(count, len(samples.names))
        own = own_rows(np.arange(count), samples).tolist()
        expected, found = (
            [side[row] if row < len(side) else _NOTHING for row in own]
            for side in (expected, found)
        )
        pairs: list[tuple[int, int]] = []
        counts = np.array(
            [self._changes(*sides, pairs) for sides in zip(expected, found, strict=True)]
        )
        if isinstance(layout, Rows):
            self._add_further_values(layout, reference, candidate, pairs)
        objects, lost, new = counts.reshape(-1, 3).T
        self._has_wrong_picture |= bool(np.any((lost == objects) & (objects >= _WHOLE_PICTURE)))
        self._objects.add_changes(objects, np.maximum(lost, new))
        if OBJECTS in (labels := samples.labels or {}):
            placed: list[list[Detections] | None] = [expected, found]
            if isinstance(layout, RawHeads | RawPair):
                sides = (
                    layout.in_pixels(side, labels[INPUT_SIZE]) for side in (reference, candidate)
                )
                placed = [side and [side[row] for row in own] for side in sides]
            self._add_labelled(labels, own, *placed)
        self.count(
            samples,
            lost + new,
            lambda row: f"of {objects[row]} objects, {lost[row]} are gone and {new[row]} are new",
        )

    def compute(self) -> Scores:
        if not self.is_labelled:
            return self._objects.scores()
        scores, self._precisions = mean_ap_scores(self._labelled)
        return scores

    def measure(self) -> str:
        return "mAP" if self.is_labelled else f"agreement on {self._objects.decisions} objects"

    def error(self) -> Measured:
        errors = [super().error()] if self.is_labelled else []
        if not self.is_labelled or self._is_lost():
            changed, total = self.changes()
            errors.append((changed, f"{round(changed * total)} of {total} objects changed"))
            if (drift := abs(self._drift[1]) / max(1, self._drift[0])) > _DRIFT:
                errors.append((float(drift), "the mean change of the objects' scores"))
            if self._has_wrong_picture:
                errors.append((_WRONG_PICTURE_ERROR, "one picture has lost all of its objects"))
        elif unscored := self._unscored_changes():
            total = self._objects.decisions
            detail = f"{unscored} of {total} objects changed that mAP does not see"
            errors.append((unscored / max(1, total), detail))
        further = (self._extras, *self._attached.values())
        return worst([*errors, *(error for values in further for error in values.errors())])

    def notices(self) -> Iterator[str]:
        if self.is_labelled and self._is_lost():
            yield (
                f"The reference's mAP is only {self.scores().reference:.1%}, so the gate also "
                "counts the objects that changed. Check that the labels have the model's "
                "categories, and that --preprocess is what it was trained with."
            )

        elif self._has_unused_labels:
            yield (
                "The boxes are not decoded, so mAP cannot be computed, and the gate counts the "
                "objects that changed. For mAP, export the model with its decoding."
            )

    def changes(self) -> Changes:
        return Changes(abs(self._objects.scores().difference), self._objects.decisions)

    def sibling(self) -> TaskMetric:
        sibling = BoxAgreement(self.outputs, self.tolerance)
        sibling._layout, sibling._is_settled = self._layout, self._is_settled
        return sibling

    def _add_labelled(
        self, labels: Arrays, rows: Sequence[int], *sides: Sequence[Detections] | None
    ) -> None:
        expected, found = sides
        if expected is None or found is None:
            self._has_unused_labels = True
            return
        self.is_labelled = True
        for row, *pair in zip(rows, expected, found, strict=True):
            truth = labels[OBJECTS][labels[OBJECTS][:, 0] == row, 1:]
            kept = (_in_pixels(side.best(0, MOST_SCORED), labels[INPUT_SIZE]) for side in pair)
            self._labelled.append(LabelledPicture(truth, *kept))

    def _unscored_changes(self) -> int:
        """The changes in crowds, and in classes that the labels lack or number otherwise."""
        changes = self._changed_by_class.items()
        return sum(count for kind, count in changes if self._precisions.get(kind, 0) < _POOR)

    def _add_further_values(
        self, layout: Rows, reference: Arrays, candidate: Arrays, pairs: Sequence[tuple[int, int]]
    ) -> None:
        rows, partners = np.array(pairs, int).reshape(-1, 2).T
        self._extras.add(layout.extras(reference)[rows], layout.extras(candidate)[partners])
        for name in set(self.names).difference(layout.decoded_outputs):
            expected, found = (layout.by_row(name, side) for side in (reference, candidate))
            # An output may have had an item for each row only by chance, in the first batch.
            if expected is None or found is None:
                expected, found = reference[name], candidate[name]
            else:
                check_stays_finite(expected, found)
                expected, found = expected[rows], found[partners]
            self._attached[name].add(*comparable(name, {name: expected}, {name: found}, 0.0))

    def _changes(
        self, reference: Detections, candidate: Detections, pairs: list[tuple[int, int]]
    ) -> tuple[int, int, int]:
        """The numbers of a picture's objects, of those lost, and of those that are new.

        Adds the rows of each matched object to `pairs`.
        """
        expected, found = (side.best(CONFIDENT, _MOST_OBJECTS) for side in (reference, candidate))
        (kept, partners), (confirmed, _) = match(expected, candidate), match(found, reference)
        self._drift += len(kept), (candidate.scores[partners] - expected.scores[kept]).sum()
        if expected.rows is not None and candidate.rows is not None:
            pairs += zip(expected.rows[kept], candidate.rows[partners], strict=True)
        gone, come = _unmatched(expected, kept), _unmatched(found, confirmed)
        come.update(out_of_nothing(candidate, reference, MOST_SCORED))
        self._changed_by_class.update(gone | come)
        lost, new = gone.total(), come.total()
        return len(expected.scores) + max(0, new - lost), lost, new

    def _is_lost(self) -> bool:
        return (self.scores().reference or 0) < _POOR


def _unmatched(objects: Detections, matched: list[int]) -> Counter[int]:
    classes = np.where(are_scored(objects.classes), objects.classes, _UNSCORED)
    return Counter(np.delete(classes, matched).tolist())


def _decoded(layout: Layout, reference: Arrays, candidate: Arrays) -> list[Detections]:
    if not isinstance(layout, Rows):
        for name in layout.outputs:
            comparable(name, reference, candidate, 0.0)
        return layout.decode(candidate)
    # NMS may keep another number of rows.
    rows = reference[layout.names[0]].ndim - 2
    for name in layout.decoded_outputs:
        expected, found = reference[name], candidate[name]
        shapes = [side.shape[:rows] + side.shape[rows + 1 :] for side in (expected, found)]
        if (
            shapes[0] != shapes[1]
            or len({candidate[n].shape[: rows + 1] for n in layout.names}) > 1
        ):
            raise IncomparableError("does not have the reference's layout of rows")
        check_stays_finite(expected, found)
    return layout.decode(candidate)


def _in_pixels(detections: Detections, size: Array) -> Detections:
    is_in_shares = detections.boxes.max(initial=0) <= 2
    return detections._replace(boxes=detections.boxes * (np.tile(size, 2) if is_in_shares else 1))


class ObjectValues:
    """Relative L2 over all objects together, or for integers the mismatch rate."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._noise = self._energy = 0.0
        self._channels: ChannelEnergies | None = None

    def add(self, reference: Array, candidate: Array) -> None:
        """Both sides have the same objects along their first axis."""
        if reference.dtype.kind != "f":
            self._noise += int(np.count_nonzero(reference != candidate))
            self._energy += reference.size
        elif reference.size:
            expected = np.atleast_1d(reference).astype(np.float64)
            noise, energy = np.square(candidate - expected), np.square(expected)
            self._noise += float(noise.sum())
            self._energy += float(energy.sum())
            self._channels = self._channels or ChannelEnergies((1, *expected.shape[1:]))
            self._channels.add(noise, energy)

    def errors(self) -> Iterator[Measured]:
        ratio = self._noise / (self._energy or 1)
        if not self._channels:
            yield ratio, f"the mismatch rate of {self._what}"
            return
        yield math.sqrt(ratio), f"L2 of {self._what}"
        for error, where in self._channels.faint_errors(_FEWEST_OBJECTS):
            yield error, f"L2 of {self._what}, in {where}"
