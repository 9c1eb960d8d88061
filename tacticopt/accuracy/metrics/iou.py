"""`--gate iou`: one less the intersection over union with the reference, for the worst class."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from tacticopt.accuracy.class_maps import class_maps
from tacticopt.accuracy.intervals import GROUPS, Scores, share_scores
from tacticopt.accuracy.metrics.elementwise import comparable
from tacticopt.accuracy.metrics.protocol import Measured
from tacticopt.accuracy.metrics.task import TaskMetric, own_rows
from tacticopt.core.samples import Samples
from tacticopt.core.tensors import Array, Arrays, TensorSpec

# A class counts as covering at least so many pixels, or a hundredth of all if that is less.
# Otherwise one stray pixel of a class that is absent would be an IoU of 0.
_SMALLEST_UNION = 400
_BY_LARGEST = " by the largest logit"

# A class, the pixels that only one side gives it, and the pixels that either side does.
_Overlap = tuple[str, int, int]


class ClassIoU(TaskMetric):
    kind = "iou"
    takes = "maps of class ids, boolean or sigmoid masks, or logits like [N, C, H, W]"

    def __init__(self, outputs: Sequence[TensorSpec], tolerance: float) -> None:
        super().__init__(outputs, tolerance)
        self._sums: dict[str, Array] = defaultdict(lambda: np.zeros((GROUPS, 2)))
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
        if sides[0].ndim == 2 and len(samples.names) != len(sides[0]):
            sides = sides[0][None], sides[1][None]
        maps, by_largest = class_maps(*(own_rows(side, samples) for side in sides))
        self._guesses_sigmoids |= by_largest is not None
        changes, described = [], []
        for row, pair in enumerate(zip(*maps, strict=True)):
            number, overlaps = self.samples + row, list(_overlaps(*pair))
            if by_largest:
                overlaps += _overlaps(by_largest[0][row], by_largest[1][row], _BY_LARGEST)
            self._pixels += pair[0].size
            for kind, differing, union in overlaps:
                self._sums[kind][number % GROUPS] += differing, union
            kind, differing, union = max(overlaps, key=lambda each: each[1] / max(each[2], 1))
            changes.append(differing / max(union, _SMALLEST_UNION))
            described.append(f"{differing} of the {union} pixels of {kind} differ")
        self.count(samples, np.array(changes), described.__getitem__)

    def compute(self) -> Scores:
        loss, _ = self._worst(None)
        return share_scores(1.0, 1 - loss, lambda group: -self._worst(group)[0], self.samples)

    def measure(self) -> str:
        return "worst class's IoU"

    def error(self) -> Measured:
        loss, kind = self._worst(None)
        return loss, kind if loss else ""

    def notices(self) -> Iterator[str]:
        if self._guesses_sigmoids:
            yield (
                f"Most pixels of {self.names[0]!r} have no positive logit, so each class was read "
                "as a sigmoid's, and the largest logit counts only where it clearly leads. If the "
                "classes compete, end the model with a Softmax or an ArgMax for an exact IoU."
            )
        elif sum(bool(sums.any()) for sums in self._sums.values()) < 2:
            yield "The reference's masks hold nothing on these inputs, so they prove little."

    def _worst(self, without_group: int | None) -> tuple[float, str]:
        is_kept = np.arange(GROUPS) != without_group
        floor = max(1.0, min(_SMALLEST_UNION, self._pixels / 100))
        totals = {kind: sums[is_kept].sum(axis=0) for kind, sums in self._sums.items()}
        losses = ((float(wrong / max(union, floor)), k) for k, (wrong, union) in totals.items())
        return max(losses, default=(0.0, ""))


def _overlaps(expected: Array, found: Array, reading: str = "") -> Iterator[_Overlap]:
    """The overlap of each class in one sample."""
    if expected.dtype.kind == "b":
        # The background is a class too, and channel n is class n + 1.
        planes = [(~expected.any(axis=0), ~found.any(axis=0)), *zip(expected, found, strict=True)]
        for kind, (before, after) in enumerate(planes):
            differing, union = np.count_nonzero(before ^ after), np.count_nonzero(before | after)
            yield f"class {kind}", int(differing), int(union)
        return
    differs = expected != found
    areas, lost, gained = (
        dict(zip(*(each.tolist() for each in np.unique(ids, return_counts=True)), strict=True))
        for ids in (expected, expected[differs], found[differs])
    )
    for kind in areas.keys() | gained.keys():
        yield (
            f"class {kind}{reading}",
            lost.get(kind, 0) + gained.get(kind, 0),
            areas.get(kind, 0) + gained.get(kind, 0),
        )
