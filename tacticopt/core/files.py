"""Finding a user's file, checksums, and writes that survive a crash, by way of renamed drafts."""

import errno
import hashlib
import os
import platform
import re
import time
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from tacticopt.core.errors import InputError, suggest
from tacticopt.core.serial import digest

StrPath = str | os.PathLike[str]

_BLOCK_BYTES = 4 << 20
_PIECE_BYTES = 256 << 10
_MOST_THREADS = 16

PREFIX = ".draft-"
_NAME = re.compile(rf"{re.escape(PREFIX)}(?:([0-9a-f]{{12}})-(\d{{1,9}})-)?[0-9a-f]{{32}}")
# A writer on another machine cannot be asked. It counts as gone after so long without a write.
_SILENCE_S = 86400


def existing_file(given: StrPath, what: str) -> Path:
    # Links stay unresolved: a model's weights lie beside the link, not beside its target.
    path = path_from(Path(), str(user_path(given))).absolute()
    if path.is_dir():
        raise InputError(f"{given} is a folder, not the {what}.", "Give the file itself.")
    if not path.is_file():
        siblings = (
            [file.name for file in path.parent.glob(f"*{path.suffix}")] if path.suffix else []
        )
        cure = suggest(path.name, siblings) if siblings else "Check the path."
        raise InputError(f"There is no {what} at {given}.", cure)
    return path


def user_path(given: StrPath, folder: Path = Path()) -> Path:
    """A path as a user wrote it, with `~` expanded. Refuses one that can name no file."""
    text = os.fspath(given)
    if "\0" in text:
        raise InputError(f"{text!r} holds a null character.", "Check the path.")
    # os.path, since Path raises on an unknown user and on a name that is too long.
    expanded = Path(os.path.expanduser(text))  # noqa: PTH111
    home = expanded.parts[0] if text.startswith("~") else ""
    if home.startswith("~") and not os.path.lexists(folder / home):
        raise InputError(
            f"{text} begins with {home}, and no such user has a home folder here.",
            "Check the name, or give the whole path.",
        )
    try:
        (folder / expanded).stat()
    except OSError as error:
        if error.errno in (errno.ENAMETOOLONG, errno.ELOOP):
            raise InputError(f"{text[:200]}: {error.strerror}.", "Check the path.") from error
    return folder / expanded


def path_from(folder: Path, text: str) -> Path:
    """Resolve a user's path against `folder`, accepting `~` and Windows separators."""
    # os.path, since Path raises on an unknown user and on a name that is too long.
    path = folder / os.path.expanduser(text)  # noqa: PTH111
    is_foreign = "\\" in text and not os.path.exists(path)  # noqa: PTH110
    return folder / text.replace("\\", "/") if is_foreign else path


def check_output_file(path: Path, as_given: str) -> None:
    """Refuse an output path that cannot be written, before any work is spent on it."""
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise InputError(f"{as_given} cannot be written.", "Name a file in a folder that exists.")


def sha256_file(path: Path) -> str:
    """Return a file's checksum: plain SHA-256 up to one block, and a hash list beyond.

    The hash list is the SHA-256 of the blocks' hashes, followed by the number of blocks. Blocks are
    hashed in parallel, since on one core checking an engine takes longer than loading it.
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


def sha256_folder(folder: Path) -> dict[str, str]:
    return {path.name: sha256_file(path) for path in sorted(folder.iterdir())}


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def flush_folder(folder: Path) -> None:
    """Fsync a folder, where the system can, so that a power cut cannot reorder renames."""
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
    """Yield a temporary path that atomically replaces `path`, so a crash leaves no partial file."""
    draft = draft_in(path.parent)
    try:
        yield draft
        flush_to_disk(draft)
        draft.replace(path)
        flush_folder(path.parent)
    finally:
        # On a read-only disk this fails too, and would hide the first error.
        with suppress(OSError):
            draft.unlink()


# Drafts: files and folders that are renamed into place once they are whole. A draft's name says
# which process writes it, so that `prune` can tell a killed writer's from a live one's with no
# lock.


def draft_in(folder: Path) -> Path:
    return folder / f"{PREFIX}{_pid_space()}-{os.getpid()}-{uuid.uuid4().hex}"


def is_draft(path: Path) -> bool:
    return _NAME.fullmatch(path.name) is not None


def is_abandoned(draft: Path) -> bool:
    """Whether no process writes this draft any more, or its name tells of none."""
    if not (match := _NAME.fullmatch(draft.name)) or not match[1]:
        return True
    if match[1] == _pid_space() and os.name == "posix":
        return not _is_running(int(match[2]))
    with suppress(OSError):
        written = max(path.stat().st_mtime for path in (draft, *draft.rglob("*")))
        return time.time() - written > _SILENCE_S
    return False


def _pid_space() -> str:
    """Equal for processes that see each other's ids: of one machine, boot and container."""
    parts = [platform.node()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    with suppress(OSError):
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _is_running(pid: int) -> bool:
    try:
        # Signal 0 only asks. Another user's process answers with a PermissionError.
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
