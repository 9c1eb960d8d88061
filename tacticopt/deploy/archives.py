"""`load` from an archive, on a host that has no store and may write only a temporary folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tacticopt.backends.choice import BackendChoice
from tacticopt.backends.matching import AmbiguityError, match_machine, stored_plan
from tacticopt.backends.protocol import Runtime, Session
from tacticopt.core.errors import InputError, NoMatchingEntryError, disk_errors, suggest
from tacticopt.core.records.record import Record
from tacticopt.deploy.engine import Engine
from tacticopt.store.archive_file import Member, reading, record_of, unpack
from tacticopt.store.entry import Entry


class _Packed(NamedTuple):
    folder: Path
    record: Record
    member: Member


def load_archive(
    path: Path, name: str | None, choice: BackendChoice, plugins: list[str] | None, contexts: int
) -> Engine:
    """The files are deleted once the engine is in memory, so a killed service leaves none."""
    if not path.is_file():
        raise NoMatchingEntryError(f"There is no archive {path}.", "Check the path.")
    with disk_errors():
        packed, runtime = _chosen(path, name, choice)

    @contextmanager
    def opened() -> Iterator[tuple[Entry, Session]]:
        # Windows cannot delete weights that are still mapped.
        temporary = partial(tempfile.TemporaryDirectory, ignore_cleanup_errors=True)
        with disk_errors(), temporary(prefix="tacticopt-") as scratch:
            with reading(path) as (archive, _):
                entry = unpack(archive, packed.member, Path(scratch, "entry"))
            if entry.record != packed.record:
                raise InputError(f"{path} has been replaced since it was loaded.", "Load it again.")
            yield entry, runtime.open(stored_plan(entry.folder, entry.record, plugins))

    def reopen() -> Session:
        with opened() as (_, session):
            return session

    with opened() as (entry, session):
        is_on_cpu = runtime.target.backend == "cpu"
        engine = Engine(entry, session, contexts, reopen if is_on_cpu else None)
    engine.path = path
    return engine


def _chosen(path: Path, name: str | None, choice: BackendChoice) -> tuple[_Packed, Runtime]:
    with reading(path) as (archive, index):
        names = sorted({each for member in index.entries for each in member.names})
        members = [each for each in index.entries if name in (None, each.folder, *each.names)]
        entries = [_Packed(Path(each.folder), record_of(archive, each), each) for each in members]
    if any(name in each.names if name else not names for each in index.bundles):
        raise InputError(
            f"{path} holds a bundle of engines for a PyTorch module.",
            "Run `tacticopt import` on it, and give its name to tacticopt.optimize.",
        )
    if not entries:
        cure = suggest(name or "", names) if names else "Give the archive's path alone."
        raise NoMatchingEntryError(f"{path} has no entry named {name!r}.", cure)
    try:
        return match_machine(entries, choice)
    except AmbiguityError as error:
        own = f"one of {', '.join(names)}, or " if names and name is None else ""
        raise InputError(
            f"In {path}, {error.cause}",
            f"Call tacticopt.load(NAME, store={str(path)!r}), with {own}one of these folders.",
        ) from error
