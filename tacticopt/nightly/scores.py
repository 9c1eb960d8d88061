"""Two stored engines' scores against the labels of the night's dataset.

Each is fed as its own search would feed it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from tacticopt.accuracy.gate import Gate, Judgement
from tacticopt.accuracy.metrics.registry import METRICS
from tacticopt.accuracy.metrics.task import TaskMetric
from tacticopt.backends.matching import stored_plan
from tacticopt.core.arrays.saved_sets import CLASS, OBJECTS, Samples, SavedSamples, SavedSets
from tacticopt.core.errors import InputError
from tacticopt.core.records.record import Record, TaskFigure
from tacticopt.core.records.tensors import Array, Arrays, TensorSpec
from tacticopt.core.user_code import Function
from tacticopt.data.dataset import Batch, Dataset
from tacticopt.data.readers.registry import open_dataset
from tacticopt.data.reading import Reading
from tacticopt.data.validation_sets import EngineInputs, save_batches
from tacticopt.hub.processors import recorded_preprocess
from tacticopt.nightly.results import VersionScores
from tacticopt.request.resolve import Options
from tacticopt.store.entry import Entry
from tacticopt.tuning.lifecycle import Search
from tacticopt.workers.group import WorkerGroup
from tacticopt.workers.job_specs import RunJob
from tacticopt.workers.jobs import Jobs

# Where no gate says how to read the labels, a metric must give one of the models this much.
_LEAST_SCORE = 0.25
# The labels are meant for the outputs that score this share of the best, and not for other heads.
_NEARLY_BEST = 0.9

T = TypeVar("T")

# For reading a set and writing its outputs, and as a multiple of the engine's latency.
_PATIENCE_S = 1.0
_PATIENCE = 10


class Answers(NamedTuple):
    # Can be read repeatedly.
    outputs: Iterable[Arrays]
    samples: Sequence[Samples]


class Scorer:
    """Each model is scored on its own, so the two may differ in their batches and outputs."""

    def __init__(
        self, gates: Mapping[str, str], functions: Mapping[str, Function], tolerance: float
    ) -> None:
        self._gates = gates
        self._functions = {**_BY_VALUE, **functions}
        self._tolerance = tolerance

    def can_score(self, answers: Answers) -> bool:
        """Whether the labels say anything about this model."""
        return self.compare(answers, answers) is not None

    def compare(self, old: Answers, new: Answers) -> VersionScores | None:
        """By the gates that use labels, or else by the first metric that the labels fit."""
        own = dict.fromkeys(self._gates.values())
        by_gates = [scores for kind in own if (scores := self._by(kind, old, new))]
        worst = max(by_gates, key=lambda scores: scores.loss, default=None)
        # A user's metric that ignores the labels finds every model perfect.
        if worst and not (worst.champion == worst.challenger == 1 and self._has_users_gate):
            return worst
        for kind in _implied_kinds(new.samples[0]):
            scores = None if kind in own else self._by(kind, old, new)
            if scores and max(scores.champion or 0, scores.challenger or 0) >= _LEAST_SCORE:
                return scores
        return worst

    @property
    def _has_users_gate(self) -> bool:
        return any(kind not in METRICS for kind in self._gates.values())

    def _by(self, kind: str, old: Answers, new: Answers) -> VersionScores | None:
        after = self._figures(kind, new)
        before = after if old is new or not after else self._figures(kind, old)
        if not (before and after):
            return self._by_error(kind, old, new) if kind in self._gates.values() else None
        best = max(after.values(), key=_score)
        least = _NEARLY_BEST * max(map(_score, before.values()))
        pairs = ((f, after.get(name, best)) for name, f in before.items() if _score(f) >= least)
        was, now = max(pairs, key=lambda pair: _score(pair[0]) - _score(pair[1]))
        return scores_of(was, now)

    def _figures(self, kind: str, answers: Answers) -> dict[str, TaskFigure]:
        """The scores against the labels, by output."""
        with suppress(InputError):
            tasks = self._judged(kind, answers, answers).tasks
            figures = {task.names[0]: task.figure() for task in tasks if task.is_labelled}
            return {n: f for n, f in figures.items() if f and f.candidate is not None}
        return {}

    def _by_error(self, kind: str, old: Answers, new: Answers) -> VersionScores | None:
        """A user's metric may give only an error. One that fails both ways round is a distance."""
        if kind in METRICS or not _are_aligned(old, new):
            return None
        with suppress(InputError):
            forward = self._judged(kind, old, new)
            if not forward.tasks or (accuracy := forward.accuracy()).passed:
                return None
            if self._judged(kind, new, old).accuracy().passed:
                task = forward.tasks[0]
                return VersionScores(task.measure(), None, None, task.samples, accuracy.worst.error)
        return None

    def _judged(self, kind: str, reference: Answers, candidate: Answers) -> Judgement:
        first, metric = next(iter(reference.outputs)), METRICS.get(kind)
        names = [name for name in first if self._gates.get(name) == kind] or list(first)
        if isinstance(metric, type) and issubclass(metric, TaskMetric):
            names = metric.suited_outputs(first)
        specs = [TensorSpec(name, first[name].dtype.name, first[name].shape) for name in names]
        gate = Gate(specs, dict.fromkeys(names, kind), self._tolerance, self._functions)
        if (judgement := gate.begin()).tasks:
            judgement.add(_widened(reference), _widened(candidate), reference.samples)
        return judgement


