"""`--gate iou`: one less the worst class's IoU with the reference, or the drop in mean IoU."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from tacticopt.accuracy.intervals import GROUPS, Scores, share_scores
from tacticopt.accuracy.metrics.base import Measured, comparable, worst
from tacticopt.accuracy.metrics.class_maps import (
    Maps,
    Overlap,
    channels_first,
    class_maps,
    is_soft,
    overlaps,
    white_of,
)
from tacticopt.accuracy.metrics.task import Changes, TaskMetric, own_rows
from tacticopt.core.arrays.saved_sets import CLASS, Samples
from tacticopt.core.records.tensors import Array, Arrays, TensorSpec

# A class counts as covering at least so many pixels, or a hundredth of all if that is less.
# Otherwise one stray pixel of a class that is absent would be an IoU of 0.
_SMALLEST_UNION = 400
_BY_LARGEST = " by the largest logit"
# Guessing between two classes has a mean IoU of a third.
_POOR = 0.35

# By class and group: the pixels that differ, and those of the union.
_Sums = dict[str, Array]

# The label of pixels that are not scored, as in Pascal VOC and Cityscapes.
_IGNORED = 255


class ClassIoU(TaskMetric):
    kind = "iou"
    takes = "maps of class ids, boolean or soft masks, or logits like [N, C, H, W]"

    def __init__(self, outputs: Sequence[TensorSpec], tolerance: float) -> None:
        super().__init__(outputs, tolerance)
        self._sums: _Sums = defaultdict(lambda: np.zeros((GROUPS, 2)))
        # An empty soft mask looks like ids, so until one with an object comes, both readings count.
        self._sums_if_soft: _Sums = defaultdict(lambda: np.zeros((GROUPS, 2)))
        self._white: int | None = None
        self._by_labels = MeanIoU()
        self._guesses_sigmoids = False
        self._pixels = 0

    @classmethod
    def suited_outputs(cls, reference: Arrays) -> list[str]:
        maps = [name for name, array in reference.items() if array.ndim >= 3]
        return maps or [name for name, array in reference.items() if array.ndim == 2]

    def accumulate(self, reference: Arrays, candidate: Arrays, samples: Samples) -> None:
        (name,) = self.names
        if reference[name].ndim < 2:
            raise self.refusal({name: reference[name]})
        sides = comparable(name, reference, candidate, -np.inf)
        if not sides[0].size:
            return
        labels = (samples.labels or {}).get(CLASS)
        if sides[0].ndim == 2 and len(samples.names) != len(sides[0]):
            sides = sides[0][None], sides[1][None]
            labels = None if labels is None else labels[None]
        expected, found = (own_rows(side, samples) for side in sides)
        if not len(expected):
            return
        if not self._white:
            self._look_for_greys(expected, found)
        maps, by_largest = class_maps(expected, found, self._white)
        self._guesses_sigmoids |= by_largest is not None
        self._pixels += maps[0].size
        if labels is not None and (
            labelled := with_truth(own_rows(np.atleast_1d(labels), samples), maps, by_largest)
        ):
            self.is_labelled = True
            for sample in zip(*labelled, strict=True):
                self._by_labels.add(*sample)
        rows = self._add(self._sums, maps, by_largest)
        changes = np.array([wrong / max(union, _SMALLEST_UNION) for _, wrong, union in rows])
        self.count(
            samples, changes, lambda at: "{1} of the {2} pixels of {0} differ".format(*rows[at])
        )

    def compute(self) -> Scores:
        if self.is_labelled:
            return self._by_labels.scores()
        loss, _ = self._worst(None)
        return share_scores(1.0, 1 - loss, lambda group: -self._worst(group)[0], self.samples)

    def measure(self) -> str:
        return "mean IoU" if self.is_labelled else "worst class's IoU"

    def error(self) -> Measured:
        loss, kind = self._worst(None)
        changed = loss, kind if loss else ""
        if not self.is_labelled:
            return changed
        return worst([super().error(), changed]) if self._is_lost() else super().error()

    def notices(self) -> Iterator[str]:
        if self.is_labelled and self._is_lost():
            yield (
                f"The reference's mean IoU is only {self.scores().reference:.1%}, so the gate also "
                "counts the pixels that changed. Check that the labels are numbered as the "
                "model's classes."
            )
        if self._guesses_sigmoids:
            yield (
                f"Most pixels of {self.names[0]!r} have no positive logit, so each class was read "
                "as a sigmoid's, and the largest logit counts only where it clearly leads. If the "
                "classes compete, end the model with a Softmax or an ArgMax for an exact IoU."
            )

    def changes(self) -> Changes:
        """A patch of the worst class's pixels counts as one decision."""
        loss, kind = self._worst(None)
        return Changes(loss, self._sums[kind][:, 1].sum() / _SMALLEST_UNION if kind else 0)

    def sibling(self) -> TaskMetric:
        sibling = ClassIoU(self.outputs, self.tolerance)
        sibling._white = self._white
        return sibling

    def _is_lost(self) -> bool:
        return (self.scores().reference or 0) < _POOR

    def _look_for_greys(self, expected: Array, found: Array) -> None:
        if is_soft(expected):
            self._white, self._sums = white_of(expected), self._sums_if_soft
        elif white := white_of(expected):
            self._add(self._sums_if_soft, *class_maps(expected, found, white))

    def _add(self, sums: _Sums, maps: Maps, by_largest: Maps | None) -> list[Overlap]:
        """Returns each sample's worst class."""
        rows = []
        for row, pair in enumerate(zip(*maps, strict=True)):
            own = list(overlaps(*pair))
            if by_largest:
                own += overlaps(by_largest[0][row], by_largest[1][row], _BY_LARGEST)
            for kind, differing, union in own:
                sums[kind][(self.samples + row) % GROUPS] += differing, union
            rows.append(max(own, key=lambda each: each[1] / max(each[2], 1)))
        return rows

    def _worst(self, without_group: int | None) -> tuple[float, str]:
        is_kept = np.arange(GROUPS) != without_group
        floor = max(1.0, min(_SMALLEST_UNION, self._pixels / 100))
        totals = {kind: sums[is_kept].sum(axis=0) for kind, sums in self._sums.items()}
        losses = ((float(wrong / max(union, floor)), k) for k, (wrong, union) in totals.items())
        return max(losses, default=(0.0, ""))


