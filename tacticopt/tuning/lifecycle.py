"""One search from the store's side: find its key, then answer at once, or lock and tune."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tacticopt.backends.protocol import Backend, Source
from tacticopt.core.errors import InputError, TacticoptError
from tacticopt.core.knobs import Settings
from tacticopt.core.record import Record
from tacticopt.core.tensors import ModelInfo
from tacticopt.gpu.lock import holding
from tacticopt.store.entry import Entry
from tacticopt.store.keys import Key
from tacticopt.store.names import Names
from tacticopt.store.slot import Slot
from tacticopt.store.store import Store
from tacticopt.tuning.budget import Budget
from tacticopt.tuning.options import Options, resolve
from tacticopt.tuning.progress import Progress
from tacticopt.tuning.workshop import Workshop, waiting_for


@dataclass(frozen=True)
class SearchResult:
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
class Search:
    path: Path
    backend: Backend
    store: Store
    options: Options
    budget: Budget
    progress: Progress
    name: str | None = None
    seed: int = 0
    force: bool = False

    def run(self) -> SearchResult:
        model = self.store.recall_model(self.path) or _read_model(self.path)
        model = replace(model, file_name=self.path.name)
        runtime = self.backend.runtime()
        builder = self.backend.builder(runtime)
        resolved = resolve(self.options, model, builder)
        for notice in resolved.notices:
            self.progress.notice(notice)
        key = Key(model, resolved.request, runtime.target)
        # Asked before the lock too, so that a read-only store can answer.
        if entry := self._finished(self.store.slot(key)):
            return self._result("cached", entry)
        wait = waiting_for("the same search in another process", self.budget, self.progress)
        with holding(self.store.lock(key.id), wait):
            slot = self.store.slot(key)
            if entry := self._finished(slot):
                return self._result("cached", entry)
            # Optuna and ONNX Runtime take a second to import, which a cached answer is spared.
            from tacticopt.tuning.driver import tune

            slot.begin(afresh=self.force)
            source = Source(self.path, model, resolved.request, resolved.plugins, slot.work)
            shop = Workshop(self.backend, runtime, source, slot, self.budget, self.progress)
            try:
                entry = tune(shop, builder, resolved, self.seed, _earlier_record(slot))
            except InputError:
                slot.discard_if_untried()
                raise
            slot.finish()
            return self._result("tuned", entry)

    def _finished(self, slot: Slot) -> Entry | None:
        if self.force or not slot.has_entry or slot.is_unfinished:
            return None
        entry = slot.current()
        if self.budget.limits.exceed(entry.record):
            return None
        entry.verify_engine()
        return entry

    def _result(self, status: Literal["tuned", "cached"], entry: Entry) -> SearchResult:
        if self.name:
            Names(self.store).set(self.name, entry)
        return SearchResult(status, entry.folder, entry.engine, entry.record)


def _read_model(path: Path) -> ModelInfo:
    from tacticopt.model.reading import read_model

    return read_model(path)


def _earlier_record(slot: Slot) -> Record | None:
    # A damaged entry is about to be replaced, and has nothing to hand on.
    with suppress(TacticoptError):
        return slot.current().record if slot.has_entry else None
    return None
