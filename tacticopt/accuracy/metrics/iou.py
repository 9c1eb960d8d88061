"""`--gate iou`: one less the intersection over union with the reference, for the worst class."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from tacticopt.accuracy.intervals import GROUPS, Scores, share_scores
from tacticopt.accuracy.metrics.elementwise import comparable
from tacticopt.accuracy.metrics.protocol import Measured
from tacticopt.accuracy.metrics.task import TaskMetric, own_rows
from tacticopt.accuracy.ties import tie_widths
from tacticopt.core.samples import Samples
from tacticopt.core.tensors import Array, Arrays, TensorSpec

# A class counts as covering at least so many pixels, or a hundredth of all if that is less.
# Otherwise one stray pixel of a class that is absent would be an IoU of 0.
_SMALLEST_UNION = 400
# A probability or a logit this near its threshold may fall on either side.
_PROBABILITY_TIE = 1e-2
_LOGIT_TIE = 4e-2

# A class, the pixels that only one side gives it, and the pixels that either side does.
_Overlap = tuple[int, int, int]


class ClassIoU(TaskMetric):
    kind = "iou"
    takes = "maps of class ids, boolean or sigmoid masks, or logits like [N, C, H, W]"

    def __init__(self, outputs: Sequence[TensorSpec], tolerance: float) -> None:
        super().__init__(outputs, tolerance)
        self._sums: dict[int, Array] = defaultdict(lambda: np.zeros((GROUPS, 2)))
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
        if sides[0].ndim == 2 and len(samples.names) != len(sides[0]):
            sides = sides[0][None], sides[1][None]
        expected, found = _as_maps(*(own_rows(side, samples) for side in sides))
        changes, described = [], []
        for number, pair in enumerate(zip(expected, found, strict=True), self.samples):
            overlaps = list(_overlaps(*pair))
            self._pixels += pair[0].size
            for kind, differing, union in overlaps:
                self._sums[kind][number % GROUPS] += differing, union
            kind, differing, union = max(overlaps, key=lambda each: each[1] / max(each[2], 1))
            changes.append(differing / max(union, _SMALLEST_UNION))
            described.append(f"{differing} of the {union} pixels of class {kind} differ")
        self.count(samples, np.array(changes), described.__getitem__)

    def compute(self) -> Scores:
        loss, _ = self._worst(None)
        return share_scores(1.0, 1 - loss, lambda group: -self._worst(group)[0], self.samples)

    def measure(self) -> str:
        return "worst class's IoU"

    def error(self) -> Measured:
        loss, kind = self._worst(None)
        return loss, f"class {kind}" if loss else ""

    def notices(self) -> Iterator[str]:
        if sum(bool(sums.any()) for sums in self._sums.values()) < 2:
            yield "The reference's masks hold nothing on these inputs, so they prove little."

    def _worst(self, without_group: int | None) -> tuple[float, int]:
        is_kept = np.arange(GROUPS) != without_group
        floor = max(1.0, min(_SMALLEST_UNION, self._pixels / 100))
        totals = {kind: sums[is_kept].sum(axis=0) for kind, sums in self._sums.items()}
        losses = ((float(wrong / max(union, floor)), k) for k, (wrong, union) in totals.items())
        return max(losses, default=(0.0, 0))


def _as_maps(reference: Array, candidate: Array) -> tuple[Array, Array]:
    """Class ids, or booleans with a channel for each class. Near-ties get the reference's."""
    if reference.dtype.kind == "b":
        return _channels_first(reference), _channels_first(candidate > 0.5)
    if reference.dtype.kind != "f":
        return reference, np.rint(candidate).astype(int)
    expected, found = _channels_first(reference), _channels_first(candidate)
    is_share = expected.min() >= 0 and expected.max() <= 1
    if expected.shape[1] > 1 and _are_exclusive(expected, is_share):
        scores = np.moveaxis(expected, 1, -1)
        before, after = expected.argmax(axis=1), found.argmax(axis=1)
        if (differs := before != after).any():
            rows = scores[differs]
            regrets = rows.max(axis=1) - rows[np.arange(len(rows)), after[differs]]
            is_tie = regrets <= tie_widths(scores)[differs][:, 0]
            after[differs] = np.where(is_tie, before[differs], after[differs])
        return before, after
    if (
        expected.shape[1] == 1
        and expected.min() >= 0
        and np.array_equal(expected, np.rint(expected))
    ):
        return expected.astype(int), np.rint(found).astype(int)
    threshold, tie = (0.5, _PROBABILITY_TIE) if is_share else (0.0, _LOGIT_TIE)
    is_tie = (np.abs(expected - threshold) <= tie) & (np.abs(found - threshold) <= 2 * tie)
    return expected > threshold, np.where(is_tie, expected, found) > threshold


def _are_exclusive(scores: Array, is_share: bool) -> bool:
    """Whether the classes compete, as under a softmax, and do not each have a sigmoid."""
    # Logits for a softmax seldom leave a pixel with no positive class.
    if not is_share and (scores.max(axis=1) >= 0).mean() > 0.5:
        return True
    shares = scores if is_share else np.exp(np.minimum(scores, 1))
    return bool(np.abs(shares.sum(axis=1) - 1).max() <= 1e-2)


def _channels_first(array: Array) -> Array:
    if array.ndim < 4:
        return array[:, None]
    *_, first, second, last = array.shape
    is_last = last < second and (first == second or 4 * last <= min(first, second))
    return np.moveaxis(array, -1, 1) if is_last else array


def _overlaps(expected: Array, found: Array) -> Iterator[_Overlap]:
    """The overlap of each class in one sample."""
    if expected.dtype.kind == "b":
        # The background is a class too, and channel n is class n + 1.
        planes = [(~expected.any(axis=0), ~found.any(axis=0)), *zip(expected, found, strict=True)]
        for kind, (before, after) in enumerate(planes):
            yield kind, int(np.count_nonzero(before ^ after)), int(np.count_nonzero(before | after))
        return
    differs = expected != found
    areas, lost, gained = (
        dict(zip(*(each.tolist() for each in np.unique(ids, return_counts=True)), strict=True))
        for ids in (expected, expected[differs], found[differs])
    )
    for kind in areas.keys() | gained.keys():
        yield (
            kind,
            lost.get(kind, 0) + gained.get(kind, 0),
            areas.get(kind, 0) + gained.get(kind, 0),
        )
