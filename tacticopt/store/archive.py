"""Export and import of entries, for any number of machines, as one zip file.

Where an imported entry goes follows from its record's key alone.
"""

import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tacticopt.core.errors import CorruptEntryError
from tacticopt.core.files import replacing
from tacticopt.core.records.record import Record
from tacticopt.core.records.request import Target
from tacticopt.store.archive_file import (
    INDEX_FILE,
    DamagedError,
    Index,
    Member,
    NamedBundle,
    reading,
    unpack,
)
from tacticopt.store.bundles import Bundles
from tacticopt.store.documents import document_bytes
from tacticopt.store.entry import PLAN_FILE, RECORD_FILE, Entry, intact_plan, read_plan, write_plan
from tacticopt.store.leftovers import scratch_folder
from tacticopt.store.names import Names, check_name
from tacticopt.store.store import Slot, Store

Status = Literal["added", "replaced", "unchanged"]


@dataclass(frozen=True)
class Imported:
    status: Status
    entry: Path
    model: str
    target: Target
    names: tuple[str, ...]


@dataclass(frozen=True)
class Contents:
    """What an archive holds of one entry."""

    record: Record
    files: Mapping[str, Path]


def as_stored(entry: Entry) -> Contents:
    return Contents(entry.record, {name: entry.folder / name for name in entry.record.files})


def write_archive(
    entries: Sequence[Entry],
    names: Mapping[Path, Sequence[str]],
    path: Path,
    contents_of: Callable[[Entry], Contents] = as_stored,
    bundles: Sequence[NamedBundle] = (),
) -> None:
    """Write entries to a zip file. `names` maps an entry's folder to its names.

    The bundles' engines must be among the entries.
    """
    for entry in entries:
        entry.verify_all()
    packed, members = [(entry, contents_of(entry)) for entry in entries], []
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft, zipfile.ZipFile(draft, "w", strict_timestamps=False) as archive:
        for entry, contents in packed:
            folder = f"{entry.key.folder_name}/{entry.folder.name}"
            members.append(Member(folder, tuple(names.get(entry.folder, ()))))
            archive.writestr(f"{folder}/{RECORD_FILE}", document_bytes(contents.record))
            for name, file in contents.files.items():
                archive.write(file, f"{folder}/{name}")
            if plan := read_plan(entry.folder):
                archive.writestr(f"{folder}/{PLAN_FILE}", document_bytes(plan))
        places = {
            f"{entry.folder.parent.name}/{entry.folder.name}": Path(member.folder)
            for entry, member in zip(entries, members, strict=True)
        }
        moved = tuple(replace(each, bundle=each.bundle.moved(places)) for each in bundles)
        archive.writestr(INDEX_FILE, document_bytes(Index(tuple(members), moved)))


def import_archive(path: Path, store: Store) -> list[Imported]:
    """Merge an archive into the store, after checking the whole archive."""
    with reading(path) as (archive, index):
        _check_bundles(index, store)
        with scratch_folder(store, "import") as scratch:
            unpacked = [
                (unpack(archive, member, scratch / str(number)), member.names)
                for number, member in enumerate(index.entries)
            ]
            imported = [_adopt(entry, names, store) for entry, names in unpacked]
        pairs = zip(index.entries, imported, strict=True)
        places = {member.folder: each.entry for member, each in pairs}
        return imported + [_adopt_bundle(each, places, store) for each in index.bundles]


def _check_bundles(index: Index, store: Store) -> None:
    folders, bundles = {member.folder for member in index.entries}, Bundles(store)
    for name in (name for member in index.entries for name in member.names):
        bundles.check_free(name, for_bundle=False)
    for each in index.bundles:
        if not folders.issuperset(part.folder for part in each.bundle.parts):
            raise DamagedError("it lacks an engine of a bundle.")
        for name in each.names:
            check_name(name)
            bundles.check_free(name, for_bundle=True)


def _adopt_bundle(packed: NamedBundle, places: Mapping[str, Path], store: Store) -> Imported:
    bundles, bundle = Bundles(store), packed.bundle.moved(places)
    status: Status = "unchanged" if bundle.id in bundles.all() else "added"
    path = bundles.add(bundle)
    for name in packed.names:
        bundles.set_name(name, bundle)
    return Imported(status, path, bundle.model, bundle.target, packed.names)


def _adopt(unpacked: Entry, names: tuple[str, ...], store: Store) -> Imported:
    record, plan = unpacked.record, read_plan(unpacked.folder)
    with store.lock(unpacked.key.id):
        slot = store.slot(unpacked.key)
        status: Status = "replaced" if slot.has_entry else "added"
        entry = _current_if_equal(slot, unpacked)
        if entry:
            status = "unchanged"
            # The store may have planned for this engine since the archive was made.
            own = intact_plan(entry.folder)
            if plan and plan != own and not (own and own.created > str(plan.created)):
                write_plan(entry.folder, plan)
        else:
            entry = slot.add(record, [unpacked.folder / name for name in record.files], plan)
        for name in names:
            Names(store).set(name, entry)
    return Imported(status, entry.folder, record.model.file_name, record.target, names)


def _current_if_equal(slot: Slot, unpacked: Entry) -> Entry | None:
    """The slot's current entry, if it is intact and is this one, or this one with its real inputs.

    A damaged entry is replaced, so that an archive serves as a backup.
    """
    with suppress(CorruptEntryError):
        if slot.has_entry:
            current = slot.current()
            marks = {(each.fingerprint, each.record.created) for each in (current, unpacked)}
            if current.record == unpacked.record or (unpacked.has_stand_ins and len(marks) == 1):
                current.verify_all()
                return current
    return None