def scores_of(champion: TaskFigure, challenger: TaskFigure) -> VersionScores | None:
    """None unless the two figures are alike."""
    if (champion.metric, champion.samples) != (challenger.metric, challenger.samples):
        return None
    before, after = _score(champion), _score(challenger)
    return VersionScores(challenger.measure, before, after, challenger.samples, before - after)


def _score(figure: TaskFigure) -> float:
    return figure.candidate or 0.0


def _widened(answers: Answers) -> Iterator[Arrays]:
    for outputs in answers.outputs:
        yield {n: a.astype(np.float32) if a.dtype == np.float16 else a for n, a in outputs.items()}


def _are_aligned(old: Answers, new: Answers) -> bool:
    """Whether the two have the same samples in the same batches."""
    sides = ([(each.names, each.repeated) for each in side.samples] for side in (old, new))
    return next(sides) == next(sides)


def _implied_kinds(samples: Samples) -> tuple[str, ...]:
    labels = samples.labels or {}
    if OBJECTS in labels:
        return ("boxes",)
    if CLASS not in labels or labels[CLASS].dtype.kind not in "fiub":
        return ()
    are_whole = np.array_equal(labels[CLASS], np.rint(labels[CLASS]))
    return (*_BY_VALUE, *(("top1", "iou", "ctc") if are_whole else ()))


def _like_the_labels(outputs: Arrays, labels: Array) -> tuple[Array, Array]:
    """The first float output with a number for each label, and the labels, as rows."""
    output = next(a for a in outputs.values() if a.dtype.kind == "f" and a.size == labels.size)
    rows = labels.reshape(len(labels), -1).astype(np.float64)
    return output.reshape(rows.shape), rows


def _r_squared(outputs: Arrays, _: Arrays, labels: Array) -> tuple[float, float]:
    """For quantities: the share of their variance that the model explains."""
    found, truth = _like_the_labels(outputs, labels)
    if np.isin(truth, (-1, 0, 1)).all():
        raise ValueError("the labels are classes")
    unexplained = np.sum((found - truth) ** 2) / (np.sum((truth - truth.mean(axis=0)) ** 2) or 1)
    return (float(1 - unexplained),) * 2 if unexplained < 1 else (0.0, 0.0)


def _precision_at_one(outputs: Arrays, _: Arrays, labels: Array) -> tuple[float, float]:
    """For one-hot and multi-hot rows: how often the highest score is that of a true class."""
    found, truth = _like_the_labels(outputs, labels)
    if labels.ndim != 2 or truth.shape[1] < 2 or not np.isin(truth, (0, 1)).all():
        raise ValueError("the labels are not rows of 0 and 1")
    return (float(truth[np.arange(len(truth)), found.argmax(axis=1)].mean()),) * 2


# For labels that no gate takes, in the form of a user's metric.
_BY_VALUE: dict[str, Function] = {
    "labels:R-squared": _r_squared,
    "labels:precision at 1": _precision_at_one,
}


