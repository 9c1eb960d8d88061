"""Finding a user's file, checksums, and writes that survive a crash."""

import hashlib
import os
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from tacticopt.core.errors import InputError, suggest
from tacticopt.core.serial import digest
from tacticopt.core.tensors import ModelInfo

StrPath = str | os.PathLike[str]

_BLOCK_BYTES = 4 << 20
_PIECE_BYTES = 256 << 10
_MOST_THREADS = 16


def existing_file(given: StrPath, what: str) -> Path:
    # Links stay unresolved: a model's weights lie beside the link, not beside its target.
    path = path_from(Path(), os.fspath(given)).absolute()
    if path.is_dir():
        raise InputError(f"{given} is a folder, not the {what}.", "Give the file itself.")
    if not path.is_file():
        siblings = (
            [file.name for file in path.parent.glob(f"*{path.suffix}")] if path.suffix else []
        )
        cure = suggest(path.name, siblings) if siblings else "Check the path."
        raise InputError(f"There is no {what} at {given}.", cure)
    return path


def path_from(folder: Path, text: str) -> Path:
    """A path as someone wrote it down, perhaps on Windows."""
    # os.path, since Path raises on an unknown user and on a name that is too long.
    path = folder / os.path.expanduser(text)  # noqa: PTH111
    is_foreign = "\\" in text and not os.path.exists(path)  # noqa: PTH110
    return folder / text.replace("\\", "/") if is_foreign else path


def check_output_file(path: Path, as_given: str) -> None:
    """Before the work, so that none is done for a file that cannot be written."""
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise InputError(f"{as_given} cannot be written.", "Name a file in a folder that exists.")


def sha256_file(path: Path) -> str:
    """Plain SHA-256 up to one block. Beyond, the SHA-256 of the blocks' own, and their number.

    Blocks can be hashed on every core. On one, checking an engine takes longer than loading it.
    """
    starts = range(0, path.stat().st_size, _BLOCK_BYTES)
    if len(starts) <= 1:
        return _sha256_block(path, 0).hex()
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads:
        blocks = b"".join(threads.map(partial(_sha256_block, path), starts))
    return f"{hashlib.sha256(blocks).hexdigest()}-{len(starts)}"


def _sha256_block(path: Path, start: int) -> bytes:
    checksum, piece = hashlib.sha256(), memoryview(bytearray(_PIECE_BYTES))
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_BLOCK_BYTES // _PIECE_BYTES):
            checksum.update(piece[: file.readinto(piece)])
    return checksum.digest()


def sha256_model(file_sha256: str, folder: Path, weight_files: Iterable[str]) -> str:
    """The identity of a model: its own file and every weight file that it names."""
    weights = {name: sha256_file(folder / name) for name in weight_files}
    return digest([file_sha256, weights]) if weights else file_sha256


def is_file_of(model: ModelInfo, path: Path) -> bool:
    """Whether the file, with the weights beside it, has this very model's content."""
    return sha256_model(sha256_file(path), path.parent, model.weight_files) == model.sha256


def sha256_folder(folder: Path) -> dict[str, str]:
    return {path.name: sha256_file(path) for path in sorted(folder.iterdir())}


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def flush_folder(folder: Path) -> None:
    """So that a power cut cannot keep a later rename and lose this one. Not all systems can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(data)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write instead. Readers see the old content or the new, whenever the writer dies."""
    draft = path.with_name(f".draft-{uuid.uuid4().hex}")
    try:
        yield draft
        flush_to_disk(draft)
        draft.replace(path)
        flush_folder(path.parent)
    finally:
        # On a read-only disk this fails too, and would hide the first error.
        with suppress(OSError):
            draft.unlink()
