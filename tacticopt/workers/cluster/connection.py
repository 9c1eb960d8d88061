"""Joining a cluster, and the driver's handle on each device's agent, whose node may be lost."""

import logging
import signal
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from textwrap import shorten
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tacticopt.core.errors import BackendError, InputError, MachineError, TacticoptError
from tacticopt.core.records.knobs import Capabilities, Settings
from tacticopt.core.records.record import Environment
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import ModelInfo
from tacticopt.core.verbose import VARIABLE, is_verbose
from tacticopt.core.version import __version__
from tacticopt.gpu.lock import WhileWaiting
from tacticopt.workers.cluster.agent import CHUNK_BYTES, Agent, Stamp, files_to_send, stamp_of
from tacticopt.workers.executors import ExecutorLostError, Facts
from tacticopt.workers.job_specs import JobSpec
from tacticopt.workers.jobs import JobInputs, Jobs
from tacticopt.workers.processes import WorkerTimeoutError, build_reporter

A = TypeVar("A", bound=JobSpec)
R = TypeVar("R")

# An agent answers within a second, so one that is silent for this long is gone.
_SILENCE_S = 120.0
_LOCK_POLL_S = 0.5

_CONNECTING_S = 10.0
_STARTING_S = 60.0
# With no finished job between them. A baseline that kills its agent is tried twice.
_RESTARTS_IN_A_ROW = 2


class RayExecutor:
    facts: Facts

    def __init__(self, new_agent: Callable[[], Any], node: str) -> None:
        self.node = node
        self.is_lost = False
        # Why the latest agent died, and how many have.
        self.last_loss, self.losses = "", 0
        self._new_agent = new_agent
        self._agent = new_agent()
        self.greeting = self._agent.version.remote()
        self._opened_with: tuple[str, str | None] | None = None
        self._restarts_left = 0
        self._is_held = False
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
        except RayError as error:
            self.last_loss, self.losses = _reason(error), self.losses + 1
            self.is_lost = not self._restart()
        raise self.lost_error()

    def lost_error(self) -> ExecutorLostError:
        cause = f"The worker on the node {self.node} was lost. {self.last_loss}"
        return ExecutorLostError(cause.strip())

    def open(self, backend: str, cuda: str | None) -> None:
        self.facts = self.call("open", backend, cuda)
        self._opened_with = backend, cuda
        self.note_progress()

    def note_progress(self) -> None:
        self._restarts_left = _RESTARTS_IN_A_ROW

    def worker(self, job_inputs: JobInputs, log: Path) -> "RemoteWorker":
        return RemoteWorker(self, job_inputs)

    @contextmanager
    def hold(self, while_waiting: WhileWaiting) -> Iterator[None]:
        if not self._try_lock():
            with while_waiting():
                while not self._try_lock():
                    time.sleep(_LOCK_POLL_S)
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
            with suppress(ExecutorLostError):
                self.call("unlock")

    def offer(self, model: ModelInfo, request: Request) -> Capabilities:
        return cast(Capabilities, self.call("ask", "offer", model, request))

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
        # An agent that has died unseen is replaced, which removes its files.
        with suppress(TacticoptError):
            self.call("version")
        self._restarts_left = 0
        with suppress(TacticoptError):
            self.call("close")
        self.dismiss()

    def dismiss(self) -> None:
        self.is_lost = True
        ray.kill(self._agent)

    def _try_lock(self) -> bool:
        """True also for a lost device, on which the next job fails anyway."""
        try:
            return bool(self.call("try_lock"))
        except ExecutorLostError:
            return self.is_lost

    def _restart(self) -> bool:
        """Replace the agent. Ray kills one whose node runs out of memory, and starts no other."""
        if not (self._restarts_left and self._opened_with):
            return False
        self._restarts_left -= 1
        self._shared = {}
        deadline = time.monotonic() + _STARTING_S
        # On a node that is gone, the first call fails.
        with suppress(RayError):
            ray.kill(self._agent)
            self._agent = agent = self._new_agent()
            facts = ray.get(agent.open.remote(*self._opened_with), timeout=_STARTING_S)
            while self._is_held and not ray.get(agent.try_lock.remote(), timeout=_SILENCE_S):
                if time.monotonic() > deadline:
                    return False
                time.sleep(_LOCK_POLL_S)
            # Ray may give it another of the node's GPUs, whose times would not compare.
            return bool(facts == self.facts)
        return False


