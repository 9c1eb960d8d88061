"""One generation: an immutable folder with an engine, its cache and its record."""

from dataclasses import dataclass
from pathlib import Path

from tacticopt.core.errors import CorruptEntryError
from tacticopt.core.files import sha256_file
from tacticopt.core.records.recipe import CALIBRATION_FILE
from tacticopt.core.records.record import Record
from tacticopt.core.records.request import Workload, heaviest
from tacticopt.core.records.tensors import Arrays
from tacticopt.core.serial import digest
from tacticopt.store.documents import REPLACE_CURE, read_document
from tacticopt.store.keys import Key

RECORD_FILE = "record.json"
# The data that the engine was checked and timed on, so that `verify` needs no model.
INPUTS_FILE = "inputs.npz"
REFERENCE_FILE = "reference.npz"
TIMING_INPUTS_FILE = "timing-inputs.npz"
# The labels and names of the samples in those inputs, where they have any.
SAMPLES_FILE = "samples.npz"
# Beside real inputs: made-up ones and the engine's outputs, which take their place in an export.
STAND_IN_FILES = ("made-up-inputs.npz", "made-up-outputs.npz")
CHECK_FILES = (INPUTS_FILE, REFERENCE_FILE, TIMING_INPUTS_FILE, SAMPLES_FILE, *STAND_IN_FILES)
# Marks the record of an entry that was exported so.
STAND_IN_NOTICE = (
    "This copy has made-up inputs in the place of the real ones, and none of the search's notices "
    "about them."
)


@dataclass(frozen=True)
class Entry:
    folder: Path
    record: Record

    @classmethod
    def read(cls, folder: Path) -> "Entry":
        return cls(folder, read_document(folder / RECORD_FILE, Record))

    @property
    def engine(self) -> Path:
        return self.folder / self.record.engine_file

    @property
    def cache(self) -> Path | None:
        return self.folder / self.record.cache_file if self.record.cache_file else None

    @property
    def key(self) -> Key:
        return Key(self.record.model, self.record.request, self.record.target)

    @property
    def engine_files(self) -> list[str]:
        """The names of the engine's file and of any weights that lie beside it."""
        others = (*CHECK_FILES, CALIBRATION_FILE, self.record.cache_file)
        return [name for name in self.record.files if name not in others]

    @property
    def fingerprint(self) -> str:
        """A hash of the engine's files and settings, equal for entries that run the same way."""
        files = {name: self.record.files[name] for name in self.engine_files}
        return digest([files, self.record.outcome.settings])

    @property
    def has_stand_ins(self) -> bool:
        """Whether an export has replaced the real input sets with made-up ones."""
        return STAND_IN_NOTICE in self.record.notices

    @property
    def has_real_inputs(self) -> bool:
        return not (self.record.evidence.made_up_inputs or self.has_stand_ins)

    def made_up_inputs(self) -> list[Arrays]:
        """Input sets that the engine runs on and that are nobody's, if the entry has any."""
        name = STAND_IN_FILES[0] if self.has_real_inputs else INPUTS_FILE
        return load_sets(self.verified(name)) if name in self.record.files else []

    def checked_sets(self) -> tuple[list[Arrays], list[Arrays]]:
        """The inputs that the engine passed the gate on, and the reference outputs for them."""
        return load_sets(self.verified(INPUTS_FILE)), load_sets(self.verified(REFERENCE_FILE))

    def checked_samples(self) -> list[Arrays]:
        """For each of the checked sets, its `Samples` as arrays. Empty if there are none."""
        return load_sets(self.verified(SAMPLES_FILE)) if SAMPLES_FILE in self.record.files else []

    def workload(self) -> Workload:
        """The inputs that the engine was timed on, each set with its weight."""
        return self.record.request.workload(load_sets(self.verified(self.timing_inputs_file.name)))

    def timing_inputs(self) -> Arrays:
        return heaviest(self.workload())

    @property
    def timing_inputs_file(self) -> Path:
        has_own = TIMING_INPUTS_FILE in self.record.files
        return self.folder / (TIMING_INPUTS_FILE if has_own else INPUTS_FILE)

    def verify_all(self) -> None:
        self.verify_engine()
        self.verify_check_files()

    def verify_check_files(self) -> None:
        for name in self.record.files:
            if name in CHECK_FILES:
                self.verified(name)

    def verify_engine(self) -> None:
        """Check every file that loading reads. An engine is native code: never run a bad one."""
        for name in self.record.files:
            if name not in CHECK_FILES:
                self.verified(name)

    def verified(self, name: str) -> Path:
        path = self.folder / name
        if not path.is_file():
            raise CorruptEntryError(f"{path} is missing.", REPLACE_CURE)
        if sha256_file(path) != self.record.files.get(name):
            raise CorruptEntryError(
                f"{path} is damaged: its checksum does not match.", REPLACE_CURE
            )
        return path


def load_sets(path: Path) -> list[Arrays]:
    """Load saved input or output sets. The import is lazy, so listing a store needs no NumPy."""
    from tacticopt.core.arrays import saved_sets

    return saved_sets.load_sets(path)
