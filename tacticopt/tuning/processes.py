"""The driver's handle on a worker process, which may crash or hang at any time."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar, get_type_hints

import tacticopt
from tacticopt.core import errors
from tacticopt.core.errors import BackendError
from tacticopt.core.serial import from_json, to_json
from tacticopt.tuning.jobs import Jobs, Setup

A = TypeVar("A")
R = TypeVar("R")

_POLL_S = 0.2


class WorkerTimeoutError(BackendError):
    """A job was still running at its deadline."""

    def __init__(self) -> None:
        super().__init__(
            "The worker hung and was stopped.", "If it only needs longer, raise --trial-timeout."
        )


class WorkerProcess:
    """Starts on its first job, and again after any failure, which may have poisoned CUDA."""

    def __init__(self, setup: Setup, log: Path) -> None:
        self._setup = setup
        self._log = log
        self._process: subprocess.Popen[str] | None = None
        self._answers: queue.Queue[str | None] = queue.Queue()

    @property
    def has_answer(self) -> bool:
        return not self._answers.empty()

    def submit(self, job: Callable[[Jobs, A], R], argument: A) -> Callable[[float], R]:
        if self._process is None or self._process.poll() is not None:
            self._start()
        self._send({"job": job.__name__, "argument": to_json(argument)})
        result_type: type[R] = get_type_hints(job)["return"]
        return lambda deadline: from_json(result_type, self._receive(deadline))

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.wait()
            with suppress(OSError):
                assert process.stdin
                process.stdin.close()

    def _start(self) -> None:
        self.stop()
        # The worker must import what this process imported, wherever that came from.
        search_path = [*filter(None, sys.path), str(Path(tacticopt.__file__).parent.parent)]
        absolute = os.pathsep.join(str(Path(entry).absolute()) for entry in search_path)
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tacticopt.tuning.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                encoding="utf-8",
                env={"CUDA_MODULE_LOADING": "LAZY", **os.environ, "PYTHONPATH": absolute},
                # Not the user's folder, where `-m` would let a file shadow a library.
                cwd=self._log.parent,
            )
        self._answers = queue.Queue()
        pipe = (self._process.stdout, self._answers)
        threading.Thread(target=_forward, args=pipe, daemon=True).start()
        self._send(to_json(self._setup))

    def _send(self, message: object) -> None:
        assert self._process
        assert self._process.stdin
        # A worker that has died shows itself when its answer is awaited.
        with suppress(OSError):
            print(json.dumps(message), file=self._process.stdin, flush=True)

    def _receive(self, deadline: float) -> Any:
        while True:
            try:
                # In short waits, since on Windows a long one is deaf to Ctrl-C.
                line = self._answers.get(timeout=min(_POLL_S, max(0, deadline - time.monotonic())))
                break
            except queue.Empty:
                if time.monotonic() >= deadline:
                    self.stop()
                    raise WorkerTimeoutError from None
        if line is None:
            cause = self._cause_of_death()
            self.stop()
            raise BackendError(cause)
        answer = json.loads(line)
        if "error" in answer:
            self.stop()
            raise getattr(errors, answer["error"], BackendError)(answer["cause"], answer["cure"])
        return answer["result"]

    def _cause_of_death(self) -> str:
        assert self._process
        status = self._process.wait()
        how = f"exited with status {status}"
        if status < 0:
            name = next((s.name for s in signal.Signals if s == -status), f"signal {-status}")
            how = f"died of {name}" + (", likely out of memory" if name == "SIGKILL" else "")
        last_words = self._log.read_text(errors="replace").strip().splitlines()[-1:]
        return ". It last said: ".join([f"The worker {how}", *last_words]).rstrip(".") + "."


def _forward(pipe: IO[str], answers: queue.Queue[str | None]) -> None:
    with pipe:
        for line in pipe:
            if line.endswith("\n"):
                answers.put(line)
    answers.put(None)
