"""The store, which is a folder of slots.

A slot is a key's folder: its study, its generations, and the pointer to the current one.
"""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tacticopt.core.errors import CorruptEntryError, InputError, TacticoptError
from tacticopt.core.files import (
    StrPath,
    flush_folder,
    flush_to_disk,
    sha256_file,
    sha256_folder,
    sha256_model,
    user_path,
)
from tacticopt.core.records.commands import cut_options
from tacticopt.core.records.knobs import Settings
from tacticopt.core.records.record import Record
from tacticopt.core.records.request import Target
from tacticopt.core.records.tensors import ModelInfo, ShapeRange
from tacticopt.store.documents import read_document, write_document
from tacticopt.store.entry import RECORD_FILE, Entry, Key, folder_pattern, model_tag, write_plan

if TYPE_CHECKING:
    from filelock import BaseFileLock

    from tacticopt.core.records.serving import ServingPlan

POINTER_FILE = "current.json"
_PROMISE_FILE = "rollback.json"
_GENERATION = "gen-"
TRASH = ".trash-"
INCOMING = ".incoming"

DEFAULT_STORE = "engines"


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
    # The options that took a part of the model.
    cut: str = field(default="", kw_only=True)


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

    def add(
        self, record: Record, files: Iterable[Path], plan: "ServingPlan | None" = None
    ) -> Entry:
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
        cut=cut_options(record.request.starts, record.request.ends),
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


def store_path(root: StrPath | None) -> Path:
    return user_path(root or os.environ.get("TACTICOPT_STORE") or DEFAULT_STORE).absolute()


class Store:
    def __init__(self, root: StrPath | None = None) -> None:
        self.root = store_path(root)
        if self.root.is_file():
            raise InputError(f"The store {self.root} is a file.", "Give a folder as --store.")

    def slot(self, key: Key) -> Slot:
        return Slot(next(self.root.glob(f"*-{key.id}"), self.root / key.folder_name))

    def slots(self, pattern: str = folder_pattern()) -> list[Slot]:
        return [Slot(folder) for folder in sorted(self.root.glob(pattern))]

    def slots_of(self, model: ModelInfo) -> list[Slot]:
        return self.slots(folder_pattern(model_tag(model.given.file_sha256)))

    def lock(self, what: str) -> "BaseFileLock":
        """The file lock for `what`, such as a key's id or `name-NAME`."""
        from filelock import FileLock

        folder = self.root / ".locks"
        folder.mkdir(parents=True, exist_ok=True)
        # Whoever may write the folder may take its locks. Older filelocks ignore the umask.
        return FileLock(folder / f"{what}.lock", mode=folder.stat().st_mode & 0o666)

    def entries_of_model(self, path: Path) -> Iterator[Entry]:
        """The model's current entries, or if it has none those of its parts."""
        return iter(whole_first(self.entries_with_parts(path)))

    def entries_with_parts(self, path: Path) -> Iterator[Entry]:
        """Current entries for this model's content and weights, found by hash without parsing."""
        file_sha256 = sha256_file(path)
        contents: dict[tuple[str, ...], str | None] = {}
        for slot in self.slots(folder_pattern(model_tag(file_sha256))):
            if not slot.has_entry:
                continue
            entry = slot.current()
            model = entry.record.model.given
            if model.weight_files not in contents:
                contents[model.weight_files] = None
                with suppress(FileNotFoundError):
                    contents[model.weight_files] = sha256_model(
                        file_sha256, path.parent, model.weight_files
                    )
            if model.sha256 == contents[model.weight_files]:
                yield entry

    def recall_model(self, path: Path) -> ModelInfo | None:
        """The model's description from an earlier search, which spares parsing the model again."""
        with suppress(TacticoptError):
            models = (entry.record.model for entry in self.entries_with_parts(path))
            return next((model for model in models if not model.whole), None)
        return None


def whole_first(entries: Iterable[Entry]) -> list[Entry]:
    """A model's file stands for a part of it only while the whole has no entry."""
    found = list(entries)
    return [entry for entry in found if not entry.record.model.whole] or found
