"""An agent's folder on its node. It holds the user's model and inputs, so none may stay behind.

Ray kills an agent with its driver, and gives it no time to clean up. So each folder has a lock
beside it, and a new agent removes the folders whose locks are free.
"""

import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PREFIX = "tacticopt-agent-"


@contextmanager
def agent_folder() -> Iterator[Path]:
    temp = Path(tempfile.gettempdir())
    for folder in filter(Path.is_dir, temp.glob(f"{_PREFIX}*")):
        # A folder that is in use, or another user's, raises.
        with suppress(OSError), _removed_afterwards(folder):
            pass
    with _removed_afterwards(folder := temp / f"{_PREFIX}{uuid.uuid4().hex}"):
        folder.mkdir(0o700)
        yield folder


@contextmanager
def _removed_afterwards(folder: Path) -> Iterator[None]:
    lock = FileLock(folder.with_suffix(".lock"), mode=0o600, thread_local=False)
    lock.acquire(timeout=0)
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink()
