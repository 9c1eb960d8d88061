"""Agents that die on a healthy node. They are real, and a stand-in for Ray calls them in place."""

import signal
import tempfile
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest

from tacticopt import MachineError
from tacticopt.backends.cpu.builder import CpuBuilder
from tacticopt.gpu.lock import device_lock
from tacticopt.workers.cluster.agent import Agent
from tacticopt.workers.cluster.folders import agent_folder
from tacticopt.workers.executors import DevicePool, ExecutorLostError
from tacticopt.workers.group import WorkerGroup
from tacticopt.workers.job_specs import InspectJob
from tacticopt.workers.jobs import JobInputs, Jobs
from tests.backends.sources import source_of
from tests.conftest import run_python, skip_outside_ci

OUT_OF_MEMORY = "Task was killed due to the node running low on memory.\n\tactor_id: 0123"


@pytest.fixture
def temp(tmp_path, monkeypatch):
    (folder := tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def connection():
    try:
        from tacticopt.workers.cluster import connection
    except ImportError:
        skip_outside_ci("needs Ray")
    return connection


@pytest.fixture
def node(connection, temp, monkeypatch):
    """An executor, its agents so far, and the methods in which the next calls kill their agent."""
    agents, fatal = [], []

    class Actor:
        def __init__(self):
            self.agent, self.is_dead = Agent(), False
            agents.append(self)

        def __getattr__(self, method):
            return SimpleNamespace(remote=lambda *given: partial(self.call, method, *given))

        def call(self, method, *given):
            if fatal[:1] == [method]:
                self.die(fatal.pop(0))
            if self.is_dead:
                raise connection.RayError(OUT_OF_MEMORY)
            return getattr(self.agent, method)(*given)

        def die(self, *_):
            self.is_dead = True
            self.agent.close()

    ray = SimpleNamespace(get=lambda call, timeout: call(), kill=Actor.die)
    monkeypatch.setattr(connection, "ray", ray)
    executor = connection.RayExecutor(Actor, "node-1")
    executor.open("cpu", None)
    yield SimpleNamespace(executor=executor, agents=agents, fatal=fatal)
    executor.close()


def test_a_new_agent_gets_the_files_and_the_lock_and_does_the_job(node, model, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    source = source_of(model("plain"), CpuBuilder(1), scratch)
    inputs = JobInputs(source, scratch / "in.npz", scratch / "timing.npz")
    workers = WorkerGroup(DevicePool([node.executor]), inputs, tmp_path, nullcontext)
    with workers.first_device():
        beside = workers.worker(1).submit(Jobs.inspect, InspectJob())
        node.fatal.append("finish")
        assert workers.call(Jobs.inspect, InspectJob(), 600) == ()
        assert len(node.agents) == 2
        with pytest.raises(ExecutorLostError, match=r"node-1 was lost.*low on memory\.$"):
            beside(0)
        with pytest.raises(TimeoutError):
            device_lock(node.agents[1].agent._executor.device_id).acquire(timeout=0)


def test_a_device_whose_agents_keep_dying_is_given_up_with_rays_reason(node):
    pool = DevicePool([node.executor])
    node.fatal += ["ask"] * 9
    with pytest.raises(MachineError, match=r"Every machine.*low on memory"):
        pool.ask(lambda executor: executor.environment())
    assert len(node.agents) == 3


def test_a_node_that_starts_no_agent_is_lost(node):
    node.fatal += ["ask", "open"]
    with pytest.raises(ExecutorLostError):
        node.executor.environment()
    assert node.executor.is_lost


def test_a_killed_agents_files_go_with_the_next_agent_and_a_living_ones_stay(temp):
    dying = (
        "import os\nfrom tacticopt.workers.cluster.folders import agent_folder\n"
        "with agent_folder() as folder:\n    (folder / 'inputs.npz').touch()\n    os._exit(0)"
    )
    with agent_folder() as living:
        run_python("-c", dying, TMPDIR=str(temp))
        assert living.is_dir()
        (left,) = temp.glob("*/inputs.npz")
        with agent_folder():
            assert (left.exists(), living.is_dir()) == (False, True)
    assert list(temp.iterdir()) == []


def test_joining_leaves_our_handler_of_sigterm(connection, monkeypatch):
    ours = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(
        connection.ray, "init", lambda *_, **__: signal.signal(signal.SIGTERM, print)
    )
    connection._join("auto")
    assert signal.signal(signal.SIGTERM, ours) == ours


def test_a_client_address_without_the_client_has_its_cure(connection, monkeypatch):
    monkeypatch.setattr(connection, "find_spec", lambda name: None)
    with pytest.raises(MachineError) as raised:
        connection._join("ray://127.0.0.1:10001")
    assert "ray[client]" in raised.value.cure
