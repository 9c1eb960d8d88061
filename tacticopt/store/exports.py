"""Notes on where a name's engines were exported to, to say when such a copy is out of date."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tacticopt.core.errors import TacticoptError
from tacticopt.core.files import PREFIX, draft_in, is_abandoned
from tacticopt.core.records.request import Target
from tacticopt.core.serial import digest
from tacticopt.store.documents import document_bytes, read_document, write_document
from tacticopt.store.entry import Entry, intact_plan
from tacticopt.store.names import Names
from tacticopt.store.store import Store

EXPORTS_FOLDER = "exports"
_UNDER_WAY = "under-way"


@dataclass(frozen=True)
class _Copy:
    """One engine in an export, and the name that stood for it."""

    name: str
    target: Target
    fingerprint: str
    # A hash of the serving plan's settings, for a format that has them.
    plan: str | None


@dataclass(frozen=True)
class _Export:
    path: Path
    # The options of `tacticopt export` that write it again.
    options: tuple[str, ...]
    copies: tuple[_Copy, ...]


@dataclass(frozen=True)
class StaleExport:
    path: Path
    why: str
    command: str

    def __str__(self) -> str:
        return f"The export {self.path} is out of date: {self.why}. Run: {self.command}"


@dataclass(frozen=True)
class _Destination:
    folder: Path


@contextmanager
def exporting_to(store: Store, folder: Path) -> Iterator[None]:
    """Note the folder while an export writes there, so that `prune` finds a killed one's drafts."""
    notes = store.root / EXPORTS_FOLDER / _UNDER_WAY
    note = draft_in(notes)
    with suppress(OSError):
        notes.parent.mkdir(exist_ok=True)
        notes.mkdir(exist_ok=True)
        note.write_bytes(document_bytes(_Destination(folder.absolute())))
    try:
        yield
    finally:
        with suppress(OSError):
            note.unlink()


def interrupted_exports(store: Store) -> Iterator[tuple[Path, Path | None]]:
    """The note of each killed export, and its folder unless the kill cut the note short."""
    for note in sorted((store.root / EXPORTS_FOLDER / _UNDER_WAY).glob(f"{PREFIX}*")):
        if is_abandoned(note):
            folder = None
            with suppress(TacticoptError):
                folder = read_document(note, _Destination).folder
            yield note, folder


def note_export(
    store: Store,
    path: Path,
    options: Sequence[str],
    named: Sequence[tuple[str, Entry]],
    has_plans: bool,
) -> None:
    """Replace the note on this path. A store that cannot be written can still be exported from."""
    copies = tuple(
        _Copy(name, entry.record.target, entry.fingerprint, _plan_of(entry) if has_plans else None)
        for name, entry in named
    )
    file = store.root / EXPORTS_FOLDER / f"{digest(path.resolve())[:16]}.json"
    with suppress(OSError):
        if copies:
            file.parent.mkdir(exist_ok=True)
            write_document(file, _Export(path.resolve(), tuple(options), copies))
        else:
            file.unlink(missing_ok=True)


def stale_exports(store: Store, names: Sequence[str]) -> list[StaleExport]:
    """The exports of these names that still exist, and no longer hold what the name stands for."""
    found = []
    for file in sorted((store.root / EXPORTS_FOLDER).glob("*.json")):
        # A note is a courtesy, and a damaged one must not fail a promotion or a rollback.
        with suppress(TacticoptError, OSError):
            export = read_document(file, _Export)
            for copy in export.copies:
                if copy.name in names and export.path.exists() and (why := _change(store, copy)):
                    words = ["tacticopt", "export", copy.name, *export.options]
                    command = shlex.join([*words, "--store", str(store.root)])
                    found.append(StaleExport(export.path, why, command))
                    break
    return found


def _change(store: Store, copy: _Copy) -> str | None:
    names = Names(store)
    if not (folder := names.folder_of(names.naming(copy.name, copy.target))):
        return None
    entry = Entry.read(folder)
    if entry.fingerprint != copy.fingerprint:
        return f"{copy.name} now stands for another engine"
    if copy.plan not in (None, _plan_of(entry)):
        return f"{copy.name} now has another serving plan"
    return None


def _plan_of(entry: Entry) -> str:
    plan = intact_plan(entry.folder)
    return digest(plan and plan.config)
