"""The driver's handle on a worker process, which may crash or hang at any time."""

import errno
import json
import os
import queue
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar, get_type_hints

from tacticopt.core import errors
from tacticopt.core.children import Child, how_it_ended, with_last_words
from tacticopt.core.errors import BackendError, disk_errors
from tacticopt.core.records.progress import BUILD_WATCHER
from tacticopt.core.serial import from_json, to_json
from tacticopt.core.verbose import is_verbose, print_log
from tacticopt.gpu import lock
from tacticopt.workers.job_specs import BuildJob, JobSpec
from tacticopt.workers.jobs import Jobs, Setup
from tacticopt.workers.turns import IN_TURN

A = TypeVar("A", bound=JobSpec)
R = TypeVar("R")

_POLL_S = 0.2
# A write that ran out of space leaves less than this.
_FULL_BYTES = 256 << 10


class WorkerTimeoutError(BackendError):
    """A job was still running at its deadline."""

    def __init__(self) -> None:
        super().__init__(
            "The worker hung and was stopped.", "If it only needs longer, raise --trial-timeout."
        )


def build_reporter(job: JobSpec, phase: Callable[[], str]) -> Callable[[], None]:
    """A function to call while the job is awaited. It tells the watcher how a build is doing."""
    if not isinstance(job, BuildJob):
        return lambda: None
    began = time.monotonic()

    def report() -> None:
        # That a build has the device is no phase of it.
        BUILD_WATCHER.get()(phase().removeprefix(IN_TURN), time.monotonic() - began)

    return report


class WorkerProcess:
    """Starts on its first job, and restarts after any failure, which may have corrupted CUDA."""

    def __init__(self, setup: Setup, log: Path) -> None:
        self._setup = setup
        self._log = log
        self._child: Child | None = None
        self._echo: _Echo | None = None
        self._answers: queue.Queue[str | None] = queue.Queue()
        self.phase = ""
        self.sit_out: Callable[[], float] = lambda: 0.0

    @property
    def has_answer(self) -> bool:
        return not self._answers.empty()

    def submit(self, job: Callable[[Jobs, A], R], argument: A) -> Callable[[float], R]:
        if self._child is None or self._child.process.poll() is not None:
            self._start()
        self.phase, report = "", build_reporter(argument, lambda: self.phase)
        self._send({"job": job.__name__, "argument": to_json(argument)})
        result_type: type[R] = get_type_hints(job)["return"]
        return lambda deadline: from_json(result_type, self._receive(deadline, report))

    def stop(self) -> None:
        child, self._child = self._child, None
        if child:
            child.stop()
        echo, self._echo = self._echo, None
        if echo:
            echo.stop()

    def _start(self) -> None:
        self.stop()
        with self._log.open("wb") as log:
            self._child = Child(
                "tacticopt.workers.worker",
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                encoding="utf-8",
                cwd=self._log.parent,
            )
        self._echo = _Echo(self._log) if is_verbose() else None
        self._answers = queue.Queue()
        pipe = (self._child.process.stdout, self._answers)
        threading.Thread(target=self._forward, args=pipe, daemon=True).start()
        self._send(to_json(self._setup))

    def _forward(self, pipe: IO[str], answers: queue.Queue[str | None]) -> None:
        with pipe:
            for line in filter(lambda line: line.endswith("\n"), pipe):
                if line.startswith('"'):
                    self.phase = json.loads(line)
                else:
                    answers.put(line)
        if answers is self._answers:
            self.phase = ""
        answers.put(None)

    def _send(self, message: object) -> None:
        assert self._child
        # A dead worker is detected when its answer is awaited.
        with suppress(OSError):
            print(json.dumps(message), file=self._child.process.stdin, flush=True)

    def _receive(self, deadline: float, report: Callable[[], None]) -> Any:
        # Short waits, since on Windows Ctrl-C cannot interrupt a long wait.
        poll_s = lock.POLL_S if self._setup.job_inputs.takes_turns else _POLL_S
        while True:
            try:
                line = self._answers.get(timeout=min(poll_s, max(0, deadline - time.monotonic())))
                break
            except queue.Empty:
                deadline += self.sit_out()
                if time.monotonic() >= deadline:
                    self.stop()
                    raise WorkerTimeoutError from None
            report()
        answer = json.loads(line) if line else self._last_answer()
        if "error" in answer:
            self.stop()
            self._blame_a_full_disk()
            raise getattr(errors, answer["error"], BackendError)(answer["cause"], answer["cure"])
        return answer["result"]

    def _last_answer(self) -> dict[str, str]:
        assert self._child
        how = how_it_ended(self._child.process.wait())
        cause = with_last_words(f"The worker {how}", self._log.read_text(errors="replace"))
        return {"error": "BackendError", "cause": cause, "cure": ""}

    def _blame_a_full_disk(self) -> None:
        """Raise a disk error if the disk is full, so that the candidate is not blamed.

        Free space is checked directly, since each native library words this error differently.
        """
        with disk_errors():
            usage = shutil.disk_usage(self._log.parent)
            # Some network file systems report nothing but zeros.
            if usage.total and usage.free < _FULL_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._log.parent))


class _Echo:
    """Copies a worker's log to stderr as it grows. The file stays, for a crash's last words."""

    def __init__(self, log: Path) -> None:
        self._stopped = threading.Event()
        file = log.open(encoding="utf-8", errors="replace")
        self._thread = threading.Thread(target=self._follow, args=(file,), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _follow(self, file: IO[str]) -> None:
        rest, is_last = "", False
        with file:
            while not is_last:
                is_last = self._stopped.wait(_POLL_S)
                lines, _, rest = (rest + file.read() + "\n" * is_last).rpartition("\n")
                if lines.strip():
                    # ONNX Runtime colours its lines.
                    print_log(re.sub(r"\x1b\[[\d;]*m", "", lines))
