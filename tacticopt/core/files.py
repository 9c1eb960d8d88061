"""Checksums and writes that survive a crash."""

import hashlib
import os
import uuid
from collections.abc import Iterable
from pathlib import Path

from tacticopt.core.serial import digest

StrPath = str | os.PathLike[str]


def sha256_file(path: Path) -> str:
    checksum = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum.update(block)
    return checksum.hexdigest()


def sha256_model(file_sha256: str, folder: Path, weight_files: Iterable[str]) -> str:
    """The identity of a model: its own file and every weight file that it names."""
    weights = {name: sha256_file(folder / name) for name in weight_files}
    return digest([file_sha256, weights]) if weights else file_sha256


def sha256_folder(folder: Path) -> dict[str, str]:
    return {path.name: sha256_file(path) for path in sorted(folder.iterdir())}


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old content or the new, whenever the writer dies."""
    draft = path.with_name(f".draft-{uuid.uuid4().hex}")
    try:
        draft.write_bytes(data)
        flush_to_disk(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
