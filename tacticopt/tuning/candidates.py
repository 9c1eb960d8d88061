"""What the parts of one search share: its workers, its budget, and the engines on disk."""

import shutil
from contextlib import AbstractContextManager
from pathlib import Path

from tacticopt.backends.protocol import Plan, Source
from tacticopt.core.files import sha256_folder
from tacticopt.core.knobs import Settings
from tacticopt.core.progress import Progress
from tacticopt.core.record import Trial
from tacticopt.gpu.lock import WhileWaiting
from tacticopt.store.slot import Slot
from tacticopt.tuning.budget import Budget
from tacticopt.workers.executors import DevicePool
from tacticopt.workers.group import WorkerGroup
from tacticopt.workers.jobs import JobInputs

THE_DEVICE = "another tacticopt process to finish with the device"


def waiting_for(what: str, budget: Budget, progress: Progress) -> WhileWaiting:
    """Waiting for a lock is announced, and costs no budget."""

    def wait() -> AbstractContextManager[None]:
        progress.stage(f"Waiting for {what}")
        return budget.paused()

    return wait


class Workshop:
    def __init__(
        self, pool: DevicePool, source: Source, slot: Slot, budget: Budget, progress: Progress
    ) -> None:
        self.pool = pool
        self.source = source
        self.slot = slot
        self.budget = budget
        self.progress = progress
        self.job_inputs = JobInputs(source, slot.work / "all.npz", slot.work / "timing.npz")
        self.workers = WorkerGroup(
            pool, self.job_inputs, slot.work, waiting_for(THE_DEVICE, budget, progress)
        )
        self._whole: dict[int, bool] = {}

    def folder(self, number: int) -> Path:
        return self.slot.candidates / f"trial-{number:04}"

    def plan(self, folder: Path, settings: Settings) -> Plan:
        facts, source = self.pool.facts, self.source
        cache = folder / facts.cache_file if facts.cache_file else None
        engine = folder / facts.engine_file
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
