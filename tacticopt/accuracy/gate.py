"""The accuracy gate: a metric for each output, fed with a candidate's outputs batch by batch."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from tacticopt.accuracy.intervals import chance_of_at_least, wilson
from tacticopt.accuracy.metrics.base import Metric, MetricFactory
from tacticopt.accuracy.metrics.detection.rows import PickedRows
from tacticopt.accuracy.metrics.registry import METRICS
from tacticopt.accuracy.metrics.task import Changes, TaskMetric
from tacticopt.accuracy.metrics.user import metric_of
from tacticopt.core.arrays.saved_sets import CLASS, Samples
from tacticopt.core.errors import InputError
from tacticopt.core.records.record import Accuracy, OutputError, Record, TaskFigure
from tacticopt.core.records.tensors import Array, Arrays, TensorSpec, TokenMask
from tacticopt.core.user_code import Function, import_function

# After a few batches, a candidate is clearly bad if its error is so many tolerances, or under a
# task metric, if the whole interval of its loss lies beyond so many.
_HOPELESS_ERROR = 5
_HOPELESS_LOSS = 2

# A metric, and the outputs that one instance of it judges.
_Group = tuple[MetricFactory, list[TensorSpec]]

# How often an engine that is just within the tolerance may fail by chance.
_BY_CHANCE = 1e-3
# The decisions of one sample tend to fail together.
_MOST_FROM_ONE_SAMPLE = 20
# Limits on the default gate's error: a floor, and a multiple of the error on a real batch. Eight
# bits may reach the first floor and keep their answers.
_GARBAGE = 0.25, 3
_IF_ANSWERS_CHANGE = 0.05, 10

_Pair = tuple[Arrays, Arrays]

_INTACT = "only:shape and NaN"
_NO_LABEL = -100


class Judgement:
    """One candidate's metrics, as far as they have been fed."""

    def __init__(
        self,
        groups: Sequence[_Group],
        names: Sequence[str],
        tolerance: float,
        padded: Collection[str] = (),
    ) -> None:
        self._padded = padded
        self._metrics = metrics = [factory(specs, tolerance) for factory, specs in groups]
        self._names = names
        self._tolerance = tolerance
        self.tasks = [metric for metric in metrics if isinstance(metric, TaskMetric)]
        self._groups = groups
        # Copies of a sample can show a fault, but add nothing to a figure. Where a dataset has
        # any, these metrics see it without them.
        self._without_copies: list[TaskMetric] = []
        self._other_shapes = OtherShapes(self.tasks, _default_metrics)

    def add(
        self,
        reference: Iterable[Arrays],
        candidate: Iterable[Arrays],
        samples: Iterable[Samples] = (),
    ) -> None:
        remaining = iter(samples)
        for expected, found in zip(reference, candidate, strict=True):
            rows, found = next(remaining, Samples()), _widened(found, expected)
            self._other_shapes.add(expected, found, rows)
            tokens, rows = _without_padding(expected, found, rows, self._padded)
            for metric in self._metrics:
                if not isinstance(metric, TaskMetric):
                    metric.update(*tokens, rows.labels)
                elif not rows.is_resized:
                    metric.add(expected, found, rows._replace(copies=None))
            if rows.copies is not None and not rows.is_resized:
                self._add_without_copies(expected, found, rows)

    def is_hopeless(self) -> bool:
        limit = _HOPELESS_ERROR * self._tolerance
        others = (metric for metric in self._metrics if not isinstance(metric, TaskMetric))
        return any(error.error > limit for metric in others for error in metric.result()) or any(
            task.surely_loses(_HOPELESS_LOSS * self._tolerance) for task in self.tasks
        )

    def accuracy(self) -> Accuracy:
        errors = {error.output: error for metric in self._metrics for error in metric.result()}
        # Many copies of an easy sample must not dilute the others' loss.
        built_in = (task for task in self._without_copies if task.samples and task.kind in METRICS)
        undiluted = (error for task in built_in for error in task.result())
        for found in (*undiluted, *self._other_shapes.failures()):
            errors[found.output] = max(errors[found.output], found, key=lambda each: each.error)
        task = self._main_task()
        outputs = tuple(errors[name] for name in self._names)
        return Accuracy(self._tolerance, outputs, task.figure() if task else None)

    def notices(self) -> list[str]:
        """Why the task's figure says less than it seems to."""
        if not (task := self._main_task()) or not (figure := task.figure()):
            return []
        notices = list(task.notices())
        if -figure.difference <= self._tolerance < -figure.low:
            loss = f"{-figure.low:.2g}" if math.isfinite(figure.low) else "any size"
            notices.append(
                f"There are too few samples to resolve the tolerance of {self._tolerance:g}: on "
                f"{figure.samples}, a loss of {loss} cannot be ruled out. Give more with --inputs."
            )
        return notices

    def _add_without_copies(self, reference: Arrays, candidate: Arrays, samples: Samples) -> None:
        if not self._without_copies:
            metrics = (factory(specs, self._tolerance) for factory, specs in self._groups)
            self._without_copies = [each for each in metrics if isinstance(each, TaskMetric)]
        for task in self._without_copies if samples.has_originals else ():
            task.add(reference, candidate, samples)

    def _figured(self) -> Iterator[TaskMetric]:
        if not self._without_copies:
            yield from self.tasks
        for task in self._without_copies:
            # A user's metric may be undefined on the few samples that are left.
            with suppress(InputError):
                if task.samples and task.scores():
                    yield task

    def _main_task(self) -> TaskMetric | None:
        """The output that the labels fit best, or without labels, the one that lost most."""
        figures = {task: figure for task in self._figured() if (figure := task.figure())}
        return max(figures, key=lambda task: _importance(figures[task]), default=None)


