"""Reading an archive's zip file, with the standard library alone. No path in it is trusted."""

import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from errno import EINVAL
from pathlib import Path
from typing import TypeVar

from tacticopt.core.errors import CorruptEntryError, InputError, MachineError
from tacticopt.core.records.record import Record
from tacticopt.core.records.serving import ServingPlan
from tacticopt.core.text import format_bytes
from tacticopt.store.bundles import Bundle
from tacticopt.store.documents import parse_document
from tacticopt.store.entry import PLAN_FILE, RECORD_FILE, Entry, write_plan
from tacticopt.store.names import check_name

T = TypeVar("T")

INDEX_FILE = "archive.json"
_PLAIN_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,99}", re.ASCII)
_CHECKSUM = re.compile(r"[0-9a-f]{64}(-\d+)?")
_LARGEST_DOCUMENT = 256 << 20
_LARGEST_ARCHIVE = 512 << 30
_COPY_AGAIN = "Copy it again, or make it anew with `tacticopt export`."


class DamagedError(Exception):
    """Says what is wrong with an archive."""


@dataclass(frozen=True)
class Member:
    folder: str
    names: tuple[str, ...]


@dataclass(frozen=True)
class NamedBundle:
    bundle: Bundle
    names: tuple[str, ...]


@dataclass(frozen=True)
class Index:
    entries: tuple[Member, ...]
    # Their parts point to the entries' folders in the archive.
    bundles: tuple[NamedBundle, ...] = ()


def is_archive(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return INDEX_FILE in archive.namelist()
    return False


@contextmanager
def reading(path: Path) -> Iterator[tuple[zipfile.ZipFile, Index]]:
    """Any damage that is met inside becomes an `InputError`."""
    try:
        with zipfile.ZipFile(path) as archive:
            index = _document(archive, INDEX_FILE, Index)
            _check_size(archive, index, path)
            yield archive, index
    except DamagedError as error:
        raise InputError(f"{path} is damaged: {error}", _COPY_AGAIN) from error
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, UnicodeError) as error:
        # A damaged listing makes zipfile seek before the start, or take the wrong decompressor.
        if isinstance(error, OSError) and (error.filename or error.errno not in (None, EINVAL)):
            raise
        raise InputError(f"{path} is not a whole archive: {error}.", _COPY_AGAIN) from error


def record_of(archive: zipfile.ZipFile, member: Member) -> Record:
    return _document(archive, f"{member.folder}/{RECORD_FILE}", Record)


def unpack(archive: zipfile.ZipFile, member: Member, folder: Path) -> Entry:
    record = record_of(archive, member)
    for name in member.names:
        check_name(name)
    listed = {record.engine_file, record.cache_file or record.engine_file} <= set(record.files)
    is_plain = all(map(_PLAIN_NAME.fullmatch, record.files))
    is_plain = is_plain and record.files.keys().isdisjoint((RECORD_FILE, PLAN_FILE))
    if not (listed and is_plain and _CHECKSUM.fullmatch(record.model.file_sha256)):
        raise DamagedError(f"the record in {member.folder} names files outside its entry.")
    files = {name: _member(archive, f"{member.folder}/{name}") for name in record.files}
    folder.mkdir(parents=True)
    needed = sum(info.file_size for info in files.values())
    if needed > shutil.disk_usage(folder).free:
        raise MachineError(
            f"{member.folder} takes {needed >> 20} MiB, which the disk of {folder} does not have.",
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
        raise DamagedError(f"a file in {member.folder} does not match its checksum.") from error
    return entry


def _check_size(archive: zipfile.ZipFile, index: Index, path: Path) -> None:
    """Limit the unpacked size by the archive's listing, beyond which zipfile unpacks nothing."""
    if len({member.folder for member in index.entries}) < len(index.entries):
        raise DamagedError("it lists an entry twice.")
    if (size := sum(info.file_size for info in archive.infolist())) > _LARGEST_ARCHIVE:
        raise InputError(
            f"{path} unpacks to {format_bytes(size)}, "
            f"and the limit is {format_bytes(_LARGEST_ARCHIVE)}.",
            "Export its entries to several archives.",
        )


def _member(archive: zipfile.ZipFile, name: str) -> zipfile.ZipInfo:
    try:
        return archive.getinfo(name)
    except KeyError:
        raise DamagedError(f"it has no {name}.") from None


def _document(archive: zipfile.ZipFile, name: str, kind: type[T]) -> T:
    if _member(archive, name).file_size > _LARGEST_DOCUMENT:
        raise DamagedError(f"{name} is too large.")
    try:
        return parse_document(archive.read(name), kind, name)
    except CorruptEntryError as error:
        raise DamagedError(error.cause) from error
