"""The device lock: one build or measurement at a time on a device, across users and stores."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from tacticopt.core.errors import InputError
from tacticopt.core.text import slug

WhileWaiting = Callable[[], AbstractContextManager[object]]

_SHARED_TEMP = Path("/tmp")
POLL_S = 0.02
# For the next in line alone. The device idles between two turns for about half of this.
_NEXT_POLL_S = 0.005


def locks_for_timing_alone() -> bool:
    """Whether the user lets builds that need no device run without its lock."""
    if (value := os.environ.get("TACTICOPT_LOCK", "")) not in ("", "timing"):
        raise InputError(
            f"TACTICOPT_LOCK cannot be {value!r}.",
            "Set it to `timing`, or unset it to hold the device's lock during builds too.",
        )
    return bool(value)


@contextmanager
def holding(lock: BaseFileLock, while_waiting: WhileWaiting) -> Iterator[None]:
    """Take a lock; if someone has it, wait inside the given context."""
    try:
        lock.acquire(timeout=0)
    except Timeout:
        with while_waiting():
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def holding_device(identity: str, while_waiting: WhileWaiting) -> Iterator[None]:
    """The next in line holds a turnstile, so whoever has just had the device cannot jump in."""
    lock, turnstile = device_lock(identity), device_lock(identity, "next")
    try:
        with turnstile.acquire(timeout=0):
            lock.acquire(timeout=0)
    except Timeout:
        with while_waiting(), turnstile.acquire(poll_interval=POLL_S):
            lock.acquire(poll_interval=_NEXT_POLL_S)
    try:
        yield
    finally:
        lock.release()


def device_lock(identity: str, suffix: str = "lock") -> BaseFileLock:
    # Not TMPDIR where there is a /tmp: schedulers give each job its own.
    temp = _SHARED_TEMP if os.name == "posix" and _SHARED_TEMP.is_dir() else tempfile.gettempdir()
    folder = Path(os.environ.get("TACTICOPT_LOCK_DIR") or Path(temp, "tacticopt-locks"))
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o777)
    return FileLock(folder / f"{slug(identity)}.{suffix}", mode=0o666)
