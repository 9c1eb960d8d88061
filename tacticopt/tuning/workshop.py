"""What the parts of one search share: its workers, its device, and the engines on disk."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from tacticopt.backends.protocol import Backend, Plan, Runtime, Source
from tacticopt.core.files import sha256_folder
from tacticopt.core.knobs import Settings
from tacticopt.core.record import Trial
from tacticopt.gpu.lock import device_lock, holding
from tacticopt.store.slot import Slot
from tacticopt.tuning.budget import Budget
from tacticopt.tuning.jobs import Setup
from tacticopt.tuning.progress import Progress
from tacticopt.tuning.remote import Worker


def waiting_for(
    what: str, budget: Budget, progress: Progress
) -> Callable[[], AbstractContextManager[None]]:
    """Waiting for a lock is announced, and costs no budget."""

    def wait() -> AbstractContextManager[None]:
        progress.stage(f"Waiting for {what}")
        return budget.paused()

    return wait


class Workshop:
    def __init__(
        self,
        backend: Backend,
        runtime: Runtime,
        source: Source,
        slot: Slot,
        budget: Budget,
        progress: Progress,
    ) -> None:
        self.runtime = runtime
        self.source = source
        self.slot = slot
        self.budget = budget
        self.progress = progress
        self.setup = Setup.of(backend, source, slot.work / "all.npz", slot.work / "timing.npz")
        self._workers: dict[int, Worker] = {}
        self._whole: dict[int, bool] = {}
        self._device_lock = device_lock(runtime.device_id)

    def worker(self, index: int = 0) -> Worker:
        if index not in self._workers:
            self._workers[index] = Worker(self.setup, self.slot.work / f"worker-{index}.log")
        return self._workers[index]

    def stop_workers(self, keep: int = 0) -> None:
        for index, worker in self._workers.items():
            if index >= keep:
                worker.stop()

    @contextmanager
    def device(self) -> Iterator[None]:
        other = "another tacticopt process to finish with the device"
        with holding(self._device_lock, waiting_for(other, self.budget, self.progress)):
            yield

    def folder(self, number: int) -> Path:
        return self.slot.candidates / f"trial-{number:04}"

    def plan(self, folder: Path, settings: Settings) -> Plan:
        runtime, source = self.runtime, self.source
        cache = folder / runtime.cache_file if runtime.cache_file else None
        engine = folder / runtime.engine_file
        return Plan(engine, cache, settings, source.model.outputs, source.plugins)

    def on_disk(self, trials: list[Trial]) -> list[Trial]:
        """The trials whose engines are still there, and still what was checked."""
        for trial in trials:
            if trial.number not in self._whole:
                folder = self.folder(trial.number)
                self._whole[trial.number] = folder.is_dir() and sha256_folder(folder) == trial.files
        return [trial for trial in trials if self._whole[trial.number]]

    def keep_only(self, numbers: set[int]) -> None:
        kept = {self.folder(number) for number in numbers}
        for folder in self.slot.candidates.iterdir():
            if folder not in kept:
                shutil.rmtree(folder)
        self._whole = {
            number: is_whole and number in numbers for number, is_whole in self._whole.items()
        }
