"""Export and import of entries, for any number of machines, as one zip file.

No path in an archive is trusted. Where an entry goes follows from its record's key alone.
"""

import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from errno import EINVAL
from pathlib import Path
from typing import Literal, TypeVar

from tacticopt.core.errors import CorruptEntryError, InputError, MachineError
from tacticopt.core.files import replacing
from tacticopt.core.records.record import Record
from tacticopt.core.records.request import Target
from tacticopt.core.records.serving import ServingPlan
from tacticopt.core.text import format_bytes
from tacticopt.store.bundles import Bundle, Bundles
from tacticopt.store.documents import document_bytes, parse_document
from tacticopt.store.entry import PLAN_FILE, RECORD_FILE, Entry, intact_plan, read_plan, write_plan
from tacticopt.store.leftovers import scratch_folder
from tacticopt.store.names import Names, check_name
from tacticopt.store.store import Slot, Store

T = TypeVar("T")
Status = Literal["added", "replaced", "unchanged"]

_INDEX_FILE = "archive.json"
_PLAIN_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,99}", re.ASCII)
_CHECKSUM = re.compile(r"[0-9a-f]{64}(-\d+)?")
_LARGEST_DOCUMENT = 256 << 20
_LARGEST_ARCHIVE = 512 << 30
_COPY_AGAIN = "Copy it again, or make it anew with `tacticopt export`."


class _DamagedError(Exception):
    """Says what is wrong with an archive."""


@dataclass(frozen=True)
class _Member:
    folder: str
    names: tuple[str, ...]


@dataclass(frozen=True)
class NamedBundle:
    bundle: Bundle
    names: tuple[str, ...]


@dataclass(frozen=True)
class _Index:
    entries: tuple[_Member, ...]
    # Their parts point to the entries' folders in the archive.
    bundles: tuple[NamedBundle, ...] = ()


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
            members.append(_Member(folder, tuple(names.get(entry.folder, ()))))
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
        archive.writestr(_INDEX_FILE, document_bytes(_Index(tuple(members), moved)))


def is_archive(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return _INDEX_FILE in archive.namelist()
    return False


def import_archive(path: Path, store: Store) -> list[Imported]:
    """Merge an archive into the store, after checking the whole archive."""
    try:
        with zipfile.ZipFile(path) as archive:
            index = _document(archive, _INDEX_FILE, _Index)
            _check_size(archive, index, path)
            _check_bundles(index, store)
            with scratch_folder(store, "import") as scratch:
                unpacked = [
                    (_unpack(archive, member, scratch / str(number)), member.names)
                    for number, member in enumerate(index.entries)
                ]
                imported = [_adopt(entry, names, store) for entry, names in unpacked]
            pairs = zip(index.entries, imported, strict=True)
            places = {member.folder: each.entry for member, each in pairs}
            return imported + [_adopt_bundle(each, places, store) for each in index.bundles]
    except _DamagedError as error:
        raise InputError(f"{path} is damaged: {error}", _COPY_AGAIN) from error
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, UnicodeError) as error:
        # A damaged listing makes zipfile seek before the start, or take the wrong decompressor.
        if isinstance(error, OSError) and (error.filename or error.errno not in (None, EINVAL)):
            raise
        raise InputError(f"{path} is not a whole archive: {error}.", _COPY_AGAIN) from error


def _check_size(archive: zipfile.ZipFile, index: _Index, path: Path) -> None:
    """Limit the unpacked size by the archive's listing, beyond which zipfile unpacks nothing."""
    if len({member.folder for member in index.entries}) < len(index.entries):
        raise _DamagedError("it lists an entry twice.")
    if (size := sum(info.file_size for info in archive.infolist())) > _LARGEST_ARCHIVE:
        raise InputError(
            f"{path} unpacks to {format_bytes(size)}, "
            f"and the limit is {format_bytes(_LARGEST_ARCHIVE)}.",
            "Export its entries to several archives.",
        )


def _check_bundles(index: _Index, store: Store) -> None:
    folders, bundles = {member.folder for member in index.entries}, Bundles(store)
    for name in (name for member in index.entries for name in member.names):
        bundles.check_free(name, for_bundle=False)
    for each in index.bundles:
        if not folders.issuperset(part.folder for part in each.bundle.parts):
            raise _DamagedError("it lacks an engine of a bundle.")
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


def _member(archive: zipfile.ZipFile, name: str) -> zipfile.ZipInfo:
    try:
        return archive.getinfo(name)
    except KeyError:
        raise _DamagedError(f"it has no {name}.") from None


def _document(archive: zipfile.ZipFile, name: str, kind: type[T]) -> T:
    if _member(archive, name).file_size > _LARGEST_DOCUMENT:
        raise _DamagedError(f"{name} is too large.")
    try:
        return parse_document(archive.read(name), kind, name)
    except CorruptEntryError as error:
        raise _DamagedError(error.cause) from error


def _unpack(archive: zipfile.ZipFile, member: _Member, folder: Path) -> Entry:
    record = _document(archive, f"{member.folder}/{RECORD_FILE}", Record)
    for name in member.names:
        check_name(name)
    listed = {record.engine_file, record.cache_file or record.engine_file} <= set(record.files)
    is_plain = all(map(_PLAIN_NAME.fullmatch, record.files))
    is_plain = is_plain and record.files.keys().isdisjoint((RECORD_FILE, PLAN_FILE))
    if not (listed and is_plain and _CHECKSUM.fullmatch(record.model.file_sha256)):
        raise _DamagedError(f"the record in {member.folder} names files outside its entry.")
    files = {name: _member(archive, f"{member.folder}/{name}") for name in record.files}
    folder.mkdir(parents=True)
    needed = sum(info.file_size for info in files.values())
    if needed > shutil.disk_usage(folder).free:
        raise MachineError(
            f"{member.folder} takes {needed >> 20} MiB, which the store's disk does not have.",
            "Free some space, for example with `tacticopt prune`.",
        )
    for name, info in files.items():
        with archive.open(info) as packed, (folder / name).open("wb") as file:
            shutil.copyfileobj(packed, file)
    if (plan_file := f"{member.folder}/{PLAN_FILE}") in archive.namelist():
        write_plan(folder, _document(archive, plan_file, ServingPlan))
    entry = Entry(folder, record)
    try:
        entry.verify_all()
    except CorruptEntryError as error:
        raise _DamagedError(f"a file in {member.folder} does not match its checksum.") from error
    return entry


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
