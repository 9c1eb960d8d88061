"""Names: versioned aliases that point to one generation per target, and can be rolled back."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tacticopt.core.errors import (
    CorruptEntryError,
    InputError,
    NoMatchingEntryError,
    TacticoptError,
)
from tacticopt.core.records.record import now
from tacticopt.core.records.request import Target
from tacticopt.store.documents import document_bytes, read_document, write_document
from tacticopt.store.entry import RECORD_FILE, Entry, target_tag
from tacticopt.store.store import Slot, Store

NAMES_FOLDER = "names"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")


@dataclass(frozen=True)
class NameVersion:
    """One version of a name: the generation that the name pointed to, and since when."""

    key: str
    generation: str
    since: str
    latency_ms: float
    fingerprint: str
    model_sha256: str
    # By how much its model scores below the name's best, which nights add up.
    score_lost: float = 0.0


@dataclass(frozen=True)
class Naming:
    """A name's stored state on one target: its version history and its rollback blocklist."""

    target: Target
    # The name's version history, the oldest first. The name points to the last.
    reigns: tuple[NameVersion, ...] = ()
    # The blocklist: engine fingerprints and model hashes that were rolled back.
    withdrawn: tuple[str, ...] = ()

    def withdraws(self, entry: Entry) -> bool:
        return not {entry.fingerprint, entry.record.model.sha256}.isdisjoint(self.withdrawn)

    def leading_to(self, entry: Entry, score_lost: float | None = None) -> "Naming":
        """This naming with `entry` as its newest version, and taken off the blocklist."""
        record, folder = entry.record, entry.folder
        marks = entry.fingerprint, record.model.sha256
        if score_lost is None:
            same = (each for each in self.reigns[-1:] if each.model_sha256 == record.model.sha256)
            score_lost = sum(each.score_lost for each in same)
        version = NameVersion(
            folder.parent.name, folder.name, now(), record.outcome.median_ms, *marks, score_lost
        )
        withdrawn = tuple(mark for mark in self.withdrawn if mark not in marks)
        return replace(self, reigns=(*self.reigns, version), withdrawn=withdrawn)


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot be an entry's name.",
            "Use up to 100 letters, digits, dots, dashes and underscores, a letter or digit first.",
        )


