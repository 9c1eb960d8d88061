"""The ONNX files of models that have none of their own: objects, models by name, and parts."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tacticopt.core.errors import CorruptEntryError, TacticoptError
from tacticopt.core.files import draft_in, flush_to_disk, sha256_file, sha256_folder
from tacticopt.core.hub_names import HubName
from tacticopt.core.serial import digest
from tacticopt.core.text import slug
from tacticopt.store.documents import read_document, write_document
from tacticopt.store.entry import Entry, folder_pattern, model_tag
from tacticopt.store.store import Slot, Store

_FOLDER = "models"
_NOTE_FILE = "source.json"
_DIGITS = 24


@dataclass(frozen=True)
class Note:
    model_file: str
    # The checksum of each file.
    files: dict[str, str]
    # For a module: a hash of its weights, and how it was called.
    weights_sha256: str = ""
    call: str = ""
    # For a pretrained model: `hf:ID@COMMIT`, or a hash of its folder.
    source: str = ""
    # For a part: the checksum of the whole model's file, under which its entries are filed.
    cut_from: str = ""


class Models:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.root = store.root / _FOLDER

    def find(self, fingerprint: str) -> Path | None:
        """The model's file, unless it is missing or damaged."""
        for folder in self.root.glob(f"*-{fingerprint[:_DIGITS]}"):
            with suppress(CorruptEntryError, FileNotFoundError):
                note = read_document(folder / _NOTE_FILE, Note)
                if all(sha256_file(folder / name) == sha for name, sha in note.files.items()):
                    return folder / note.model_file
        return None

    def keep(
        self,
        name: str,
        fingerprint: str,
        write: Callable[[Path], object],
        weights_sha256: str = "",
        call: str = "",
        source: str = "",
        cut_from: str = "",
    ) -> Path:
        """Return the model's file, which `write` makes only if the store has no sound one."""
        if found := self.find(fingerprint):
            # `prune` spares a model that a search has just taken up.
            with suppress(OSError):
                os.utime(found.parent)
            return found
        folder = self.root / f"{slug(name)}-{fingerprint[:_DIGITS]}"
        model_file = f"{slug(name)}.onnx"
        self.root.mkdir(parents=True, exist_ok=True)
        (draft := draft_in(self.root)).mkdir()
        try:
            write(draft / model_file)
            note = Note(model_file, sha256_folder(draft), weights_sha256, call, source, cut_from)
            for file in note.files:
                flush_to_disk(draft / file)
            write_document(draft / _NOTE_FILE, note)
            with self._store.lock(_FOLDER):
                if found := self.find(fingerprint):
                    return found
                shutil.rmtree(folder, ignore_errors=True)
                draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return folder / model_file

    def notes(self) -> dict[Path, Note]:
        """By the model's folder."""
        notes = {}
        for folder in self.folders():
            with suppress(CorruptEntryError):
                notes[folder] = read_document(folder / _NOTE_FILE, Note)
        return notes

    def note_asked(self, path: Path, name: str) -> None:
        """Remember that `hf:ID`, or a branch of it, has led to this file."""
        # A store that cannot be written can still answer.
        with suppress(OSError):
            _asked_file(path.parent, name).touch()

    def was_asked(self, folder: Path, name: str) -> bool:
        return _asked_file(folder, name).exists()

    def folders(self) -> list[Path]:
        """The models' folders, and none of the user's own."""
        return sorted(self.root.glob(f"[!.]*-{'[0-9a-f]' * _DIGITS}"))

    def users_of(self, folder: Path) -> list[Slot]:
        """The keys that were tuned from the model in this folder, or are being tuned."""
        try:
            note = read_document(folder / _NOTE_FILE, Note)
            checksums = [note.files[note.model_file]]
            if note.cut_from:
                slots = self._store.slots(folder_pattern(model_tag(note.cut_from)))
                return [slot for slot in slots if _may_use(slot, checksums[0])]
        except CorruptEntryError:
            checksums = [sha256_file(path) for path in folder.glob("*.onnx")]
        return [s for sha in checksums for s in self._store.slots(folder_pattern(model_tag(sha)))]


def _may_use(slot: Slot, file_sha256: str) -> bool:
    with suppress(TacticoptError):
        return not slot.has_entry or slot.current().record.model.file_sha256 == file_sha256
    return True


def _asked_file(folder: Path, name: str) -> Path:
    place, revision = HubName.of(name)
    return folder / f"asked-{digest([place.lower(), revision or 'main'])[:_DIGITS]}"


def model_places(entry: Entry, path: str | None = None) -> list[Path]:
    """Where an entry's model may be: where it was tuned, or with a store that has moved."""
    tuned_at = Path(path or entry.record.model_path)
    return [tuned_at, entry.folder.parent.parent / _FOLDER / tuned_at.parent.name / tuned_at.name]
