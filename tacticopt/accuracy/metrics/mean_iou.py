"""The mean IoU of the reference and of a candidate with labelled maps."""

from collections import defaultdict

import numpy as np

from tacticopt.accuracy.intervals import GROUPS, Scores, share_scores
from tacticopt.accuracy.metrics.class_maps import Maps, channels_first, class_maps, overlaps
from tacticopt.accuracy.metrics.soft_masks import is_soft, white_of
from tacticopt.core.arrays.samples import CLASS, Samples
from tacticopt.core.records.tensors import Array

# The label of pixels that are not scored, as in Pascal VOC and Cityscapes.
_IGNORED = 255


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
