"""The driver's handle on an agent, whose node may be lost at any time."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import ray
from ray.exceptions import RayError, RayTaskError

from tacticopt.core.errors import BackendError, TacticoptError
from tacticopt.core.records.knobs import Offer, Settings
from tacticopt.core.records.record import Environment
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import ModelInfo
from tacticopt.gpu.lock import WhileWaiting
from tacticopt.workers.cluster.paths import CHUNK_BYTES, Stamp, files_to_send, stamp_of
from tacticopt.workers.executors import ExecutorLostError, Facts
from tacticopt.workers.job_specs import JobSpec
from tacticopt.workers.jobs import JobInputs, Jobs
from tacticopt.workers.processes import WorkerTimeoutError, build_reporter

A = TypeVar("A", bound=JobSpec)
R = TypeVar("R")

# An agent answers within a second, so one that is silent for this long is gone.
_SILENCE_S = 120.0
_LOCK_POLL_S = 0.5


class RayExecutor:
    facts: Facts

    def __init__(self, agent: Any, node: str) -> None:
        self.node = node
        self.is_lost = False
        self._agent = agent
        # The files that the agent has a copy of.
        self._shared: dict[Path, Stamp] = {}

    def call(self, method: str, *arguments: object) -> Any:
        try:
            if not self.is_lost:
                return ray.get(getattr(self._agent, method).remote(*arguments), timeout=_SILENCE_S)
        except RayTaskError as error:
            cause = error.cause
            if isinstance(cause, TacticoptError):
                raise cause from None
            raise BackendError(f"The node {self.node} reports: {cause!r}") from error
        except RayError:
            self.is_lost = True
        raise ExecutorLostError(f"The worker on the node {self.node} was lost.")

    def worker(self, job_inputs: JobInputs, log: Path) -> "RemoteWorker":
        return RemoteWorker(self, job_inputs)

    @contextmanager
    def hold(self, while_waiting: WhileWaiting) -> Iterator[None]:
        with suppress(ExecutorLostError):
            if not self.call("try_lock"):
                with while_waiting():
                    while not self.call("try_lock"):
                        time.sleep(_LOCK_POLL_S)
        try:
            yield
        finally:
            with suppress(ExecutorLostError):
                self.call("unlock")

    def offer(self, model: ModelInfo, request: Request) -> Offer:
        return cast(Offer, self.call("ask", "offer", model, request))

    def reference_settings(self, model: ModelInfo) -> Settings:
        return cast(Settings, self.call("ask", "reference_settings", model))

    def environment(self) -> Environment:
        return cast(Environment, self.call("ask", "environment"))

    def send(self, paths: Iterable[Path]) -> None:
        if gone := [path for path in self._shared if not path.exists()]:
            self.call("remove", gone)
            self._shared = {path: s for path, s in self._shared.items() if path not in gone}
        for path in filter(Path.exists, paths):
            stamp = stamp_of(path)
            if path in self._shared and self._shared[path] == stamp:
                continue
            if stamp is None:
                self.call("make_folder", path)
            else:
                with path.open("rb") as file:
                    for offset in range(0, stamp[0] or 1, CHUNK_BYTES):
                        self.call("write", path, offset, file.read(CHUNK_BYTES))
            self._shared[path] = stamp

    def fetch(self, places: list[Path]) -> None:
        for path, size in self.call("news", places).items():
            with path.open("wb") as file:
                for offset in range(0, size, CHUNK_BYTES):
                    file.write(self.call("read", path, offset))
            self._shared[path] = stamp_of(path)

    def close(self) -> None:
        with suppress(TacticoptError):
            self.call("close")
        self.dismiss()

    def dismiss(self) -> None:
        self.is_lost = True
        ray.kill(self._agent)


class RemoteWorker:
    def __init__(self, executor: RayExecutor, job_inputs: JobInputs) -> None:
        self._executor = executor
        self._job_inputs = job_inputs
        self._name = uuid.uuid4().hex

    def submit(self, job: Callable[[Jobs, A], R], argument: A) -> Callable[[float], R]:
        executor, failure = self._executor, None
        report = build_reporter(argument, lambda: executor.call("phase", self._name))
        try:
            executor.send(files_to_send(argument, self._job_inputs))
            executor.call("start", self._name, self._job_inputs, job.__name__, argument)
        except BackendError as error:
            # Raise it when the result is awaited, where callers handle a job's failures.
            failure = error

        def result(deadline: float) -> R:
            if failure:
                raise failure
            while not (answer := executor.call("finish", self._name)):
                if time.monotonic() >= deadline:
                    self.stop()
                    raise WorkerTimeoutError
                report()
            executor.fetch(list(argument.writes()))
            return cast(R, answer[0])

        return result

    def stop(self) -> None:
        with suppress(ExecutorLostError):
            self._executor.call("stop", self._name)
