"""A search's life cycle: compute its key, then return the cached entry, or lock and tune."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tacticopt.core.errors import InputError, RefusedOperatorError, TacticoptError
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.interface import with_pixels
from tacticopt.core.records.knobs import Settings
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.record import Record
from tacticopt.core.records.tensors import ModelInfo, is_file_of
from tacticopt.cuts.resolving import resolve_cut, uncut
from tacticopt.data.readers.registry import open_dataset
from tacticopt.data.reading import Reading, check_input_sizes
from tacticopt.gpu.lock import WhileWaiting, holding, locks_for_timing_alone
from tacticopt.request.resolve import Options, Resolved, resolve, resolve_or_advise, with_gate_files
from tacticopt.rewrites.registry import unchecked_notices
from tacticopt.store.entry import INPUTS_FILE, Entry, Key
from tacticopt.store.names import Names
from tacticopt.store.publish import complete_publishing, publish_winner
from tacticopt.store.store import Slot, Store
from tacticopt.tuning.budget import Budget
from tacticopt.tuning.releases import Searched
from tacticopt.workers.executors import DevicePool

if TYPE_CHECKING:
    from tacticopt.tuning.cache_file import CacheFile
    from tacticopt.tuning.strategy.warm_start import WarmStart
    from tacticopt.workers.group import WorkerGroup

_THE_DEVICE = "another tacticopt process to finish with the device"


@dataclass(frozen=True)
class StoredWinner:
    status: Literal["tuned", "cached"]
    # The entry's folder, and the engine's file in it.
    entry: Path
    engine: Path
    record: Record

    @property
    def backend(self) -> str:
        return self.record.target.backend

    @property
    def settings(self) -> Settings:
        return self.record.outcome.settings

    @property
    def latency_ms(self) -> float:
        return self.record.outcome.median_ms


@dataclass(frozen=True)
class Task:
    """A model with its options, resolved for one device pool."""

    path: Path
    key: Key
    resolved: Resolved
    # Whether the model's description came from the store, so a cached search need not import onnx.
    is_recalled: bool = False

    @classmethod
    def of(
        cls,
        path: Path,
        options: Options,
        pool: DevicePool,
        store: Store,
        progress: Progress | None = None,
    ) -> "Task":
        def task_of(path: Path, model: ModelInfo, resolved: Resolved, is_recalled: bool) -> "Task":
            resolved = with_gate_files(resolved, store.root)
            check_input_sizes(model.inputs, resolved.request.shapes)
            return cls(path, Key(model, resolved.request, pool.target), resolved, is_recalled)

        def described_as(model: ModelInfo, is_recalled: bool) -> "Task":
            model = replace(model, file_name=path.name)
            if is_recalled:
                resolved = resolve(options, model, pool, progress)
            else:
                resolved = resolve_or_advise(options, model, pool, path, progress)
            return task_of(path, model, resolved, is_recalled)

        if options.is_cut:
            return task_of(*resolve_cut(path, options, pool, store, progress or Progress()))
        if recalled := store.recall_model(path):
            if isinstance(options.inputs, Iterator):
                # A generator could not be read again for the second try below.
                reading = Reading(progress=progress or Progress())
                specs = with_pixels(recalled.inputs, options.io_types(recalled).inputs)
                spooled = open_dataset(options.inputs, specs, reading)
                options = replace(options, inputs=spooled)
            # The options may name a rewrite that the stored description lacks.
            with suppress(InputError):
                return described_as(recalled, True)
        return described_as(_describe_model(path), False)

    @property
    def uncut(self) -> tuple[ModelInfo, Resolved]:
        return uncut(self.key.model, self.resolved)

    def described_afresh(self, pool: DevicePool) -> "Task":
        """Describe the model again: a stored description lacks newer or widened rewrites."""
        if not self.is_recalled:
            return self
        model = replace(_describe_model(self.path), whole=self.key.model.whole)
        if model.sha256 != self.key.model.sha256:
            raise InputError(
                f"{self.path} changed while it was being read.", "Run the command again."
            )
        offer = pool.offer(model, self.key.request)
        return Task(self.path, replace(self.key, model=model), replace(self.resolved, offer=offer))

    def source(self, scratch: Path) -> BuildInput:
        return BuildInput(
            self.path, self.key.model, self.key.request, self.resolved.plugins, scratch
        )


@dataclass(frozen=True)
class Search:
    task: Task
    pool: DevicePool
    store: Store
    budget: Budget
    progress: Progress
    name: str | None = None
    seed: int = 0
    force: bool = False
    warm_start: "WarmStart | None" = None
    timing_cache: "CacheFile | None" = None
    # Decides whether a winner replaces the stored engine. By default every winner does.
    admit: Callable[[Entry], bool] | None = None

    def run(self) -> StoredWinner:
        key, resolved = self.task.key, self.task.resolved
        # A wrong value is refused before anything is written.
        locks_for_timing_alone()
        for notice in resolved.notices:
            self.progress.notice(notice)
        if self.timing_cache and not self._shared_cache:
            self.progress.notice(f"--timing-cache has no effect: {key.target} times no tactics.")
        # Checked before taking the lock too, so that a read-only store can answer.
        if entry := self._finished(self.store.slot(key)):
            return self._cached(entry)
        with self.holding_key():
            slot = self.store.slot(key)
            if entry := self._finished(slot):
                return self._cached(entry)
            return self._result("tuned", self._tune(slot))

    @contextmanager
    def holding_key(self) -> Iterator[None]:
        """Keeps other searches of this key, and `prune`, away from its entries."""
        wait = self._waiting_for("the same search in another process")
        with holding(self.store.lock(self.task.key.id), wait):
            complete_publishing(self.store, self.store.slot(self.task.key))
            yield

    @contextmanager
    def workers_for(self, entry: Entry) -> Iterator[tuple["WorkerGroup", Path]]:
        """Workers that run engines on an entry's own inputs, and a scratch folder."""
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            source = self.task.source(scratch)
            workers = self._workers(source, entry.folder / INPUTS_FILE, entry.timing_inputs_file)
            try:
                yield workers, scratch
            finally:
                workers.stop()

    def workers_in(self, source: BuildInput) -> "WorkerGroup":
        """Workers that run engines on the input sets that are saved in the scratch folder."""
        return self._workers(source, source.scratch / "all.npz", source.scratch / "timing.npz")

    @property
    def _shared_cache(self) -> "CacheFile | None":
        return self.timing_cache if self.task.resolved.offer.has_timing_cache else None

    def _workers(self, source: BuildInput, inputs: Path, timing_inputs: Path) -> "WorkerGroup":
        from tacticopt.workers.group import WorkerGroup
        from tacticopt.workers.jobs import JobInputs

        job_inputs = JobInputs(source, inputs, timing_inputs)
        waiting = self._waiting_for(_THE_DEVICE)
        return WorkerGroup(self.pool, job_inputs, source.scratch, waiting, self.budget.paused)

    def _waiting_for(self, what: str) -> WhileWaiting:
        """Waiting for a lock is announced, and costs no budget."""

        def wait() -> AbstractContextManager[None]:
            self.progress.stage(f"Waiting for {what}")
            return self.budget.paused()

        return wait

    def _tune(self, slot: Slot) -> Entry:
        # Optuna and ONNX Runtime take a second to import, which a cached answer is spared.
        from tacticopt.tuning.evaluator import Evaluator
        from tacticopt.tuning.loop import tune
        from tacticopt.tuning.strategy.warm_start import WarmStart
        from tacticopt.tuning.validation.reference import ReferenceCache

        task = self.task.described_afresh(self.pool)
        for notice in unchecked_notices(task.key.model):
            self.progress.notice(notice)
        earlier, source = _current(slot), task.source(slot.work)
        siblings = [] if self.force else self.store.slots_of(task.key.model)
        records = (entry.record for entry in map(_current, siblings) if entry)
        warm_start = (self.warm_start or WarmStart()).with_trade_off(task.key, records)
        slot.begin(afresh=self.force)
        workers, is_resumed, evaluator = self.workers_in(source), slot.study.exists(), None
        try:
            if shared := self._shared_cache:
                warm_start = replace(warm_start, given=shared.read(workers, slot.work))
            self.progress.stage("Checking the model and computing its reference outputs")
            evaluator = Evaluator(
                workers,
                task.resolved,
                self.store.root,
                slot.candidates,
                ReferenceCache(slot, siblings),
                self.budget,
                self.progress,
                warm_start.calibration_method,
            )
            evaluator.begin_search(is_resumed)
            draft = tune(
                evaluator, slot, earlier.record if earlier else None, warm_start, self.seed
            )
            self._check_unchanged(slot)
        except BaseException as error:
            workers.stop()
            if not (is_resumed or (evaluator and evaluator.has_reference)):
                # Nothing has been judged, so there is nothing to go on from.
                slot.study.unlink(missing_ok=True)
            if isinstance(error, InputError):
                slot.discard_if_untried()
            if isinstance(error, RefusedOperatorError):
                from tacticopt.cuts.advice import with_cut

                refusal = with_cut(error, source, task.resolved, self._try_part, self.progress)
                raise refusal from error.__cause__
            raise
        finally:
            workers.stop()
        if earlier and self.admit and not self.admit(draft):
            slot.finish()
            return earlier
        return publish_winner(self.store, slot, draft, moves_names=not self.admit)

    def _try_part(self, source: BuildInput) -> None:
        """Only RTX builds it too, since that takes seconds."""
        from tacticopt.workers.job_specs import BuildJob, InspectJob
        from tacticopt.workers.jobs import Jobs

        workers, timeout_s = self.workers_in(source), self.budget.timeout_s([])
        try:
            workers.submit(Jobs.inspect, InspectJob(), needs_device=False)(timeout_s)
            if self.pool.target.backend == "tensorrt-rtx":
                (folder := source.scratch / "engine").mkdir()
                job = BuildJob(workers.reference_settings(source.model), folder)
                workers.call(Jobs.build, job, timeout_s)
        finally:
            workers.stop()

    def _check_unchanged(self, slot: Slot) -> None:
        path = self.task.path
        if not is_file_of(self.task.key.model, path):
            # Any of the trials may be of the new content.
            slot.begin(afresh=True)
            slot.finish()
            raise InputError(f"{path} changed while it was being tuned.", "Run the command again.")

    def _finished(self, slot: Slot) -> Entry | None:
        if self.force or not slot.has_entry or slot.is_unfinished:
            return None
        entry = slot.current()
        if self.budget.limits.exceed(entry.record):
            return None
        entry.verify_engine()
        return entry

    def _cached(self, entry: Entry) -> StoredWinner:
        # A nightly job, which admits its winners, has the release's notice in its own report.
        newer = None if self.admit else Searched.of(entry).notice()
        for notice in filter(None, [*unchecked_notices(entry.record.model), newer]):
            self.progress.notice(notice)
        return self._result("cached", entry)

    def _result(self, status: Literal["tuned", "cached"], entry: Entry) -> StoredWinner:
        if self.name:
            Names(self.store).set(self.name, entry)
        if (shared := self._shared_cache) and entry.cache:
            with self.workers_for(entry) as (workers, scratch):
                shared.add(entry.cache, workers, scratch)
        return StoredWinner(status, entry.folder, entry.engine, entry.record)


def _describe_model(path: Path) -> ModelInfo:
    from tacticopt.rewrites.applying import describe_model

    return describe_model(path)


def _current(slot: Slot) -> Entry | None:
    # A damaged entry is about to be replaced, so the search ignores it.
    with suppress(TacticoptError):
        return slot.current() if slot.has_entry else None
    return None
