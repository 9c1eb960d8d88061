"""Scratch folders on the store's disk, for work that belongs to no key. Each has its own lock."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import Timeout

from tacticopt.store.store import Store

Purpose = Literal["import", "judging"]


@contextmanager
def scratch_folder(store: Store, purpose: Purpose) -> Iterator[Path]:
    """A new folder that is deleted afterwards. Those of killed processes are deleted first."""
    for folder in store.root.glob(f".{purpose}-*"):
        with suppress(Timeout), _clearing(store, folder):
            pass
    with _clearing(store, store.root / f".{purpose}-{uuid.uuid4().hex}") as folder:
        folder.mkdir()
        yield folder


@contextmanager
def _clearing(store: Store, folder: Path) -> Iterator[Path]:
    lock = store.lock(folder.name)
    lock.acquire(timeout=0)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink()
