"""Reference outputs kept beside a search, for its later runs and the model's other searches."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tacticopt.core.files import sha256_file
from tacticopt.store.slot import Slot

# A finished search keeps no more than this, as a detector's raw outputs may be many gigabytes.
_MOST_KEPT_BYTES = 2 << 30


@dataclass(frozen=True)
class ReferenceCache:
    """A file's name is the hash of all that its content depends on, and then its checksum."""

    own: Slot
    others: Sequence[Slot]

    def find(self, identity: str) -> Path | None:
        for slot in (self.own, *self.others):
            # Another search's folder may be pruned, or lie where no link can be made.
            with suppress(OSError):
                for path in slot.references.glob(f"{identity}.*.npz"):
                    if path.name == f"{identity}.{sha256_file(path)}.npz":
                        if slot != self.own:
                            os.link(path, self._emptied() / path.name)
                        return self.own.references / path.name
        return None

    def add(self, identity: str, file: Path) -> Path:
        return file.replace(self._emptied() / f"{identity}.{sha256_file(file)}.npz")

    def trim(self) -> None:
        for path in self.own.references.iterdir():
            if path.stat().st_size > _MOST_KEPT_BYTES:
                path.unlink()

    def _emptied(self) -> Path:
        shutil.rmtree(self.own.references, ignore_errors=True)
        self.own.references.mkdir(exist_ok=True)
        return self.own.references
