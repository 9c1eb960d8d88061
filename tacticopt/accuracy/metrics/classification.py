"""`--gate top1` and `top5`: the drop in accuracy, or the share of clear decisions that changed."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tacticopt.accuracy.intervals import Scores, Tally, wilson
from tacticopt.accuracy.metrics.elementwise import comparable
from tacticopt.accuracy.metrics.protocol import Measured, worst
from tacticopt.accuracy.metrics.task import TaskMetric, own_rows
from tacticopt.accuracy.metrics.vectors import without_pooled_axes
from tacticopt.accuracy.numbering import LabelNumbering
from tacticopt.accuracy.probabilities import are_probabilities
from tacticopt.accuracy.ties import tie_widths
from tacticopt.core.errors import InputError
from tacticopt.core.samples import CLASS, Samples
from tacticopt.core.tensors import Array, Arrays, TensorSpec, format_shape

# A reference that is right less often than this does not know the labels, however many classes.
_POOR = 0.1
# With this accuracy, only a lack of samples can make it look like chance.
_GOOD = 0.75


class TopOne(TaskMetric):
    kind = "top1"
    takes = "class scores like [N, C] or [N, T, C], one score for each sample, or class ids"
    places = 1

    def __init__(self, outputs: Sequence[TensorSpec], tolerance: float) -> None:
        super().__init__(outputs, tolerance)
        self._by_labels, self._by_reference = Tally(), Tally()
        self._numbering = LabelNumbering()
        self._classes = 0
        self._reads_one_vector = False

    @classmethod
    def suited_outputs(cls, reference: Arrays) -> list[str]:
        def suits(array: Array) -> bool:
            array = without_pooled_axes(array)
            if array.dtype.kind != "f":
                return cls.places == 1 and array.ndim <= 2
            return array.ndim <= 3 and max((2, *array.shape[-1:])) > cls.places

        return [name for name, array in reference.items() if suits(array)]

    def accumulate(self, reference: Arrays, candidate: Arrays, samples: Samples) -> None:
        (name,) = self.names
        if not self.suited_outputs({name: reference[name]}):
            raise self.refusal({name: reference[name]})
        labels = (samples.labels or {}).get(CLASS)
        sides = comparable(name, reference, candidate, -np.inf)
        if not sides[0].size:
            return
        expected, found = (own_rows(_decisions(side, sides[0], samples), samples) for side in sides)
        before, after = _first_choices(expected), _first_choices(found)
        is_changed = ~self._ranks_high(found, before)
        is_counted, sizes = np.ones_like(is_changed), is_changed * 1.0
        if expected.dtype.kind == "f":
            self._classes = expected.shape[-1]
            self._reads_one_vector |= labels is None and sides[0].shape == (expected.size,)
            ties = tie_widths(expected)[..., 0]
            second, best = np.moveaxis(np.partition(expected, -2)[..., -2:], -1, 0)
            with np.errstate(invalid="ignore"):
                regrets = best - _scores_of(expected, after)
                sizes = np.where(is_changed, np.nan_to_num(regrets / (ties + 1e-30)), 0)
                is_changed &= regrets > ties
                is_counted = is_changed | (best - second > ties)
        self._by_reference.add_changes(is_counted.sum(axis=1), is_changed.sum(axis=1))
        if (
            labels is not None
            and (labels := own_rows(np.atleast_1d(labels), samples)).size != before.size
        ):
            labels = None
        if labels is not None:
            self.is_labelled, labels = True, labels.reshape(before.shape).astype(int)
            was_right, is_right = (self._ranks_high(side, labels) for side in (expected, found))
            outcomes = labels >= 0, was_right, was_right & ~is_right, is_right & ~was_right
            self._by_labels.add(*(each.sum(axis=1) for each in outcomes))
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
        if not (self._is_guessing() or self._numbering.mismatch()):
            return super().error()
        changed = -self._by_reference.scores().difference
        return worst([super().error(), (changed, "clear decisions that changed")])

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
        elif mismatch := self._numbering.mismatch():
            label, answer = mismatch
            yield (
                f"For the label {label}, the reference mostly answers {answer}, which no sample "
                "has as its label, so the gate also counts the decisions that changed. A class "
                "folder too few or too many shifts the numbers: give --labels a table of folders "
                "and classes."
            )
        elif not (self.is_labelled or self._by_reference.decisions):
            yield "The reference makes no clear decision on these inputs, so they prove little."

    def _is_guessing(self) -> bool:
        """Whether the reference is no better than chance, so that no candidate could lose much."""
        if not (self.is_labelled and (total := self._by_labels.decisions)):
            return self.is_labelled
        lowest, _ = wilson((self.scores().reference or 0) * total, total)
        return lowest <= max(_POOR, self.places / (self._classes or math.inf))

    def _ranks_high(self, decisions: Array, classes: Array) -> Array:
        """Whether each class is among the top places. Of equal scores the first ranks higher."""
        if self.places == 1:
            return np.asarray(_first_choices(decisions) == classes)
        count = decisions.shape[-1]
        own = _scores_of(decisions, np.clip(classes, 0, count - 1))[..., None]
        ahead = (decisions > own) | ((decisions == own) & (np.arange(count) < classes[..., None]))
        return np.asarray((ahead.sum(axis=-1) < self.places) & (classes >= 0) & (classes < count))


class TopFive(TopOne):
    kind = "top5"
    takes = "scores for more than five classes, like [N, C] or [N, T, C]"
    places = 5


def check_labels(outputs: Arrays, samples: Iterable[Samples]) -> None:
    """Refuse labels that cannot be the classes of any of these outputs, of the first batch."""
    labelled = (each for each in samples if each.labels and CLASS in each.labels)
    if (first := next(labelled, None)) is None:
        return
    labels = (first.labels or {})[CLASS]
    tables = [_decisions(array, array, first) for array in outputs.values()]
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


def _decisions(array: Array, reference: Array, samples: Samples) -> Array:
    """Scores as [samples, decisions, classes], or ids as [samples, decisions, 1]."""
    array = np.atleast_1d(without_pooled_axes(array))
    if reference.dtype.kind != "f":
        return array.reshape(len(array), -1, 1).astype(int)
    rows = len(samples.names) or np.size((samples.labels or {}).get(CLASS, 0))
    is_share = are_probabilities(reference)
    is_column = array.ndim == 1 and is_share and not rows and abs(reference.sum() - 1) > 1e-2
    if array.shape[-1] == 1 or array.shape == (rows,) or is_column:
        # One score decides between two classes, against 0.5 for a probability or 0 for a logit.
        threshold = 0.5 if is_share else 0.0
        array = np.stack([np.full(len(array), threshold), array.ravel()], axis=1)
    array = np.atleast_2d(array).astype(np.promote_types(array.dtype, np.float32), copy=False)
    return array.reshape(len(array), math.prod(array.shape[1:-1]), array.shape[-1])


def _first_choices(decisions: Array) -> Array:
    return np.asarray(decisions.argmax(-1) if decisions.dtype.kind == "f" else decisions[..., 0])


def _scores_of(decisions: Array, classes: Array) -> Array:
    return np.take_along_axis(decisions, classes[..., None], axis=-1)[..., 0]
