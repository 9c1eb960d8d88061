"""Real workers that really crash and hang."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from tacticopt import MachineError, NoAccurateEngineError
from tacticopt.gpu.lock import device_lock
from tests.conftest import python_environment
from tests.fakes.noisy import gpu_uuid
from tests.searching import Recorder
from tests.tuning.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("segfault", "SIGSEGV"),
        ("killed", "out of memory"),
        ("memory", "out of memory"),
        ("refusal", "any implementation for node conv1"),
    ],
)
def test_a_failed_build_costs_one_trial(noisy, search, fault, words):
    trials = search(noisy(faults={"3": fault}), trials=4).record.trials
    assert [trial.status for trial in trials] == ["passed", "passed", "failed", "passed"]
    assert words in trials[2].failure


def test_a_hang_costs_one_trial(noisy, search, monkeypatch):
    # Only the round that hangs gets a short timeout, so a slow machine cannot fail the others.
    monkeypatch.setattr(
        "tacticopt.tuning.budget.Budget.timeout_s", lambda _, trials: 1 if len(trials) == 2 else 600
    )
    trials = search(noisy(faults={"3": "hang"}), trials=4).record.trials
    assert [trial.status for trial in trials] == ["passed", "passed", "failed", "passed"]
    assert "hung" in trials[2].failure


def test_a_build_that_outlasts_the_budget_is_cut_and_not_held_against_it(
    noisy, search, monkeypatch
):
    from tacticopt.tuning.evaluator import Evaluator

    evaluate = Evaluator.evaluate
    backend = noisy(faults={"3": "hang"})
    monkeypatch.setattr(
        Evaluator,
        "evaluate",
        lambda evaluator, proposals, space, study, seconds: evaluate(
            evaluator, proposals, space, study, 1 if len(backend.builds) == 2 else seconds
        ),
    )
    record = search(backend, budget=1000).record
    assert [trial.status for trial in record.trials] == ["passed", "passed"]
    assert record.effort.stopped_by == "budget"


def test_a_baseline_gets_a_second_try(noisy, search):
    result = search(noisy(faults={"1": "segfault"}), trials=2)
    assert set(result.record.outcome.baselines) == {"default", "expert"}


def test_when_every_build_fails_the_reason_is_given(noisy, search):
    with pytest.raises(NoAccurateEngineError, match="any implementation for node conv1"):
        search(noisy(faults={"all": "refusal"}), budget=1000)


def test_a_full_disk_stops_the_search_and_loses_nothing(noisy, search):
    backend = noisy(faults={"3": "disk"})
    with pytest.raises(MachineError, match="No space left"):
        search(backend, trials=3)
    assert [t.status for t in search(backend, trials=3).record.trials] == ["passed"] * 3
    assert len(backend.builds) == 4


@pytest.mark.parametrize("waiter", ["driver", "worker"])
def test_waiting_for_the_device_costs_no_budget(noisy, search, monkeypatch, waiter):
    backend, waiting = noisy(deterministic=waiter == "worker"), threading.Event()
    monkeypatch.setattr("tacticopt.workers.group._LONG_WAIT_S", 0.0)
    if waiter == "driver":
        monkeypatch.setattr("tacticopt.tuning.evaluator._LARGEST_BESIDE_BUILDS", 0)

    class Watcher(Recorder):
        def stage(self, message, spent_s=0.0, budget_s=None):
            if message.startswith("Waiting"):
                waiting.set()

    def occupy():
        with device_lock(gpu_uuid()):
            held.set()
            waiting.wait(60)
            time.sleep(0.2)
            assert not backend.builds
            backend.spend(5000)

    held = threading.Event()
    neighbour = threading.Thread(target=occupy)
    neighbour.start()
    held.wait()
    record = search(backend, budget=100, progress=Watcher()).record
    neighbour.join()
    assert waiting.is_set()
    assert record.effort.spent_s <= 100
    assert len(record.trials) >= 3


SCRIPT = """
import sys
from pathlib import Path
from tacticopt.store.store import Store
from tacticopt.tuning.budget import Budget, Limits
from tacticopt.tuning.lifecycle import Search, Task
from tacticopt.workers.executors import LocalExecutor, DevicePool
from tacticopt.request.resolve import Options
from tacticopt.core.records.progress import Progress
from tests.fakes.noisy import NoisyBackend

model, folder = sys.argv[1:]
backend = NoisyBackend(folder, faults={"3": "hang"})
budget = Budget(Limits(trials=4))
store, pool = Store(Path(folder, "store")), DevicePool([LocalExecutor(backend)])
Search(Task.of(Path(model), Options(), pool, store), pool, store, budget, Progress()).run()
"""


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return bool(state.stdout.strip()) and not state.stdout.strip().startswith("Z")


def test_a_killed_search_leaves_no_worker_and_resumes(noisy, search, model, tmp_path):
    backend = noisy()
    # With no `__main__` guard, as users write scripts.
    command = [sys.executable, "-c", SCRIPT, str(model("plain")), str(tmp_path)]
    with subprocess.Popen(command, env=python_environment()) as parent:
        try:
            wait_until(lambda: len(backend.builds) == 3)
        finally:
            os.kill(parent.pid, signal.SIGKILL)
    wait_until(lambda: not is_running(backend.builds[-1]["pid"]))
    trials = search(backend, trials=4).record.trials
    assert [trial.number for trial in trials] == [0, 1, 3, 4]
    assert len(backend.builds) == 5
