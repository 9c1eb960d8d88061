"""A key's folder: its study, its generations, and the pointer to the current one."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tacticopt.core.errors import CorruptEntryError
from tacticopt.core.files import flush_folder, flush_to_disk, sha256_folder
from tacticopt.core.records.knobs import Settings
from tacticopt.core.records.record import Record
from tacticopt.core.records.request import Target
from tacticopt.core.records.serving import ServingPlan
from tacticopt.core.records.tensors import ShapeRange
from tacticopt.store.documents import read_document, write_document
from tacticopt.store.entry import RECORD_FILE, Entry
from tacticopt.store.plans import write_plan

POINTER_FILE = "current.json"
_PROMISE_FILE = "rollback.json"
_GENERATION = "gen-"
TRASH = ".trash-"
INCOMING = ".incoming"


@dataclass(frozen=True)
class Pointer:
    """Names the current generation, and repeats enough of its record to list a store quickly."""

    generation: str
    created: str
    model_file: str
    target: Target
    shapes: dict[str, ShapeRange]
    settings: Settings
    latency_ms: float


@dataclass(frozen=True)
class _Promise(Pointer):
    """A pointer that takes effect at the moment when a name's file gets this content."""

    # Relative to the store.
    name_file: str
    name_sha256: str


@dataclass(frozen=True)
class Slot:
    """A key's folder. Writers must hold the key's lock, and readers need no lock."""

    folder: Path

    @property
    def study(self) -> Path:
        return self.folder / "study.db"

    @property
    def candidates(self) -> Path:
        """The engines that may yet race, a folder for each trial."""
        return self.folder / "candidates"

    @property
    def references(self) -> Path:
        """The reference outputs, which a search that goes on need not compute again."""
        return self.folder / "references"

    @property
    def work(self) -> Path:
        """The scratch folder, which exists only while a search is running or unfinished."""
        return self.folder / "work"

    @property
    def is_unfinished(self) -> bool:
        return self.work.exists()

    @property
    def has_entry(self) -> bool:
        return (self.folder / POINTER_FILE).exists()

    def pointer(self) -> Pointer:
        return self._due_promise() or read_document(self.folder / POINTER_FILE, Pointer)

    def current(self) -> Entry:
        return Entry.read(self.folder / self.pointer().generation)

    def begin(self, afresh: bool) -> None:
        """Prepare a search. `afresh` deletes the trials; the current generation keeps serving."""
        self.work.mkdir(parents=True, exist_ok=True)
        if afresh:
            # Delete the study before its SQLite journal, without which the study would be damaged.
            for path in sorted(self.folder.glob(f"{self.study.name}*")):
                path.unlink()
            self._discard(self.candidates)
            self._discard(self.references)
        self.candidates.mkdir(exist_ok=True)

    def finish(self) -> None:
        self._discard(self.work)

    def _discard(self, folder: Path) -> None:
        """Rename, then delete: a resumed search must not find a model without its weights."""
        if folder.exists():
            folder.rename(self.folder / f"{TRASH}{uuid.uuid4().hex}")
        for trash in self.folder.glob(f"{TRASH}*"):
            shutil.rmtree(trash, ignore_errors=True)

    def discard_if_untried(self) -> None:
        """Delete the slot if it has no study and no entry, as when its model was refused."""
        if not self.study.exists() and not self.has_entry:
            shutil.rmtree(self.folder, ignore_errors=True)

    def generations(self) -> list[Path]:
        return sorted(self.folder.glob(f"{_GENERATION}*"))

    def next_generation(self) -> Path:
        numbers = (path.name.removeprefix(_GENERATION) for path in self.generations())
        latest = max((int(number) for number in numbers if number.isdecimal()), default=0)
        return self.folder / f"{_GENERATION}{latest + 1:04}"

    def draft(self, record: Record, files: Iterable[Path]) -> Entry:
        """Assemble a complete generation in the work folder, where readers do not look."""
        return _assemble(self.work / "generation", record, files)

    def publish(self, draft: Entry) -> Entry:
        entry = Entry(draft.folder.rename(self.next_generation()), draft.record)
        flush_folder(self.folder)
        self.point_to(entry)
        return entry

    def add(self, record: Record, files: Iterable[Path], plan: ServingPlan | None = None) -> Entry:
        """Publish a generation made elsewhere, without marking the slot as an unfinished search."""
        draft = _assemble(self.folder / INCOMING, record, files)
        if plan:
            write_plan(draft.folder, plan)
        return self.publish(draft)

    def point_to(self, entry: Entry) -> None:
        self.keep_promise()
        write_document(self.folder / POINTER_FILE, _pointer_to(entry))

    def promise(self, entry: Entry, name_file: Path, content: bytes) -> None:
        """Point to the entry once `name_file` has this content, so that one rename moves both."""
        self.keep_promise()
        promise = _Promise(
            **vars(_pointer_to(entry)),
            name_file=name_file.relative_to(self.folder.parent).as_posix(),
            name_sha256=hashlib.sha256(content).hexdigest(),
        )
        write_document(self.folder / _PROMISE_FILE, promise)

    def keep_promise(self) -> None:
        """Make a promise that has taken effect the pointer, before either file changes again."""
        if self._due_promise():
            # Another process may have done it meanwhile.
            with suppress(FileNotFoundError):
                (self.folder / _PROMISE_FILE).replace(self.folder / POINTER_FILE)
            flush_folder(self.folder)

    def _due_promise(self) -> Pointer | None:
        with suppress(CorruptEntryError, FileNotFoundError):
            promise = read_document(self.folder / _PROMISE_FILE, _Promise)
            content = (self.folder.parent / promise.name_file).read_bytes()
            if hashlib.sha256(content).hexdigest() == promise.name_sha256:
                return promise
        return None


def _pointer_to(entry: Entry) -> Pointer:
    record = entry.record
    return Pointer(
        generation=entry.folder.name,
        created=record.created,
        model_file=record.model.file_name,
        target=record.target,
        shapes=record.request.shapes,
        settings=record.outcome.settings,
        latency_ms=record.outcome.median_ms,
    )


def _assemble(folder: Path, record: Record, files: Iterable[Path]) -> Entry:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for file in files:
        _link_or_copy(file, folder / file.name)
        flush_to_disk(folder / file.name)
    record = replace(record, files=sha256_folder(folder))
    write_document(folder / RECORD_FILE, record)
    return Entry(folder, record)


def _link_or_copy(source: Path, destination: Path) -> None:
    """Hard-link if possible, since the winner also stays among the candidates."""
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)