class RemoteWorker:
    def __init__(self, executor: RayExecutor, job_inputs: JobInputs) -> None:
        self._executor = executor
        self._job_inputs = job_inputs
        self._name = uuid.uuid4().hex
        self.sit_out: Callable[[], float] = lambda: 0.0

    @property
    def phase(self) -> str:
        with suppress(ExecutorLostError):
            return cast(str, self._executor.call("phase", self._name))
        return ""

    def submit(self, job: Callable[[Jobs, A], R], argument: A) -> Callable[[float], R]:
        executor, failure, losses = self._executor, None, self._executor.losses
        report = build_reporter(argument, lambda: self.phase)
        try:
            executor.send(files_to_send(argument, self._job_inputs))
            executor.call("start", self._name, self._job_inputs, job.__name__, argument)
        except BackendError as error:
            # Raise it when the result is awaited, where callers handle a job's failures.
            failure = error

        def poll() -> Any:
            # A new agent knows nothing of this job.
            if executor.losses != losses:
                raise executor.lost_error()
            return executor.call("finish", self._name)

        def result(deadline: float) -> R:
            if failure:
                raise failure
            while not (answer := poll()):
                deadline += self.sit_out()
                if time.monotonic() >= deadline:
                    self.stop()
                    raise WorkerTimeoutError
                report()
            executor.fetch(list(argument.writes()))
            executor.note_progress()
            return cast(R, answer[0])

        return result

    def stop(self) -> None:
        with suppress(ExecutorLostError):
            self._executor.call("stop", self._name)


@contextmanager
def cluster_executors(
    address: str, backend: str, cuda: str | None, notify: Callable[[str], None]
) -> Iterator[list[RayExecutor]]:
    """Yield an executor for each GPU, or for each node on the CPU back end."""
    with ExitStack() as joined:
        if not ray.is_initialized():
            _join(address)
            joined.callback(ray.shutdown)
        executors = list(_start_agents(on_gpus=backend != "cpu"))
        if not executors:
            raise MachineError(
                f"The cluster at {address} has no {'cores' if backend == 'cpu' else 'GPUs'}.",
                "`ray status` shows what it has. To use its processors, add --backend cpu.",
            )
        greetings = [executor.greeting for executor in executors]
        for executor in executors:
            joined.callback(executor.close)
        ready, _ = ray.wait(greetings, num_returns=len(greetings), timeout=_STARTING_S)
        problems = []
        for executor, greeting in zip(executors, greetings, strict=True):
            if problem := _open(executor, backend, cuda) if greeting in ready else "It is busy.":
                problems.append(f"A device on {executor.node} is left out. {problem}")
                executor.dismiss()
        if len(problems) == len(executors):
            raise MachineError("No device of the cluster can be used.", "\n".join(problems))
        for problem in problems:
            notify(problem)
        yield [executor for executor in executors if not executor.is_lost]


def _join(address: str) -> None:
    if address.startswith("ray://") and not find_spec("grpc"):
        raise MachineError("A ray:// address needs Ray's client.", "Run: pip install 'ray[client]'")
    try:
        if address != "auto":
            _knock(address)
        with _keeping_sigterm():
            ray.init(address, log_to_driver=is_verbose(), logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError) as error:
        raise MachineError(
            f"The Ray cluster at {address} cannot be joined: {error}",
            "Check it with `ray status`. From outside the cluster, give a ray:// address.",
        ) from error


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray sets a handler of its own, which prints a native stack and exits with status 15."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _reason(error: RayError) -> str:
    """Ray's message, without its indented lines of ids."""
    lines = (line for line in str(error).splitlines() if not line.startswith("\t"))
    return f"Ray says: {shorten(' '.join(lines), 400, placeholder=' ...')}"


def _knock(address: str) -> None:
    """Fail fast if the port is closed, since Ray itself retries for minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    try:
        place = parts.hostname, parts.port
    except ValueError:
        place = None, None
    if None in place:
        raise InputError(
            f"{address!r} is not a cluster's address.", "Give HOST:PORT, ray://HOST:PORT or auto."
        )
    socket.create_connection((place[0], place[1] or 0), _CONNECTING_S).close()


def _start_agents(on_gpus: bool) -> Iterator[RayExecutor]:
    actor: Any = ray.remote(Agent)
    logged = {"runtime_env": {"env_vars": {VARIABLE: "1"}}} if is_verbose() else {}
    for node in ray.nodes():
        gpus, cores = (node["Resources"].get(kind, 0) for kind in ("GPU", "CPU"))
        # A CPU agent reserves all of its node's cores, so that no other task disturbs timing.
        wishes = {"num_gpus": 1, "num_cpus": 0} if on_gpus else {"num_cpus": cores}
        place = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        for _ in range(int(gpus if on_gpus else bool(cores)) if node["Alive"] else 0):
            placed = actor.options(scheduling_strategy=place, **wishes, **logged)
            yield RayExecutor(placed.remote, node["NodeManagerHostname"])


def _open(executor: RayExecutor, backend: str, cuda: str | None) -> str | None:
    """Open an agent's device. Returns the reason why it cannot be used, or None."""
    try:
        if (version := executor.call("version")) != __version__:
            return f"It has tacticopt {version}; install {__version__} there."
        executor.open(backend, cuda)
    except TacticoptError as error:
        return (
            "Its agent did not start; is tacticopt installed?" if executor.is_lost else str(error)
        )
    if executor.facts.target.backend == "cpu" != backend:
        return "Ray lists a GPU there, but the machine has none."
    return None
