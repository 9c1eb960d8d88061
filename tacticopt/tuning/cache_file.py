"""A timing cache file that is shared with trtexec and Polygraphy."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tacticopt.core.errors import BackendError
from tacticopt.core.files import StrPath, check_output_file, user_path, write_atomically
from tacticopt.core.records.progress import Progress
from tacticopt.workers.group import WorkerGroup
from tacticopt.workers.job_specs import MergeJob
from tacticopt.workers.jobs import Jobs

_TIMEOUT_S = 120.0


class CacheFile:
    def __init__(self, path: StrPath, progress: Progress) -> None:
        self._path = user_path(path).absolute()
        self._progress = progress
        self._is_foreign = False
        check_output_file(self._path, f"--timing-cache {path}")

    def read(self, workers: WorkerGroup, scratch: Path) -> Path | None:
        """Return a copy of the cache to build on, if its timings are valid on this target."""
        with self._locked():
            copy = self._copy(scratch)
        return self._merged(workers, [copy], scratch) if copy else None

    def add(self, cache: Path, workers: WorkerGroup, scratch: Path) -> None:
        """Merge `cache` into the file. `cache` wins conflicts, so that later builds replay it."""
        if self._is_foreign:
            return
        # Lock the device first, so that no holder of the file lock waits for the device.
        with workers.first_device(), self._locked():
            copy = self._copy(scratch)
            if merged := self._merged(workers, [cache, copy], scratch) if copy else cache:
                write_atomically(self._path.resolve(), merged.read_bytes())

    def _copy(self, scratch: Path) -> Path | None:
        if not self._path.exists() or not self._path.stat().st_size:
            return None
        (copy := scratch / "given.cache").write_bytes(self._path.read_bytes())
        return copy

    def _merged(self, workers: WorkerGroup, caches: list[Path], scratch: Path) -> Path | None:
        try:
            workers.call(Jobs.merge, MergeJob(tuple(caches), scratch / "merged.cache"), _TIMEOUT_S)
        except BackendError as error:
            self._is_foreign = True
            self._progress.notice(f"{self._path} is neither used nor changed. {error.cause}")
            return None
        return scratch / "merged.cache"

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Lock with lockf, as trtexec and Polygraphy do. filelock's flock would not block them."""
        lock = self._path.with_name(f"{self._path.name}.lock")
        if sys.platform == "win32":
            from filelock import FileLock

            with FileLock(lock):
                yield
        else:
            import fcntl

            with lock.open("ab") as file:
                fcntl.lockf(file, fcntl.LOCK_EX)
                yield
