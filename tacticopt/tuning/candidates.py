"""The candidates' engines on disk, with a folder for each trial."""

import shutil
from pathlib import Path

from tacticopt.backends.protocol import EngineFiles
from tacticopt.core.files import sha256_folder
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.knobs import Settings
from tacticopt.core.records.packing import PACKED_PREFIX
from tacticopt.core.records.record import PACKED, Trial
from tacticopt.core.records.traffic import Traffic
from tacticopt.workers.executors import Facts


class CandidateFiles:
    def __init__(self, root: Path, source: BuildInput, facts: Facts) -> None:
        self._root = root
        self._source = source
        self._facts = facts
        self._whole: dict[int, bool] = {}

    def folder(self, number: int) -> Path:
        return self._root / f"trial-{number:04}"

    def outputs_file(self, number: int) -> Path:
        return self._source.scratch / f"outputs-{number}.npz"

    def engine_files(self, trial: Trial) -> list[str]:
        """Return the files that a trial built, less the cache, which RTX writes after a run."""
        prefix = PACKED_PREFIX if trial.origin == PACKED else ""
        own = (name for name in trial.files if name.startswith(prefix))
        return [name for name in own if name.removeprefix(prefix) != self._facts.cache_file]

    def plan(
        self, folder: Path, settings: Settings, source: BuildInput | None = None
    ) -> EngineFiles:
        """`source` is for an engine of another model than the search's."""
        facts, source = self._facts, source or self._source
        cache = folder / facts.cache_file if facts.cache_file else None
        engine = folder / facts.engine_file
        outputs, features = source.interface.outputs, source.request.features
        return EngineFiles(engine, cache, settings, outputs, source.plugins, features=features)

    def launched(self, number: int, settings: Settings, traffic: Traffic | None) -> EngineFiles:
        """A trial's engine as `load` would run it with these settings."""
        return self.plan(self.folder(number), settings).on_traffic(traffic)

    def on_disk(self, trials: list[Trial]) -> list[Trial]:
        """Return the trials whose engine files still exist and match their checksums."""
        for trial in trials:
            if trial.number not in self._whole:
                folder = self.folder(trial.number)
                self._whole[trial.number] = folder.is_dir() and sha256_folder(folder) == trial.files
        return [trial for trial in trials if self._whole[trial.number]]

    def keep_only(self, numbers: set[int]) -> None:
        kept = {self.folder(number) for number in numbers}
        for folder in self._root.iterdir():
            if folder not in kept:
                shutil.rmtree(folder)
        self._whole = {
            number: is_whole and number in numbers for number, is_whole in self._whole.items()
        }
