"""Executors and device pools. An executor runs workers on one device; a pool has one target."""

import platform
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from tacticopt.backends.protocol import Backend
from tacticopt.core.errors import BackendError, MachineError
from tacticopt.core.records.knobs import Capabilities, Settings
from tacticopt.core.records.record import Environment
from tacticopt.core.records.request import Request, Target
from tacticopt.core.records.tensors import ModelInfo
from tacticopt.gpu.lock import WhileWaiting, holding_device

# A cached search asks a pool for its offer, and starts no worker.
if TYPE_CHECKING:
    from tacticopt.workers.job_specs import JobSpec
    from tacticopt.workers.jobs import JobInputs, Jobs
    from tacticopt.workers.processes import WorkerProcess

A = TypeVar("A", bound="JobSpec")
R = TypeVar("R")


class ExecutorLostError(BackendError):
    """A worker is gone with its agent. So is its machine, if the executor says that it is lost."""


@dataclass(frozen=True)
class Facts:
    """The facts that the driver process needs about a device, which it may never open itself."""

    target: Target
    # Identifies the machine and the device. Executors with the same identity share a lock.
    identity: str
    engine_file: str
    cache_file: str | None
    idles_quietly: bool

    @property
    def is_host(self) -> bool:
        """Whether the device is the processor, so that any work disturbs another's timing."""
        return self.target.backend == "cpu"

    @property
    def builds_on_host(self) -> bool:
        """Whether building and loading an engine leave the device to others."""
        return self.target.backend == "tensorrt-rtx"


class Worker(Protocol):
    # Blocks while the job waits for its turn on the device. Returns the seconds, by which the
    # job's deadline moves.
    sit_out: Callable[[], float]

    @property
    def phase(self) -> str:
        """Of the running job, if it names one."""

    def submit(self, job: Callable[["Jobs", A], R], argument: A) -> Callable[[float], R]:
        """Start a job, and return a function that waits for its result until a deadline."""

    def stop(self) -> None: ...


class Executor(Protocol):
    facts: Facts
    is_lost: bool
    # The reason, if one is known.
    last_loss: str

    def worker(self, job_inputs: "JobInputs", log: Path) -> Worker: ...

    def hold(self, while_waiting: WhileWaiting) -> AbstractContextManager[None]:
        """Take the device's lock on its own machine."""

    def offer(self, model: ModelInfo, request: Request) -> Capabilities: ...

    def reference_settings(self, model: ModelInfo) -> Settings: ...

    def environment(self) -> Environment: ...


class LocalExecutor:
    is_lost = False
    last_loss = ""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._runtime = runtime = backend.runtime()
        self._builder = backend.builder(runtime)
        self.device_id = runtime.device_id
        self.facts = Facts(
            runtime.target,
            f"{platform.node()} {runtime.device_id}",
            runtime.engine_file,
            runtime.cache_file,
            runtime.idles_quietly,
        )

    def worker(self, job_inputs: "JobInputs", log: Path) -> "WorkerProcess":
        from tacticopt.workers.jobs import Setup
        from tacticopt.workers.processes import WorkerProcess

        return WorkerProcess(Setup.of(self._backend, job_inputs), log)

    def hold(self, while_waiting: WhileWaiting) -> AbstractContextManager[None]:
        return holding_device(self.device_id, while_waiting)

    def offer(self, model: ModelInfo, request: Request) -> Capabilities:
        return self._builder.offer(model, request)

    def reference_settings(self, model: ModelInfo) -> Settings:
        return self._builder.reference_settings(model)

    def environment(self) -> Environment:
        return self._runtime.environment()


class DevicePool:
    """Executors with the same target, so an engine built on any of them runs on all."""

    def __init__(self, executors: Sequence[Executor]) -> None:
        self._executors = executors
        self.facts = executors[0].facts
        self.target = self.facts.target

    @property
    def executors(self) -> list[Executor]:
        """The executors not yet lost. The first does all timing, as no two GPUs are quite alike."""
        if left := [executor for executor in self._executors if not executor.is_lost]:
            return left
        raise MachineError(
            f"Every machine with {self.target} was lost. {self._executors[-1].last_loss}".strip(),
            "Finished trials are kept. Mend the cluster, and run the command again.",
        )

    def ask(self, question: Callable[[Executor], R]) -> R:
        """Call `question` on the first executor, again on its new agent, or else on the next."""
        while True:
            with suppress(ExecutorLostError):
                return question(self.executors[0])

    def offer(self, model: ModelInfo, request: Request) -> Capabilities:
        return self.ask(lambda executor: executor.offer(model, request))


def pools_of(executors: Iterable[Executor]) -> list[DevicePool]:
    by_target: dict[Target, list[Executor]] = {}
    for executor in executors:
        by_target.setdefault(executor.facts.target, []).append(executor)
    return [DevicePool(alike) for alike in by_target.values()]
