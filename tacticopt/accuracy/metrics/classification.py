"""`--gate top1` and `top5`: the drop in accuracy, or the share of clear decisions that changed."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from tacticopt.accuracy.intervals import Scores, Tally, wilson
from tacticopt.accuracy.metrics.base import Measured, comparable, worst
from tacticopt.accuracy.metrics.ctc_frames import FEWEST_CLASSES
from tacticopt.accuracy.metrics.task import Changes, TaskMetric, own_rows
from tacticopt.accuracy.metrics.vectors import (
    are_distributions,
    are_probabilities,
    tie_widths,
    without_pooled_axes,
)
from tacticopt.core.arrays.saved_sets import CLASS, Samples
from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array, Arrays, TensorSpec, format_shape

# A reference that is right less often than this does not know the labels, however many classes.
_POOR = 0.1
# With this accuracy, only a lack of samples can make it look like chance.
_GOOD = 0.75
# A class with this share of the frames or tokens would hide the loss of the others.
_BACKGROUND = 0.5

_FEWEST_SAMPLES = 8
# A class that is merely hard is still right more often than this.
_HARDLY_EVER = 0.05


class TopOne(TaskMetric):
    kind = "top1"
    takes = "class scores like [N, C] or [N, T, C], one score for each sample, or class ids"
    places = 1

    def __init__(self, outputs: Sequence[TensorSpec], tolerance: float) -> None:
        super().__init__(outputs, tolerance)
        self._are_logits = False
        # The batches of one score a sample that were read as probabilities, until one refutes that.
        self._as_shares: list[tuple[Arrays, Arrays, Samples]] = []

    def _forget(self) -> None:
        super()._forget()
        self._by_ids, self._by_signs, self._by_reference = Tally(), Tally(), Tally()
        self._labels: Counter[int] = Counter()
        self._answers: Counter[int] = Counter()
        self._may_be_frames = False
        self._numbering = LabelNumbering()
        self._classes = 0
        self._reads_one_vector = False
        # The same scores as a column, where nothing tells that they are one sample's.
        self._as_column: TopOne | None = None

    @classmethod
    def suited_outputs(cls, reference: Arrays) -> list[str]:
        def suits(array: Array) -> bool:
            array = without_pooled_axes(array)
            if array.dtype.kind != "f":
                return cls.places == 1 and array.ndim <= 2
            return array.ndim <= 3 and max((2, *array.shape[-1:])) > cls.places

        return [name for name, array in reference.items() if suits(array)]

    def add(self, reference: Arrays, candidate: Arrays, samples: Samples) -> None:
        (name,) = self.names
        scores = reference[name]
        if not (self._are_logits or are_probabilities(scores)):
            self._are_logits = True
            if self._as_shares:
                self._forget()
            for batch in self._as_shares:
                super().add(*batch)
        elif not self._are_logits and scores.size == len(np.atleast_1d(scores)):
            self._as_shares.append(({name: scores.copy()}, {name: candidate[name].copy()}, samples))
        super().add(reference, candidate, samples)

    def accumulate(self, reference: Arrays, candidate: Arrays, samples: Samples) -> None:
        (name,) = self.names
        if not self.suited_outputs({name: reference[name]}):
            raise self.refusal({name: reference[name]})
        labels = (samples.labels or {}).get(CLASS)
        sides = comparable(name, reference, candidate, -np.inf)
        if not sides[0].size:
            return
        expected, found = (
            own_rows(as_decisions(side, sides[0], samples, self._are_logits), samples)
            for side in sides
        )
        before, after = first_choices(expected), first_choices(found)
        is_changed = ~self._ranks_high(found, before)
        is_counted, sizes = np.ones_like(is_changed), is_changed * 1.0
        if expected.dtype.kind == "f":
            self._classes = expected.shape[-1]
            if labels is None and sides[0].shape == (expected.size,):
                self._reads_one_vector = True
                if self.places == 1 and not (samples.rows or are_distributions(sides[0])):
                    self._as_column = self._as_column or TopOne(self.outputs, self.tolerance)
                    columns = [{name: side[:, None]} for side in sides]
                    self._as_column.add(columns[0], columns[1], Samples())
            ties = tie_widths(expected)[..., 0]
            second, best = np.moveaxis(np.partition(expected, -2)[..., -2:], -1, 0)
            with np.errstate(invalid="ignore"):
                regrets = best - _scores_of(expected, after)
                sizes = np.where(is_changed, np.nan_to_num(regrets / (ties + 1e-30)), 0)
                is_changed &= regrets > ties
                is_counted = is_changed | (best - second > ties)
        self._by_reference.add_changes(is_counted.sum(axis=1), is_changed.sum(axis=1))
        self._answers.update(before[is_counted].tolist())
        # Rows that are not known to be samples may be one line's frames.
        is_unknown = labels is None and samples.rows != len(before)
        has_letters = max(self._classes, before.max() + 1) >= FEWEST_CLASSES
        self._may_be_frames |= before.shape[1] > 1 or bool(is_unknown and has_letters)
        if (
            labels is not None
            and (labels := own_rows(np.atleast_1d(labels), samples)).size != before.size
        ):
            labels = None
        if labels is not None:
            self.is_labelled, labels = True, labels.reshape(before.shape).astype(int)
            was_right, is_right = (self._ranks_high(side, labels) for side in (expected, found))
            _tally(self._by_ids, labels >= 0, was_right & (labels >= 0), is_right & (labels >= 0))
            was_right, is_right = ((side > 0) == (labels > 0) for side in (before, after))
            _tally(self._by_signs, labels != 0, was_right, is_right)
            self._labels.update(labels.ravel().tolist())
            self._numbering.add(labels, before)

        def describe(row: int) -> str:
            at = row, sizes[row].argmax()
            label = "" if labels is None else f"; the label is {labels[at]}"
            return f"class {before[at]} became {after[at]}{label}"

        self.count(samples, sizes.max(axis=1), describe)

    def compute(self) -> Scores:
        return (self._by_labels if self.is_labelled else self._by_reference).scores()

    def measure(self) -> str:
        return f"top-{self.places} {'accuracy' if self.is_labelled else 'agreement'}"

    def error(self) -> Measured:
        errors = [super().error()]
        if self._is_guessing() or self._mismatch():
            errors.append((-self._by_reference.scores().difference, "clear decisions that changed"))
        counts = self._scored_labels() if self.is_labelled else self._answers
        if (others := self._besides_background(counts)) < counts.total():
            loss, common = max(errors)[0] * counts.total() / others, counts.most_common(1)[0][0]
            errors.append((loss, f"of the decisions that are not the common class {common}"))
        if self._as_column:
            errors.append((self._as_column.error()[0], "if each score is one sample's"))
        return worst(errors)

    def changes(self) -> Changes:
        changed = -self._by_reference.scores().difference * self._by_reference.decisions
        decisions = self._besides_background(self._answers)
        return Changes(changed / max(1, decisions), decisions)

    def sibling(self) -> TaskMetric:
        sibling = type(self)(self.outputs, self.tolerance)
        sibling._are_logits = self._are_logits
        return sibling

    def notices(self) -> Iterator[str]:
        if self._reads_one_vector:
            yield (
                f"{self.names[0]!r} has one axis, which was read as one sample's scores for "
                f"{self._classes} classes. If it has a score for each sample, give labels or make "
                "it [N, 1]. Class ids must be integers."
            )
        if self._is_guessing() and (self.scores().reference or 0) < _GOOD:
            yield (
                f"The reference's {self.measure()} is only {self.scores().reference:.1%}, so the "
                "gate also counts the decisions that changed. Check that the labels are numbered "
                "as the model's classes, and that --preprocess is what it was trained with."
            )
        elif mismatch := self._mismatch():
            label, answer = mismatch
            yield (
                f"For the label {label}, the reference mostly answers {answer}, which no sample "
                "has as its label, so the gate also counts the decisions that changed. A class "
                "folder too few or too many shifts the numbers: give --labels a table of folders "
                "and classes."
            )
        elif not (self.is_labelled or self._by_reference.decisions):
            yield "The reference makes no clear decision on these inputs, so they prove little."

    @property
    def _has_signs(self) -> bool:
        is_binary = self._classes == 2 or (not self._classes and set(self._answers) <= {-1, 0, 1})
        return is_binary and are_signs(self._labels)

    @property
    def _by_labels(self) -> Tally:
        return self._by_signs if self._has_signs else self._by_ids

    def _besides_background(self, counts: Counter[int]) -> int:
        commonest, total = max(counts.values(), default=0), counts.total()
        has_background = self._may_be_frames and commonest > _BACKGROUND * total
        return max(1, total - commonest) if has_background else total

    def _scored_labels(self) -> Counter[int]:
        return Counter({k: n for k, n in self._labels.items() if k >= 0 or self._has_signs})

    def _mismatch(self) -> tuple[int, int] | None:
        return None if self._has_signs else self._numbering.mismatch()

    def _is_guessing(self) -> bool:
        """Whether the reference is no better than chance, so that no candidate could lose much."""
        if not (self.is_labelled and (total := self._by_labels.decisions)):
            return self.is_labelled
        lowest, _ = wilson((self.scores().reference or 0) * total, total)
        commonest = max(self._scored_labels().values()) / total
        return lowest <= max(_POOR, self.places / (self._classes or math.inf), commonest)

    def _ranks_high(self, decisions: Array, classes: Array) -> Array:
        """Whether each class is among the top places. Of equal scores the first ranks higher."""
        if self.places == 1:
            return np.asarray(first_choices(decisions) == classes)
        count = decisions.shape[-1]
        own = _scores_of(decisions, np.clip(classes, 0, count - 1))[..., None]
        ahead = (decisions > own) | ((decisions == own) & (np.arange(count) < classes[..., None]))
        return np.asarray((ahead.sum(axis=-1) < self.places) & (classes >= 0) & (classes < count))


class TopFive(TopOne):
    kind = "top5"
    takes = "scores for more than five classes, like [N, C] or [N, T, C]"
    places = 5


def _tally(tally: Tally, is_scored: Array, was_right: Array, is_right: Array) -> None:
    outcomes = is_scored, was_right, was_right & ~is_right, is_right & ~was_right
    tally.add(*(each.sum(axis=1) for each in outcomes))


def _scores_of(decisions: Array, classes: Array) -> Array:
    return np.take_along_axis(decisions, classes[..., None], axis=-1)[..., 0]


def check_labels(outputs: Arrays, samples: Iterable[Samples]) -> None:
    """Refuse labels that cannot be the classes of any of these outputs, of the first batch."""
    labelled = (each for each in samples if each.labels and CLASS in each.labels)
    if (first := next(labelled, None)) is None:
        return
    labels = (first.labels or {})[CLASS]
    tables = [as_decisions(array, array, first) for array in outputs.values()]
    fitting = [table for table in tables if math.prod(table.shape[:2]) == labels.size]
    if not fitting or labels.dtype.kind not in "fiub" or np.any(labels != labels.astype(int)):
        shapes = " or ".join(format_shape(array.shape) for array in outputs.values())
        raise InputError(
            f"A batch's labels are {labels.dtype.name} of the shape {format_shape(labels.shape)}, "
            f"which are not the classes of scores like {shapes}.",
            "Give one class id for each sample, or for each token.",
        )
    rest = (int((each.labels or {})[CLASS].max(initial=0)) for each in labelled)
    highest = max([int(labels.max(initial=0)), *rest])
    classes = max(table.shape[-1] if table.dtype.kind == "f" else math.inf for table in fitting)
    if highest >= classes:
        raise InputError(
            f"The labels go up to {highest}, but the model has {classes} classes.",
            "Number the classes from 0, and keep only class folders under --inputs.",
        )


def as_decisions(
    array: Array, reference: Array, samples: Samples, are_logits: bool = False
) -> Array:
    """Scores as [samples, decisions, classes], or ids as [samples, decisions, 1].

    A small batch's logits may all lie from 0 to 1, so `are_logits` says what others have shown.
    """
    array = np.atleast_1d(without_pooled_axes(array))
    if reference.dtype.kind != "f":
        return array.reshape(len(array), -1, 1).astype(int)
    rows = len(samples.names) or np.size((samples.labels or {}).get(CLASS, ())) or samples.size or 1
    is_share = not are_logits and are_probabilities(reference)
    is_column = array.ndim == 1 and is_share and rows == 1 and abs(reference.sum() - 1) > 1e-2
    if array.shape[-1] == 1 or array.shape == (rows,) or is_column:
        # One score decides between two classes, against 0.5 for a probability or 0 for a logit.
        threshold = 0.5 if is_share else 0.0
        array = np.stack([np.full(len(array), threshold), array.ravel()], axis=1)
    array = np.atleast_2d(array).astype(np.promote_types(array.dtype, np.float32), copy=False)
    return array.reshape(len(array), math.prod(array.shape[1:-1]), array.shape[-1])


def first_choices(decisions: Array) -> Array:
    return np.asarray(decisions.argmax(-1) if decisions.dtype.kind == "f" else decisions[..., 0])


def label_skill(batches: Sequence[Array], samples: Sequence[Samples]) -> float:
    """By how much an output surely beats always answering the commonest label."""
    pairs, are_logits = [], not all(map(are_probabilities, batches))
    for output, rows in zip(batches, samples, strict=True):
        labels = (rows.labels or {}).get(CLASS)
        if labels is not None and labels.dtype.kind in "fiub" and output.size:
            answers = first_choices(as_decisions(output, output, rows, are_logits))
            if answers.size == labels.size:
                pairs.append(np.stack([labels.ravel(), answers.ravel()]))
    truth, answers = np.concatenate([np.zeros((2, 0)), *pairs], axis=1)
    if are_signs(set(truth.tolist())):
        truth = truth > 0
    truth, answers = truth[truth >= 0], answers[truth >= 0]
    if not truth.size:
        return 0.0
    lowest, _ = wilson(int(np.sum(truth == answers)), truth.size)
    return float(lowest - np.unique(truth, return_counts=True)[1].max() / truth.size)


def are_signs(labels: Collection[float]) -> bool:
    """Whether -1 is the other of two classes, and not a sample to leave out."""
    return set(labels) == {-1, 1}


class LabelNumbering:
    """A missing or a stray class folder shifts the labels after it, and leaves the others right."""

    def __init__(self) -> None:
        self._confusion: Counter[tuple[int, int]] = Counter()
        self._totals: Counter[int] = Counter()

    def add(self, labels: Array, answers: Array) -> None:
        known = labels[labels >= 0].tolist()
        self._confusion.update(zip(known, answers[labels >= 0].tolist(), strict=True))
        self._totals.update(known)

    def mismatch(self) -> tuple[int, int] | None:
        """A label that is hardly ever answered, and the unused class that is answered instead."""
        for (label, answer), count in self._confusion.items():
            total = self._totals[label]
            is_shifted = (
                answer not in self._totals and total >= _FEWEST_SAMPLES and 2 * count > total
            )
            if is_shifted and self._confusion[label, label] <= _HARDLY_EVER * total:
                return label, answer
        return None
