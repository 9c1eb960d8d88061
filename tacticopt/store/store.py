"""The store: a folder of slots."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tacticopt.core.errors import InputError, TacticoptError
from tacticopt.core.files import StrPath, sha256_file, sha256_model, user_path
from tacticopt.core.records.tensors import ModelInfo
from tacticopt.store.entry import Entry
from tacticopt.store.keys import Key, folder_pattern, model_tag
from tacticopt.store.slot import Slot

if TYPE_CHECKING:
    from filelock import BaseFileLock

DEFAULT_STORE = "engines"


class Store:
    def __init__(self, root: StrPath | None = None) -> None:
        chosen = root or os.environ.get("TACTICOPT_STORE") or DEFAULT_STORE
        self.root = user_path(chosen).absolute()
        if self.root.is_file():
            raise InputError(f"The store {self.root} is a file.", "Give a folder as --store.")

    def slot(self, key: Key) -> Slot:
        return Slot(next(self.root.glob(f"*-{key.id}"), self.root / key.folder_name))

    def slots(self, pattern: str = folder_pattern()) -> list[Slot]:
        return [Slot(folder) for folder in sorted(self.root.glob(pattern))]

    def slots_of(self, model: ModelInfo) -> list[Slot]:
        return self.slots(folder_pattern(model_tag(model.file_sha256)))

    def lock(self, what: str) -> "BaseFileLock":
        """The file lock for `what`, such as a key's id or `name-NAME`."""
        from filelock import FileLock

        folder = self.root / ".locks"
        folder.mkdir(parents=True, exist_ok=True)
        # Whoever may write the folder may take its locks. Older filelocks ignore the umask.
        return FileLock(folder / f"{what}.lock", mode=folder.stat().st_mode & 0o666)

    def entries_of_model(self, path: Path) -> Iterator[Entry]:
        """Current entries for this model's content and weights, found by hash without parsing."""
        file_sha256 = sha256_file(path)
        contents: dict[tuple[str, ...], str | None] = {}
        for slot in self.slots(folder_pattern(model_tag(file_sha256))):
            if not slot.has_entry:
                continue
            entry = slot.current()
            model = entry.record.model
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
            return next((entry.record.model for entry in self.entries_of_model(path)), None)
        return None
