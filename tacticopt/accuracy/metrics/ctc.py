"""`--gate ctc`: the character error rate of the greedy decoding, or with labels, its rise."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from tacticopt.accuracy.intervals import Scores, Tally
from tacticopt.accuracy.metrics.base import Measured, comparable, worst
from tacticopt.accuracy.metrics.ctc_frames import (
    FrameLayout,
    best_ids,
    blank_votes,
    decode,
    known_lines,
    label_lines,
    likely_layouts,
    may_be_frames,
    text_layout,
)
from tacticopt.accuracy.metrics.task import Changes, TaskMetric, own_rows
from tacticopt.accuracy.metrics.vectors import tie_widths
from tacticopt.core.arrays.saved_sets import Samples
from tacticopt.core.records.tensors import Array, Arrays, TensorSpec

# A reference with a lower character accuracy does not know the labels.
_POOR = 0.75

_Lines = list[list[int]]


class CharacterErrors(TaskMetric):
    kind = "ctc"
    takes = "scores for each frame, like [N, T, C], [T, N, C], [N, C, T] or [T, C], or their ids"
    may_shift = True

    def __init__(self, outputs: Sequence[TensorSpec], tolerance: float) -> None:
        super().__init__(outputs, tolerance)
        self._layout: FrameLayout | None = None
        self._is_settled = False
        self._votes: Counter[int] = Counter()
        self._by_labels, self._by_reference = Tally(), Tally()
        # Against the reference: all edits, and those that no near-tie explains.
        self._edits = self._clear_edits = 0

    @classmethod
    def suited_outputs(cls, reference: Arrays) -> list[str]:
        return [name for name, array in reference.items() if may_be_frames(array)]

    @property
    def characters(self) -> int:
        return self._by_reference.decisions

    def accumulate(self, reference: Arrays, candidate: Arrays, samples: Samples) -> None:
        (name,) = self.names
        if not may_be_frames(reference[name]):
            raise self.refusal({name: reference[name]})
        sides = comparable(name, reference, candidate, -np.inf)
        if not sides[0].size:
            return
        layout = self._layout_of(sides[0], samples)
        if (sides[0].dtype.kind == "f") != (sides[1].dtype.kind == "f"):
            sides = sides[0], sides[1].astype(sides[0].dtype)
        expected, found = map(layout.lines, sides)
        before, after = best_ids(expected), best_ids(found)
        self._votes.update(blank_votes(before))
        blank = self._votes.most_common(1)[0][0]
        read, reread, settled = (
            decode(own_rows(ids, samples), blank)
            for ids in (before, after, _with_ties_settled(expected, before, after))
        )
        lengths, edits = _lengths(read), _distances(read, reread)
        self._by_reference.add_changes(lengths, edits)
        self._edits += int(edits.sum())
        self._clear_edits += int(np.minimum(edits, _distances(read, settled)).sum())
        if (labels := label_lines(samples, len(before))) is not None:
            self.is_labelled = True
            truth = [row[(row >= 0) & (row != blank)].tolist() for row in own_rows(labels, samples)]
            lengths, wrong = _lengths(truth), _distances(truth, read)
            rise = _distances(truth, reread) - wrong
            self._by_labels.add(lengths, lengths - wrong, rise.clip(min=0), (-rise).clip(min=0))
        self.count(
            samples, edits, lambda row: f"{edits[row]} of its {len(read[row])} characters differ"
        )

    def compute(self) -> Scores:
        return (self._by_labels if self.is_labelled else self._by_reference).scores()

    def measure(self) -> str:
        return "character accuracy (1 - CER)"

    def error(self) -> Measured:
        total = max(1, self.characters)
        detail = f"character error rate {self._edits / total:.2%}"
        detail += f", {self._edits} of {self.characters} characters"
        if ties := self._edits - self._clear_edits:
            detail += f", {ties} of them near-ties"
        changed = self.changes().share, detail
        if not self.is_labelled:
            return changed
        before, after = (1 - (share or 0) for share in self.scores()[:2])
        rise = max(0.0, -self.scores().difference)
        by_labels = rise, f"character error rate {after:.2%}, from {before:.2%}"
        return worst([by_labels, changed]) if self._is_lost() else by_labels

    def notices(self) -> Iterator[str]:
        if self.is_labelled and self._is_lost():
            yield (
                f"The reference reads only {self.scores().reference:.1%} of the labels' text, so "
                "the gate also counts the characters that changed. Check that the labels are "
                "numbered as the model's classes, and padded with -1."
            )

    def changes(self) -> Changes:
        return Changes(self._clear_edits / max(1, self.characters), self.characters)

    def sibling(self) -> TaskMetric:
        sibling = CharacterErrors(self.outputs, self.tolerance)
        sibling._layout, sibling._is_settled = self._layout, self._layout is not None
        sibling._votes = self._votes.copy()
        return sibling

    def _is_lost(self) -> bool:
        return not self._by_labels.decisions or (self.scores().reference or 0) < _POOR

    def _layout_of(self, output: Array, samples: Samples) -> FrameLayout:
        """Only a batch with text tells for sure which axis is which."""
        if not (self._layout and self._is_settled):
            sure = text_layout([output], known_lines(samples))
            self._is_settled = sure is not None
            self._layout = sure or self._layout or likely_layouts(output, known_lines(samples))[0]
        return self._layout


def _with_ties_settled(lines: Array, before: Array, after: Array) -> Array:
    """The candidate's ids, with the reference's where its scores for the two nearly tie."""
    if lines.dtype.kind != "f" or not (differs := before != after).any():
        return after
    scores, settled = lines[differs], after.copy()
    regrets = scores.max(axis=1) - scores[np.arange(len(scores)), after[differs]]
    is_tie = regrets <= tie_widths(scores)[:, 0]
    settled[differs] = np.where(is_tie, before[differs], after[differs])
    return settled


def _lengths(lines: _Lines) -> Array:
    return np.array([len(line) for line in lines], int)


def _distances(lines: _Lines, others: _Lines) -> Array:
    from rapidfuzz.distance import Levenshtein

    return np.array([Levenshtein.distance(*pair) for pair in zip(lines, others, strict=True)], int)