class DatasetRuns:
    """An earlier engine is run itself, since its model's file has usually been overwritten."""

    def __init__(
        self, search: Search, options: Options, workers: WorkerGroup, scratch: Path
    ) -> None:
        self._search, self._options = search, options
        self._workers, self._scratch = workers, scratch
        # The saved inputs and samples, by how an engine is fed.
        self._saved: dict[str, tuple[SavedSets, SavedSets]] = {}

    def answers(self, entry: Entry) -> Answers:
        """The outputs have the names of the night's model."""
        record, task = entry.record, self._search.task
        plan = stored_plan(entry.folder, record, task.resolved.plugins)
        own = record.request
        feeding = repr((record.model.inputs, own.shapes, own.input_types, own.preprocess))
        if feeding not in self._saved:
            self._saved[feeding] = self._save(record, self._scratch / f"in-{len(self._saved)}.npz")
        inputs, samples = self._saved[feeding]
        job = RunJob(plan, self._scratch / f"{entry.fingerprint}.npz", True, inputs=inputs.path)
        set_s = _PATIENCE_S + _PATIENCE * record.outcome.median_ms / 1000
        timeout_s = self._search.budget.timeout_s(record.trials) + len(inputs) * set_s
        self._workers.call(Jobs.run, job, timeout_s)
        names = new_names(record.model.outputs, task.key.model.outputs)
        return Answers(RenamedSets(SavedSets(job.outputs), names), list(SavedSamples(samples)))

    def _save(self, record: Record, path: Path) -> tuple[SavedSets, SavedSets]:
        names = new_names(record.model.inputs, self._search.task.key.model.inputs)
        dataset, types = self._dataset(record, names), record.request.input_types
        back = {new: old for old, new in names.items()}
        convert = EngineInputs(types, lambda notice: None)

        def for_engine(batch: Batch) -> Batch:
            packed = _renamed(batch.packed or {}, back)
            batch = batch._replace(inputs=_renamed(batch.inputs, back), packed=packed)
            kept = {name: each for name, each in packed.items() if name not in types}
            return batch._replace(inputs=convert(batch), packed=kept)

        return save_batches(path, map(for_engine, dataset), len(dataset), self._search.progress)

    def _dataset(self, record: Record, names: Mapping[str, str]) -> Dataset:
        """The night's samples, at this engine's shapes and with its preprocessing."""
        task, options, old = self._search.task, self._options, record.request
        assert options.inputs is not None
        assert task.resolved.dataset is not None
        new, preprocess = task.key.request, options.preprocess
        is_alike = (record.model.inputs, old.shapes) == (task.key.model.inputs, new.shapes)
        if is_alike and old.preprocess in (None, new.preprocess):
            return task.resolved.dataset
        if old.preprocess and old.preprocess != new.preprocess:
            preprocess = recorded_preprocess(old.preprocess, self._search.store)
            if not preprocess:
                raise InputError(f"The manifest does not name its preprocessing, {old.preprocess}.")
        specs = [replace(s, name=names.get(s.name, s.name)) for s in record.interface.model_inputs]
        shapes = _renamed(old.shapes, names)
        reading = Reading(
            shapes,
            usual_preprocess=preprocess,
            labels=options.labels,
            folder=options.folder,
            progress=self._search.progress,
            columns=options.columns,
            outputs=record.model.outputs,
        )
        return open_dataset(options.inputs, specs, reading).fitted(shapes)


def new_names(old: Iterable[TensorSpec], new: Iterable[TensorSpec]) -> dict[str, str]:
    """The names that only one model has, paired in their order."""
    before, after = ([spec.name for spec in side] for side in (old, new))
    gone, fresh = [n for n in before if n not in after], [n for n in after if n not in before]
    return dict(zip(gone, fresh, strict=False))


@dataclass(frozen=True)
class RenamedSets:
    sets: Iterable[Arrays]
    names: Mapping[str, str]

    def __iter__(self) -> Iterator[Arrays]:
        return (_renamed(arrays, self.names) for arrays in self.sets)


def _renamed(items: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    return {names.get(name, name): item for name, item in items.items()}
