"""Writes the report's file. Without --force, only an earlier report is overwritten."""

from collections.abc import Sequence
from pathlib import Path

from tacticopt.core.errors import InputError, MachineError
from tacticopt.core.files import check_output_file, write_atomically
from tacticopt.store.entry import Entry
from tacticopt.store.originals import check_same_kind, originals_of

SIGNATURE = '<meta name="generator" content="tacticopt report">'
_HEAD_BYTES = 256


def check_destination(path: Path, force: bool, entries: Sequence[Entry]) -> None:
    check_output_file(path, f"--output {path}")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a plain file.", "Name another with --output.")
    originals_of(entries).check(path)
    if not path.exists() or _is_replaceable(path):
        return
    check_same_kind(path, (".html", ".htm"))
    if not force:
        raise InputError(
            f"{path} exists, and is not a report.",
            "Name another file with --output, or replace this one with --force.",
        )


def write_page(path: Path, page: str) -> None:
    try:
        # Resolved, so that a symlink is written through and not replaced.
        write_atomically(path.resolve(), page.encode())
    except OSError as error:
        raise MachineError(
            f"{path} cannot be written: {error.strerror or error}.",
            "Free some space, mend the permissions, or name another file with --output.",
        ) from error


def _is_replaceable(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return not head or SIGNATURE.encode() in head
