"""The Ray actor on a node: a local executor and its workers, on copies of each job's files.

The driver is the process that runs the search. Every path in the actor's arguments and results is a
path on the driver's machine.
"""

import dataclasses
import math
import os
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path, PurePath
from typing import Any

from filelock import Timeout

from tacticopt.backends.choice import BackendChoice, choose_backend
from tacticopt.backends.protocol import EngineFiles
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.version import __version__
from tacticopt.gpu.lock import device_lock
from tacticopt.workers.cluster.folders import agent_folder
from tacticopt.workers.executors import Facts, LocalExecutor
from tacticopt.workers.job_specs import JobSpec
from tacticopt.workers.jobs import JobInputs, find_job
from tacticopt.workers.processes import WorkerProcess

_PATIENCE_S = 0.5
_POLL_S = 0.005

# A file's size and modification time, to detect changes. None for a folder.
Stamp = tuple[int, int] | None

CHUNK_BYTES = 32 << 20


class Agent:
    """Runs jobs on one device. No method blocks for long, so the driver can always stop a job."""

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        self._root = self._cleanup.enter_context(agent_folder())
        self._workers: dict[str, WorkerProcess] = {}
        self._waits: dict[str, Callable[[float], Any]] = {}
        # The files that are in sync with the driver's.
        self._shared: dict[Path, Stamp] = {}
        self._lock = ExitStack()

    def version(self) -> str:
        return __version__

    def open(self, backend: str, cuda: str | None) -> Facts:
        # Ray shows an actor only the GPU that it was given.
        self._executor = LocalExecutor(BackendChoice(choose_backend(backend), 0, cuda))
        return self._executor.facts

    def ask(self, question: str, *arguments: object) -> Any:
        return getattr(self._executor, question)(*arguments)

    def try_lock(self) -> bool:
        try:
            self._lock.enter_context(device_lock(self._executor.device_id).acquire(timeout=0))
        except Timeout:
            return False
        return True

    def unlock(self) -> None:
        self._lock.close()

    def start(self, worker: str, job_inputs: JobInputs, job: str, argument: object) -> None:
        if worker not in self._workers:
            own = relocated(job_inputs, self._here)
            self._workers[worker] = self._executor.worker(own, self._root / f"{worker}.log")
        submit = self._workers[worker].submit
        self._waits[worker] = submit(find_job(job), relocated(argument, self._here))

    def finish(self, worker: str) -> list[Any]:
        """Poll a job: return `[result]`, or `[]` while the job is still running."""
        deadline = time.monotonic() + _PATIENCE_S
        while not self._workers[worker].has_answer:
            if time.monotonic() > deadline:
                return []
            time.sleep(_POLL_S)
        return [self._waits.pop(worker)(math.inf)]

    def phase(self, worker: str) -> str:
        return self._workers[worker].phase if worker in self._workers else ""

    def stop(self, worker: str) -> None:
        if process := self._workers.pop(worker, None):
            process.stop()

    def make_folder(self, path: Path) -> None:
        self._here(path).mkdir(parents=True, exist_ok=True)

    def write(self, path: Path, offset: int, data: bytes) -> None:
        copy = self._here(path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with copy.open("ab" if offset else "wb") as file:
            file.write(data)
        self._shared[copy] = stamp_of(copy)

    def news(self, places: list[Path]) -> dict[Path, int]:
        """The sizes of the files in `places` that are new or changed since the last sync."""
        sizes = {}
        for place in places:
            copy = self._here(place)
            for file in copy.iterdir() if copy.is_dir() else [copy]:
                if self._shared.get(file) != (stamp := stamp_of(file)):
                    self._shared[file] = stamp
                    sizes[place if file == copy else place / file.name] = file.stat().st_size
        return sizes

    def read(self, path: Path, offset: int) -> bytes:
        with self._here(path).open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)

    def remove(self, paths: list[Path]) -> None:
        for copy in map(self._here, paths):
            self._shared.pop(copy, None)
            if copy.is_dir():
                shutil.rmtree(copy)
            else:
                copy.unlink(missing_ok=True)

    def close(self) -> None:
        for worker in list(self._workers):
            self.stop(worker)
        self.unlock()
        self._cleanup.close()

    def _here(self, path: Path) -> Path:
        return self._root.joinpath("files", *PurePath(os.path.normpath(path)).parts[1:])


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return None if path.is_dir() else (status.st_size, status.st_mtime_ns)


def files_to_send(job: JobSpec, job_inputs: JobInputs) -> list[Path]:
    """The files and folders that a job needs on its node. Some may not exist yet."""
    source = job_inputs.source
    shared = [source.scratch, job_inputs.inputs, job_inputs.timing_inputs]
    return [*shared, *map(Path, source.plugins), *job.reads(source)]


def relocated(value: Any, move: Callable[[Path], Path]) -> Any:
    if isinstance(value, Path):
        return move(value)
    if isinstance(value, dict):
        return {key: relocated(item, move) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(relocated(item, move) for item in value)
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    fields = {f.name: relocated(getattr(value, f.name), move) for f in dataclasses.fields(value)}
    if isinstance(value, EngineFiles | BuildInput):
        fields["plugins"] = tuple(str(move(Path(plugin))) for plugin in value.plugins)
    return dataclasses.replace(value, **fields)
