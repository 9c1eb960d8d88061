"""Joining a cluster, and starting an agent for each of its free devices."""

import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tacticopt.core.errors import InputError, MachineError, TacticoptError
from tacticopt.core.verbose import VARIABLE, is_verbose
from tacticopt.core.version import __version__
from tacticopt.workers.cluster.agent import Agent
from tacticopt.workers.cluster.executor import RayExecutor

_CONNECTING_S = 10.0
_STARTING_S = 60.0


@contextmanager
def cluster_executors(
    address: str, backend: str, cuda: str | None, notify: Callable[[str], None]
) -> Iterator[list[RayExecutor]]:
    """Yield an executor for each GPU, or for each node on the CPU back end."""
    with ExitStack() as joined:
        if not ray.is_initialized():
            _join(address)
            joined.callback(ray.shutdown)
        agents = list(_start_agents(on_gpus=backend != "cpu"))
        if not agents:
            raise MachineError(
                f"The cluster at {address} has no {'cores' if backend == 'cpu' else 'GPUs'}.",
                "`ray status` shows what it has. To use its processors, add --backend cpu.",
            )
        greetings = [agent.version.remote() for agent, _ in agents]
        executors = [RayExecutor(*each) for each in agents]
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
    try:
        if address != "auto":
            _knock(address)
        ray.init(address, log_to_driver=is_verbose(), logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError) as error:
        raise MachineError(
            f"The Ray cluster at {address} cannot be joined: {error}",
            "Check it with `ray status`. From outside the cluster, give a ray:// address.",
        ) from error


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


def _start_agents(on_gpus: bool) -> Iterator[tuple[Any, str]]:
    actor: Any = ray.remote(Agent)
    logged = {"runtime_env": {"env_vars": {VARIABLE: "1"}}} if is_verbose() else {}
    for node in ray.nodes():
        gpus, cores = (node["Resources"].get(kind, 0) for kind in ("GPU", "CPU"))
        # A CPU agent reserves all of its node's cores, so that no other task disturbs timing.
        wishes = {"num_gpus": 1, "num_cpus": 0} if on_gpus else {"num_cpus": cores}
        place = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        for _ in range(int(gpus if on_gpus else bool(cores)) if node["Alive"] else 0):
            agent = actor.options(scheduling_strategy=place, **wishes, **logged).remote()
            yield agent, node["NodeManagerHostname"]


def _open(executor: RayExecutor, backend: str, cuda: str | None) -> str | None:
    """Open an agent's device. Returns the reason why it cannot be used, or None."""
    try:
        if (version := executor.call("version")) != __version__:
            return f"It has tacticopt {version}; install {__version__} there."
        executor.facts = executor.call("open", backend, cuda)
    except TacticoptError as error:
        return (
            "Its agent did not start; is tacticopt installed?" if executor.is_lost else str(error)
        )
    if executor.facts.target.backend == "cpu" != backend:
        return "Ray lists a GPU there, but the machine has none."
    return None
