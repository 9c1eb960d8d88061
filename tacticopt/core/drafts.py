"""Drafts: files and folders that are renamed into place once they are whole.

A draft's name says which process writes it, so that `prune` can tell a killed writer's from a live
one's with no lock.
"""

import hashlib
import os
import platform
import re
import time
import uuid
from contextlib import suppress
from pathlib import Path

PREFIX = ".draft-"
_NAME = re.compile(rf"{re.escape(PREFIX)}(?:([0-9a-f]{{12}})-(\d{{1,9}})-)?[0-9a-f]{{32}}")
# A writer on another machine cannot be asked. It counts as gone after so long without a write.
_SILENCE_S = 86400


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