class Names:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._folder = store.root / NAMES_FOLDER

    def all(self) -> list[str]:
        return sorted({path.parent.name for path in self._folder.glob("*/*.json")})

    def namings(self, name: str) -> list[Naming]:
        """The name's state on each target."""
        paths = sorted((self._folder / name).glob("*.json")) if _NAME.fullmatch(name) else []
        return [_read(path) for path in paths]

    def naming(self, name: str, target: Target) -> Naming:
        path = self._path(name, target)
        return _read(path) if path.exists() else Naming(target)

    def folder_of(self, naming: Naming, place: int = -1) -> Path | None:
        """The folder of a version, by default the current one.

        None if there is none or it is gone.
        """
        if not naming.reigns:
            return None
        folder = self._store.root.joinpath(
            naming.reigns[place].key, naming.reigns[place].generation
        )
        return folder if (folder / RECORD_FILE).exists() else None

    def entries(self, name: str) -> list[Entry]:
        return [Entry.read(folder) for folder in map(self.folder_of, self.namings(name)) if folder]

    def by_generation(self) -> dict[Path, list[str]]:
        """The names of each generation's folder."""
        names: dict[Path, list[str]] = {}
        for name, naming in self._readable():
            if folder := self.folder_of(naming):
                names.setdefault(folder, []).append(name)
        return names

    def in_use(self) -> list[Path]:
        """Each name's generation, and the one that `roll_back` would return to."""
        return [
            folder
            for name in self.all()
            for naming in self.namings(name)
            for place in (-1, *self._earlier(naming)[:1])
            if (folder := self.folder_of(naming, place))
        ]

    def set(self, name: str, entry: Entry) -> None:
        """Point a name at an entry unconditionally, even if the entry was rolled back."""
        while True:
            try:
                old = self.naming(name, entry.record.target)
            except CorruptEntryError:
                self._path(name, entry.record.target).unlink(missing_ok=True)
                continue
            # Compare before locking, so that a read-only store works when nothing changes.
            if self.folder_of(old) == entry.folder or self.swap(name, old, old.leading_to(entry)):
                return

    def swap(self, name: str, old: Naming, new: Naming, moves_key: bool = False) -> bool:
        """Compare-and-swap: write `new`, unless the name has changed since `old` was read.

        With `moves_key`, the key's pointer goes to the same generation in the same atomic step.
        """
        path = self._path(name, old.target)
        with self._store.lock(f"name-{name}"):
            if self.naming(name, old.target) != old:
                return False
            self.settle(old)
            path.parent.mkdir(parents=True, exist_ok=True)
            if moves_key and (folder := self.folder_of(new)):
                Slot(folder.parent).promise(Entry.read(folder), path, document_bytes(new))
            if new.reigns:
                write_document(path, new)
            else:
                path.unlink()
            self.settle(new)
        return True

    def settle(self, naming: Naming) -> None:
        """Write down the move of a key's pointer that this naming has brought about."""
        if folder := self.folder_of(naming):
            Slot(folder.parent).keep_promise()

    def previous(self, name: str, naming: Naming) -> tuple[Entry, Naming]:
        """The last different intact engine, and the naming that rolls back to it."""
        for place in self._earlier(naming):
            with suppress(CorruptEntryError):
                version, last = naming.reigns[place], naming.reigns[-1]
                entry = Entry.read(self._store.root / version.key / version.generation)
                entry.verify_engine()
                withdrawn = {*naming.withdrawn, last.fingerprint, last.model_sha256}
                withdrawn -= {version.fingerprint, version.model_sha256}
                reigns = naming.reigns[: place + 1]
                return entry, Naming(naming.target, reigns, tuple(sorted(withdrawn)))
        raise NoMatchingEntryError(
            f"{name!r} has no earlier engine on {naming.target}.",
            "The name has had no other engine, or that engine is damaged or was pruned.",
        )

    def roll_back(self, name: str, target: Target) -> Entry:
        while True:
            old = self.naming(name, target)
            entry, new = self.previous(name, old)
            if self.step_back(name, old, new):
                return entry

    def step_back(self, name: str, old: Naming, new: Naming) -> bool:
        # Move the key's pointer too, or loading by the model's path would give the bad engine.
        return self.swap(name, old, new, moves_key=old.reigns[-1].key == new.reigns[-1].key)

    def forget_dangling(self) -> None:
        """Remove the names whose engines are gone."""
        for name, naming in self._readable():
            if not self.folder_of(naming):
                self.swap(name, naming, Naming(naming.target))

    def _earlier(self, naming: Naming) -> list[int]:
        """History indices of stored engines other than the current engine, the newest first."""
        return [
            place
            for place, version in reversed(list(enumerate(naming.reigns)))
            if version.fingerprint != naming.reigns[-1].fingerprint
            and self.folder_of(naming, place)
        ]

    def _readable(self) -> Iterator[tuple[str, Naming]]:
        """Yield every readable naming. A damaged name fails only the lookups that ask for it."""
        for path in sorted(self._folder.glob("*/*.json"), key=lambda path: path.parts):
            with suppress(TacticoptError):
                yield path.parent.name, _read(path)

    def _path(self, name: str, target: Target) -> Path:
        return self._folder / name / f"{target_tag(target)}.json"


def _read(path: Path) -> Naming:
    try:
        return read_document(path, Naming)
    except CorruptEntryError as error:
        cure = "Restore it from a backup, or repeat the search with --name, which starts it anew."
        raise CorruptEntryError(error.cause, cure) from error
