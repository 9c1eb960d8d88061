"""Names. For each target a name points to one generation, and remembers those before it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tacticopt.core.errors import (
    CorruptEntryError,
    InputError,
    NoMatchingEntryError,
    TacticoptError,
)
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
    fingerprint: str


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

    def readable_entries(self, name: str) -> list[Entry]:
        """The same, less those that are damaged."""
        entries = []
        for _, naming in self._readable(name):
            with suppress(CorruptEntryError):
                if folder := self._kept(naming.reigns[-1]):
                    entries.append(Entry.read(folder))
        return entries

    def by_generation(self) -> dict[Path, list[str]]:
        """The names of each generation's folder."""
        names: dict[Path, list[str]] = {}
        for path, naming in self._readable():
            if folder := self._kept(naming.reigns[-1]):
                names.setdefault(folder, []).append(path.parent.name)
        return names

    def in_use(self) -> list[Path]:
        """Each name's generation, and the one that `roll_back` would return to."""
        return [
            folder
            for _, naming in self._readable()
            for place in (-1, *self._earlier(naming.reigns)[-1:])
            if (folder := self._kept(naming.reigns[place]))
        ]

    def set(self, name: str, entry: Entry) -> None:
        path = self._path(name, entry.record.target)
        # Asked before the lock too, so that a read-only store can answer.
        if self._points_to(self._read(path), entry.folder):
            return
        with self._store.lock(f"name-{name}"):
            old, slot = self._read(path), entry.folder.parent
            if not self._points_to(old, entry.folder):
                latency_ms = entry.record.outcome.median_ms
                reign = Reign(slot.name, entry.folder.name, now(), latency_ms, entry.fingerprint)
                withdrawn = tuple(each for each in old.withdrawn if each != entry.fingerprint)
                path.parent.mkdir(parents=True, exist_ok=True)
                write_document(path, Naming((*old.reigns, reign), withdrawn))

    def is_withdrawn(self, name: str, entry: Entry) -> bool:
        return entry.fingerprint in self._read(self._path(name, entry.record.target)).withdrawn

    def previous(self, name: str, current: Entry) -> tuple[Entry, tuple[Reign, ...]]:
        """The last different engine that is still stored, and the history up to it."""
        reigns = read_document(self._path(name, current.record.target), Naming).reigns
        for place in self._earlier(reigns)[-1:]:
            earlier = Entry.read(self._store.root / reigns[place].key / reigns[place].generation)
            earlier.verify_engine()
            return earlier, reigns[: place + 1]
        raise NoMatchingEntryError(
            f"{name!r} has no earlier engine on {current.record.target}.",
            "It has had no other, or `tacticopt prune` removed it.",
        )

    def roll_back(self, name: str, current: Entry) -> Entry:
        path = self._path(name, current.record.target)
        with self._store.lock(f"name-{name}"):
            earlier, reigns = self.previous(name, current)
            withdrawn = {*self._read(path).withdrawn, current.fingerprint} - {earlier.fingerprint}
            write_document(path, Naming(reigns, tuple(sorted(withdrawn))))
            # Whoever loads by the model's path must not be left with the bad engine.
            if earlier.folder.parent == current.folder.parent:
                Slot(earlier.folder.parent).point_to(earlier)
        return earlier

    def forget_dangling(self) -> None:
        """Remove the names whose engines are gone."""
        for path, naming in self._readable():
            if not self._kept(naming.reigns[-1]):
                with self._store.lock(f"name-{path.parent.name}"):
                    if self._read(path) == naming:
                        path.unlink()

    def _earlier(self, reigns: tuple[Reign, ...]) -> list[int]:
        """The places of other engines than the last that are still stored."""
        return [
            place
            for place, reign in enumerate(reigns)
            if reign.fingerprint != reigns[-1].fingerprint and self._kept(reign)
        ]

    def _readable(self, name: str = "*") -> Iterator[tuple[Path, Naming]]:
        """A damaged name is reported to whoever asks for it, and must not hide the others."""
        for path in sorted(self._folder.glob(f"{name}/*.json")):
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
