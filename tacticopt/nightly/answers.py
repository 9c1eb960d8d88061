"""Running stored engines on the night's dataset, each fed as its own search would feed it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from tacticopt.backends.stored import stored_plan
from tacticopt.core.arrays.samples import SavedSamples
from tacticopt.core.arrays.saved_sets import SavedSets
from tacticopt.core.errors import InputError
from tacticopt.core.records.record import Record
from tacticopt.core.records.tensors import Arrays, TensorSpec
from tacticopt.data.dataset import Batch, Dataset
from tacticopt.data.engine_inputs import EngineInputs
from tacticopt.data.readers.registry import open_dataset
from tacticopt.data.reading_part import Reading
from tacticopt.data.validation_sets import save_batches
from tacticopt.nightly.scores import Answers
from tacticopt.request.resolve import Options
from tacticopt.store.entry import Entry
from tacticopt.tuning.lifecycle import Search
from tacticopt.workers.group import WorkerGroup
from tacticopt.workers.job_specs import RunJob
from tacticopt.workers.jobs import Jobs

T = TypeVar("T")

# For reading a set and writing its outputs, and as a multiple of the engine's latency.
_PATIENCE_S = 1.0
_PATIENCE = 10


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
            # A record may come from anywhere, so no code is imported on its word.
            if ":" in old.preprocess:
                raise InputError(f"The manifest does not name its preprocessing, {old.preprocess}.")
            preprocess = old.preprocess
        specs = [replace(s, name=names.get(s.name, s.name)) for s in record.interface.model_inputs]
        shapes = _renamed(old.shapes, names)
        reading = Reading(
            shapes,
            usual_preprocess=preprocess,
            labels=options.labels,
            folder=options.folder,
            progress=self._search.progress,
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