def _default_metrics(task: TaskMetric) -> list[Metric]:
    return [factory(specs, task.tolerance) for factory, specs in _grouped(task.outputs, {})]


def _widened(found: Arrays, expected: Arrays) -> Arrays:
    """FP16 outputs in the reference's type, so that no metric's own arithmetic overflows."""
    halves = (n for n, a in found.items() if a.dtype == "float16" and n in expected)
    wider = (name for name in halves if expected[name].dtype.kind == "f")
    return found | {name: found[name].astype(expected[name].dtype, copy=False) for name in wider}


def _without_padding(
    expected: Arrays, found: Arrays, rows: Samples, padded: Collection[str]
) -> tuple[_Pair, Samples]:
    """Less the positions that are zero on both sides, which would dilute any share of errors.

    A task metric needs its samples apart, so for that those positions lose their labels.
    """
    for name in (name for name in padded if expected[name].shape == found[name].shape):
        is_set = (expected[name] != 0) | (found[name] != 0)
        is_token = is_set.any(axis=tuple(range(2, is_set.ndim)))
        labels = (rows.labels or {}).get(CLASS)
        if labels is not None and labels.shape == is_token.shape and is_set.ndim > 2:
            tagged = np.where(is_token, labels.astype(np.int64), _NO_LABEL)
            rows = rows._replace(labels={**(rows.labels or {}), CLASS: tagged})
        # One score for each token is a vector along the text, and adds nothing where it is zero.
        if is_set.ndim > 2 or expected[name].dtype.kind != "f":
            expected, found = (side | {name: side[name][is_token]} for side in (expected, found))
    return (expected, found), rows


def _importance(figure: TaskFigure) -> tuple[bool, float]:
    return figure.is_labelled, (figure.reference or 0) if figure.is_labelled else -figure.difference


class Gate:
    def __init__(
        self,
        outputs: Sequence[TensorSpec],
        kinds: Mapping[str, str],
        tolerance: float,
        functions: Mapping[str, Function] | None = None,
        ignored: TokenMask | None = None,
    ) -> None:
        """A `module:function` kind that `functions` lacks is imported.

        `ignored` is the mask under `--ignore-padding`.
        """
        self._padded = ignored.outputs if ignored else {}
        self._names = [spec.name for spec in outputs]
        self._tolerance = tolerance
        factories = {kind: _factory(kind, functions or {}) for kind in set(kinds.values())}
        self._groups = _grouped(outputs, {name: factories[kind] for name, kind in kinds.items()})

    def begin(self) -> Judgement:
        return Judgement(self._groups, self._names, self._tolerance, self._padded)

    def judge(
        self,
        reference: Iterable[Arrays],
        candidate: Iterable[Arrays],
        samples: Iterable[Samples] = (),
    ) -> Accuracy:
        judgement = self.begin()
        judgement.add(reference, candidate, samples)
        return judgement.accuracy()


def without_samples(accuracy: Accuracy) -> Accuracy:
    """Drop the list of changed samples, which a record keeps for its winner alone."""
    return replace(accuracy, task=replace(accuracy.task, changed=()) if accuracy.task else None)


def _factory(kind: str, functions: Mapping[str, Function]) -> MetricFactory:
    if ":" not in kind:
        return METRICS[kind]
    return metric_of(kind, functions.get(kind) or import_function(kind, "The gate"))


def _grouped(outputs: Sequence[TensorSpec], factories: Mapping[str, MetricFactory]) -> list[_Group]:
    judged_by: dict[MetricFactory, list[TensorSpec]] = {}
    for spec in outputs:
        default = PickedRows if spec.selection else METRICS["l2"]
        judged_by.setdefault(factories.get(spec.name, default), []).append(spec)
    groups: list[_Group] = []
    for factory, specs in judged_by.items():
        is_per_output = getattr(factory, "is_per_output", False)
        groups += [(factory, [spec]) for spec in specs] if is_per_output else [(factory, specs)]
    return groups