def takes_labels(output: Array, samples: Samples) -> bool:
    labels = (samples.labels or {}).get(CLASS)
    if labels is None or not output.size:
        return False
    if output.ndim == 2 and len(samples.names) != len(output):
        output, labels = output[None], labels[None]
    maps, by_largest = class_maps(output, output, white_of(output) if is_soft(output) else None)
    return with_truth(labels, maps, by_largest) is not None


def with_truth(labels: Array, maps: Maps, by_largest: Maps | None) -> tuple[Array, ...] | None:
    """The labels' maps, the reference's and the candidate's in one form, if the labels fit."""
    if labels.dtype.kind not in "fiub" or np.any(labels != np.rint(labels)):
        return None
    if maps[0].dtype.kind == "b" and maps[0].shape[1] > 1:
        if (
            labels.ndim == maps[0].ndim
            and (planes := channels_first(labels)).shape == maps[0].shape
        ):
            return planes > 0, *maps
        if by_largest is None:
            return None
        maps = by_largest
    if len(labels) != len(maps[0]) or labels.squeeze().shape != maps[0].squeeze().shape:
        return None
    truth = labels.reshape(maps[0].shape).astype(int)
    if maps[0].dtype.kind == "b" and np.isin(truth, (0, _IGNORED)).all():
        truth = truth // _IGNORED
    return truth, *(side.astype(int) for side in maps)


class MeanIoU:
    def __init__(self) -> None:
        self.samples = 0
        # By class, side and group: the pixels that differ from the labels, and those of the union.
        self._sums: dict[str, Array] = defaultdict(lambda: np.zeros((2, GROUPS, 2)))
        self._labelled: set[str] = set()

    def add(self, truth: Array, *sides: Array) -> None:
        """Take one sample's maps."""
        if truth.dtype.kind != "b":
            is_scored = (truth >= 0) & (truth != _IGNORED)
            truth, *scored = (each[is_scored] for each in (truth, *sides))
            sides = tuple(scored)
        self._labelled |= {kind for kind, _, area in overlaps(truth, truth) if area}
        for side, answer in enumerate(sides):
            for kind, differing, union in overlaps(truth, answer):
                self._sums[kind][side, self.samples % GROUPS] += differing, union
        self.samples += 1

    def scores(self) -> Scores:
        reference, candidate = self._means(None)
        return share_scores(
            reference, candidate, lambda group: np.diff(self._means(group))[0], self.samples
        )

    def _means(self, without_group: int | None) -> list[float]:
        is_kept = np.arange(GROUPS) != without_group
        totals = [self._sums[kind][:, is_kept].sum(axis=1) for kind in self._labelled]
        shares = [1 - each[:, 0] / each[:, 1] for each in totals if each[:, 1].all()]
        return list(map(float, np.mean(shares, axis=0))) if shares else [0.0, 0.0]
