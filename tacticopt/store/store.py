"""The store: a folder of slots, and names that point to them."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tacticopt.core.errors import InputError, TacticoptError
from tacticopt.core.files import StrPath, sha256_file, sha256_model
from tacticopt.core.request import Target
from tacticopt.core.tensors import ModelInfo
from tacticopt.store.documents import read_document, write_document
from tacticopt.store.keys import Key, folder_pattern, model_tag, target_tag
from tacticopt.store.slot import Slot

if TYPE_CHECKING:
    from filelock import BaseFileLock

DEFAULT_STORE = "engines"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")


@dataclass(frozen=True)
class _NameTarget:
    key: str


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot be an entry's name.",
            "Use up to 100 letters, digits, dots, dashes and underscores, a letter or digit first.",
        )


class Store:
    def __init__(self, root: StrPath | None = None) -> None:
        chosen = root or os.environ.get("TACTICOPT_STORE") or DEFAULT_STORE
        self.root = Path(chosen).expanduser().absolute()
        if self.root.is_file():
            raise InputError(f"The store {self.root} is a file.", "Give a folder as --store.")

    def slot(self, key: Key) -> Slot:
        return Slot(next(self.root.glob(f"*-{key.id}"), self.root / key.folder_name))

    def slots(self, pattern: str = folder_pattern()) -> list[Slot]:
        return [Slot(folder) for folder in sorted(self.root.glob(pattern))]

    def lock(self, key: Key) -> "BaseFileLock":
        from filelock import FileLock

        folder = self.root / ".locks"
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / f"{key.id}.lock")

    def slots_of_model(self, path: Path) -> Iterator[tuple[Slot, ModelInfo]]:
        """Finished slots of this very content, weights included, found without parsing it."""
        file_sha256 = sha256_file(path)
        contents: dict[tuple[str, ...], str | None] = {}
        for slot in self.slots(folder_pattern(model_tag(file_sha256))):
            if not slot.has_entry:
                continue
            model = slot.current().record.model
            if model.weight_files not in contents:
                contents[model.weight_files] = None
                with suppress(FileNotFoundError):
                    contents[model.weight_files] = sha256_model(
                        file_sha256, path.parent, model.weight_files
                    )
            if model.sha256 == contents[model.weight_files]:
                yield slot, model

    def recall_model(self, path: Path) -> ModelInfo | None:
        """What an earlier search found out about this model, which spares reading it again."""
        with suppress(TacticoptError):
            return next((model for _, model in self.slots_of_model(path)), None)
        return None

    def set_name(self, name: str, target: Target, slot: Slot) -> None:
        """A name points to one key for each target."""
        path = self._names / name / f"{target_tag(target)}.json"
        with suppress(TacticoptError):
            if read_document(path, _NameTarget).key == slot.folder.name:
                return
        path.parent.mkdir(parents=True, exist_ok=True)
        write_document(path, _NameTarget(slot.folder.name))

    def slots_named(self, name: str) -> list[Slot]:
        paths = sorted((self._names / name).glob("*.json")) if _NAME.fullmatch(name) else []
        slots = (Slot(self.root / read_document(path, _NameTarget).key) for path in paths)
        return [slot for slot in slots if slot.has_entry]

    def names(self) -> list[str]:
        return sorted(path.name for path in self._names.glob("*") if path.is_dir())

    def names_by_slot(self) -> dict[Slot, list[str]]:
        names: dict[Slot, list[str]] = {}
        for name in self.names():
            # A damaged name is reported to whoever asks for it, and must not hide the others.
            with suppress(TacticoptError):
                for slot in self.slots_named(name):
                    names.setdefault(slot, []).append(name)
        return names

    @property
    def _names(self) -> Path:
        return self.root / "names"