# The check of an engine at other shapes, for the outputs that a task metric judges. Resized sets
# have no labels, and few samples. So an engine fails there if more answers change than chance can
# explain, or if any change while its outputs are far noisier than on a real batch.


@dataclass
class _Shape:
    first: _Pair
    # For each task metric that can count changes, one that sees only this shape's sets.
    counting: dict[TaskMetric, TaskMetric] = field(default_factory=dict)
    rows: int = 0
    copies: int = 0


class OtherShapes:
    def __init__(
        self, tasks: Sequence[TaskMetric], default_metrics: Callable[[TaskMetric], list[Metric]]
    ) -> None:
        self._tasks, self._default_metrics = tasks, default_metrics
        self._first: _Pair | None = None
        self._shapes: dict[object, _Shape] = {}

    def add(self, reference: Arrays, candidate: Arrays, samples: Samples) -> None:
        if not self._tasks:
            return
        if not samples.is_resized:
            self._first = self._first or (reference, candidate)
            return
        key = samples.size, *(array.shape for array in reference.values())
        if (shape := self._shapes.get(key)) is None:
            siblings = {task: each for task in self._tasks if (each := task.sibling())}
            shape = self._shapes[key] = _Shape((reference, candidate), siblings)
        shape.rows += max(1, samples.rows)
        shape.copies += len(samples.copies or ())
        for sibling in shape.counting.values():
            # An output may be too small to read at the end of its range.
            with suppress(InputError):
                sibling.add(reference, candidate, samples._replace(copies=None))

    def failures(self) -> Iterator[OutputError]:
        for task in self._tasks if self._shapes else ():
            usual = self._default_errors(task, self._first)
            for shape in self._shapes.values():
                for found in self._failures_at(shape, task, usual):
                    detail = ", ".join(filter(None, [found.detail, "at another of its shapes"]))
                    yield replace(found, detail=detail)

    def _failures_at(
        self, shape: _Shape, task: TaskMetric, usual: Sequence[OutputError]
    ) -> Iterator[OutputError]:
        limits = [_GARBAGE]
        if sibling := shape.counting.get(task):
            share, decisions = sibling.changes()
            allowed = max(task.tolerance, _at_most(task.changes()))
            trials = min(decisions, _MOST_FROM_ONE_SAMPLE * sibling.samples)
            trials = math.ceil(trials * (1 - shape.copies / shape.rows))
            is_sure = chance_of_at_least(round(share * trials, 6), trials, allowed) < _BY_CHANCE
            if sibling.is_faulty or (share > allowed and is_sure):
                yield from sibling.result()
                return
            if share > allowed:
                limits.append(_IF_ANSWERS_CHANGE)
            elif decisions and task.may_shift:
                return
        for found, real in zip(self._default_errors(task, shape.first), usual, strict=True):
            if any(found.error > max(floor, times * real.error) for floor, times in limits):
                yield found

    def _default_errors(self, task: TaskMetric, pair: _Pair | None) -> list[OutputError]:
        metrics = self._default_metrics(task)
        if pair:
            for metric in metrics:
                metric.update(*pair, None)
        return [error for metric in metrics for error in metric.result()]


def _at_most(changes: Changes) -> float:
    """The share that the engine may be changing on real sets. With labels it may be high."""
    share, decisions = changes
    return wilson(min(share, 1) * decisions, decisions)[1] if share and decisions else 0.0


def gate_of(
    record: Record, kinds: Mapping[str, str], tolerance: float, functions: Mapping[str, Function]
) -> Gate:
    """A record may come from anywhere, so no code is imported on its word.

    The outputs of a gate that is not among `functions` need only be intact.
    """
    lost = left_out(kinds, functions)
    usable = {name: _INTACT if kind in lost else kind for name, kind in kinds.items()}
    known, ignored = {**functions, _INTACT: _is_intact}, record.interface.ignored_padding
    return Gate(record.model.outputs, usable, tolerance, known, ignored)


def left_out(kinds: Mapping[str, str], functions: Mapping[str, Function]) -> list[str]:
    return sorted({kind for kind in kinds.values() if kind not in (*METRICS, *functions)})


def kept_sets_tolerance(record: Record) -> float:
    """One flipped answer among the few kept samples must not fail the engine that gave it."""
    return max(record.request.tolerance, record.evidence.kept_sets_error)


def _is_intact(reference: Array, candidate: Array) -> bool:
    is_alike = reference.shape == candidate.shape
    return is_alike and bool(np.all(np.isfinite(candidate) | ~np.isfinite(reference)))
