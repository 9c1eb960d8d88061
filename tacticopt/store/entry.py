"""An entry's key, and one generation of it: a folder with an engine, its cache and its record.

The serving plan is the one file in that folder that may be replaced.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tacticopt.core.errors import CorruptEntryError, MachineError
from tacticopt.core.files import sha256_file
from tacticopt.core.records.packing import PACKED_PREFIX
from tacticopt.core.records.recipe import CALIBRATION_FILE
from tacticopt.core.records.record import Record
from tacticopt.core.records.request import Request, Target, Workload, heaviest
from tacticopt.core.records.tensors import Arrays, ModelInfo
from tacticopt.core.serial import digest
from tacticopt.core.text import slug
from tacticopt.store.documents import REPLACE_CURE, read_document, write_document

if TYPE_CHECKING:
    from tacticopt.core.records.serving import ServingPlan
_MODEL_DIGITS = 8
_KEY_DIGITS = 12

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

PLAN_FILE = "plan.json"


@dataclass(frozen=True)
class Key:
    model: ModelInfo
    request: Request
    target: Target

    @property
    def id(self) -> str:
        """The key's id. The ONNX file's hash leads, so a model's entries are found without onnx."""
        whole = digest([self.model.sha256, self.request.canonical(), self.target.canonical()])
        return f"{model_tag(self.model.given.file_sha256)}-{whole[:_KEY_DIGITS]}"

    @property
    def folder_name(self) -> str:
        """The id after a readable label. The same model under another name shares the key."""
        return f"{label(self.model.file_name)}-{self.id}"


def label(file_name: str) -> str:
    return slug(Path(file_name).stem)


def model_tag(file_sha256: str) -> str:
    return file_sha256[:_MODEL_DIGITS]


def target_tag(target: Target) -> str:
    return digest(target.canonical())[:_KEY_DIGITS]


def id_in(folder_name: str) -> str:
    return folder_name[-(_MODEL_DIGITS + 1 + _KEY_DIGITS) :]


def folder_pattern(tag: str = "?" * _MODEL_DIGITS, name: str = "*") -> str:
    return f"{name}-{tag}-{'?' * _KEY_DIGITS}"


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
        """The names of the plain engine's file and of any weights that lie beside it."""
        others = (*CHECK_FILES, CALIBRATION_FILE, self.record.cache_file, *self.packed_files)
        return [name for name in self.record.files if name not in others]

    @property
    def packed_files(self) -> list[str]:
        """Those of the packed engine, its cache included, which only `load` can use."""
        return [name for name in self.record.files if name.startswith(PACKED_PREFIX)]

    @property
    def fingerprint(self) -> str:
        """A hash of the engine's files and settings, equal for entries that run the same way."""
        cache = f"{PACKED_PREFIX}{self.record.cache_file}"
        names = (*self.engine_files, *self.packed_files)
        files = {name: self.record.files[name] for name in names if name != cache}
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


def read_plan(folder: Path) -> "ServingPlan | None":
    if not (path := folder / PLAN_FILE).exists():
        return None
    # Its classes take milliseconds to make, which `load` and a cached search are spared.
    from tacticopt.core.records.serving import ServingPlan

    try:
        return read_document(path, ServingPlan)
    except CorruptEntryError as error:
        cure = "Run `tacticopt plan` on the entry again, or delete that file."
        raise CorruptEntryError(error.cause, cure) from error


def intact_plan(folder: Path) -> "ServingPlan | None":
    with suppress(CorruptEntryError):
        return read_plan(folder)
    return None


def check_writable(folder: Path) -> None:
    """Refuse before any time is spent on a plan that could not be kept."""
    if not os.access(folder, os.W_OK):
        raise MachineError(
            f"The plan is stored with the entry, and {folder} cannot be written.",
            "Mend the permissions, or plan in a copy of the store.",
        )


def write_plan(folder: Path, plan: "ServingPlan") -> None:
    """Replace the plan atomically, so that a kill leaves the old one or the new one."""
    write_document(folder / PLAN_FILE, plan)
