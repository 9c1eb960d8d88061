"""Names. For each target a name points to one generation, and remembers those before it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tacticopt.core.errors import InputError, NoMatchingEntryError, TacticoptError
from tacticopt.core.record import now
from tacticopt.core.request import Target
from tacticopt.store.documents import read_document, write_document
from tacticopt.store.entry import RECORD_FILE, Entry
from tacticopt.store.keys import target_tag
from tacticopt.store.slot import Slot
from tacticopt.store.store import Store

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")


@dataclass(frozen=True)
class Reign:
    """One engine's time under a name."""

    key: str
    generation: str
    since: str
    latency_ms: float


@dataclass(frozen=True)
class Naming:
    # The oldest first. The name points to the last.
    reigns: tuple[Reign, ...] = ()
    # The fingerprints of engines that were rolled back, which no rebuild promotes again.
    withdrawn: tuple[str, ...] = ()


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot be an entry's name.",
            "Use up to 100 letters, digits, dots, dashes and underscores, a letter or digit first.",
        )


class Names:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._folder = store.root / "names"

    def all(self) -> list[str]:
        return sorted({path.parent.name for path in self._folder.glob("*/*.json")})

    def entries(self, name: str) -> list[Entry]:
        """One for each target."""
        paths = sorted((self._folder / name).glob("*.json")) if _NAME.fullmatch(name) else []
        folders = (self._kept(read_document(path, Naming).reigns[-1]) for path in paths)
        return [Entry.read(folder) for folder in folders if folder]

    def by_generation(self, depth: int = 1) -> dict[Path, list[str]]:
        """The names of each generation's folder, now or up to `depth` - 1 moves ago."""
        names: dict[Path, list[str]] = {}
        for path, naming in self._readable():
            kept = [folder for reign in naming.reigns if (folder := self._kept(reign))]
            for folder in kept[-depth:]:
                names.setdefault(folder, []).append(path.parent.name)
        return names

    def set(self, name: str, entry: Entry) -> None:
        path = self._path(name, entry.record.target)
        # Asked before the lock too, so that a read-only store can answer.
        if self._points_to(self._read(path), entry.folder):
            return
        with self._store.lock(f"name-{name}"):
            old, slot = self._read(path), entry.folder.parent
            if not self._points_to(old, entry.folder):
                reign = Reign(slot.name, entry.folder.name, now(), entry.record.outcome.median_ms)
                withdrawn = tuple(each for each in old.withdrawn if each != entry.fingerprint)
                path.parent.mkdir(parents=True, exist_ok=True)
                write_document(path, Naming((*old.reigns, reign), withdrawn))

    def is_withdrawn(self, name: str, entry: Entry) -> bool:
        return entry.fingerprint in self._read(self._path(name, entry.record.target)).withdrawn

    def roll_back(self, name: str, current: Entry) -> Entry:
        """Point the name at the last different engine that is still stored, and return that."""
        path = self._path(name, current.record.target)
        with self._store.lock(f"name-{name}"):
            naming = read_document(path, Naming)
            for place in reversed(range(len(naming.reigns) - 1)):
                folder = self._kept(naming.reigns[place])
                if folder and (earlier := Entry.read(folder)).fingerprint != current.fingerprint:
                    earlier.verify_engine()
                    withdrawn = {*naming.withdrawn, current.fingerprint} - {earlier.fingerprint}
                    reigns = naming.reigns[: place + 1]
                    write_document(path, Naming(reigns, tuple(sorted(withdrawn))))
                    # Whoever loads by the model's path must not be left with the bad engine.
                    if folder.parent == current.folder.parent:
                        Slot(folder.parent).point_to(earlier)
                    return earlier
        raise NoMatchingEntryError(
            f"{name!r} has no earlier engine on {current.record.target}.",
            "It has had no other, or `tacticopt prune` removed it.",
        )

    def forget_dangling(self) -> None:
        """Remove the names whose engines are gone."""
        for path, naming in self._readable():
            if not self._kept(naming.reigns[-1]):
                with self._store.lock(f"name-{path.parent.name}"):
                    if self._read(path) == naming:
                        path.unlink()

    def _readable(self) -> Iterator[tuple[Path, Naming]]:
        """A damaged name is reported to whoever asks for it, and must not hide the others."""
        for path in sorted(self._folder.glob("*/*.json")):
            if (naming := self._read(path)).reigns:
                yield path, naming

    def _read(self, path: Path) -> Naming:
        with suppress(TacticoptError):
            return read_document(path, Naming)
        return Naming()

    def _points_to(self, naming: Naming, folder: Path) -> bool:
        return bool(naming.reigns) and self._kept(naming.reigns[-1]) == folder

    def _kept(self, reign: Reign) -> Path | None:
        folder = self._store.root / reign.key / reign.generation
        return folder if (folder / RECORD_FILE).exists() else None

    def _path(self, name: str, target: Target) -> Path:
        return self._folder / name / f"{target_tag(target)}.json"
