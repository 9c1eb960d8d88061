"""TACTICOPT_LOCK=timing: the device's lock is held for launches, and not for builds or loads."""

import threading
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from tacticopt import InputError
from tacticopt.core.records.timing import Conditions
from tacticopt.gpu.lock import device_lock, holding_device
from tacticopt.measure.race import RacePlan, caveats, run_race
from tacticopt.workers import group
from tacticopt.workers.executors import LocalExecutor, pools_of
from tacticopt.workers.jobs import JobInputs
from tacticopt.workers.turns import IN_TURN, WAITING
from tests.fakes.noisy import NoisyBackend, NoisyBuilder, NoisyRuntime, NoisySession, gpu_uuid
from tests.searching import Recorder
from tests.tuning.waiting import is_locked, wait_until


@dataclass(frozen=True)
class HostBuilding(NoisyBackend):
    def runtime(self):
        runtime = super().runtime()
        runtime.target = replace(runtime.target, backend="tensorrt-rtx")
        return runtime


@pytest.mark.parametrize(
    ("value", "kind", "frees_builds"),
    [("timing", HostBuilding, True), ("", HostBuilding, False), ("timing", NoisyBackend, False)],
)
def test_what_runs_under_the_lock(noisy, search, tmp_path, monkeypatch, value, kind, frees_builds):
    monkeypatch.setenv("TACTICOPT_LOCK", value)
    seen = set()

    def watch(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: seen.add((name, is_locked())) or method(*a))

    launches = ("run", "prepare", "time", "layers", "overheads")
    for name in launches:
        watch(NoisySession, name)
    watch(NoisyBuilder, "build_engine")
    watch(NoisyRuntime, "open")
    # The fake would load the engine again.
    monkeypatch.setattr(NoisySession, "new_context", lambda s: NoisySession(s.runtime, s.opened))
    record = search(kind(str(tmp_path)), trials=2).record
    on_host = {(name, not frees_builds) for name in ("build_engine", "open")}
    # The first build runs beside the reference, and has the lock only if it needs the device.
    on_host.add(("build_engine", kind is NoisyBackend))
    assert seen == on_host | {(name, True) for name in launches}
    assert any("TACTICOPT_LOCK" in notice for notice in record.notices) == frees_builds
    assert not is_locked()


def test_a_wait_is_announced_and_is_neither_a_hang_nor_spent(noisy, search, tmp_path, monkeypatch):
    monkeypatch.setenv("TACTICOPT_LOCK", "timing")
    monkeypatch.setattr(group, "_LONG_WAIT_S", 0.0)
    backend, progress = HostBuilding(str(tmp_path), deterministic=True), Recorder()
    held = threading.Event()

    def hold_for_an_hour():
        with device_lock(gpu_uuid()):
            held.set()
            wait_until(lambda: any("Waiting" in stage for stage in progress.stages))
            backend.spend(3600)

    holder = threading.Thread(target=hold_for_an_hour)
    holder.start()
    held.wait()
    record = search(backend, trials=1, progress=progress).record
    holder.join()
    assert backend.now() > 3600
    assert record.effort.spent_s < 600
    assert all(trial.status == "passed" and trial.seconds < 600 for trial in record.trials)


def test_whoever_has_just_had_the_device_goes_behind_the_next_in_line():
    order = []

    def take(name):
        with holding_device(gpu_uuid(), nullcontext):
            order.append(name)

    other = threading.Thread(target=take, args=["waiter"])
    with holding_device(gpu_uuid(), nullcontext):
        other.start()
        # Its first try holds the turnstile too, but only for an instant.
        wait_until(lambda: all(is_locked("next") for _ in range(200)))
    take("holder")
    other.join()
    assert order == ["waiter", "holder"]


def test_deadlines_run_on_while_a_worker_waits_for_its_sibling(tmp_path, monkeypatch):
    """Or else a worker that hung in its turn would stop every search for good."""
    monkeypatch.setattr(LocalExecutor, "worker", lambda *_: SimpleNamespace(phase=""))
    (pool,) = pools_of([LocalExecutor(HostBuilding(str(tmp_path)))])
    workers = group.WorkerGroup(pool, JobInputs(None, Path(), Path()), tmp_path, nullcontext)
    workers.worker(0).phase, workers.worker(1).phase = WAITING, IN_TURN
    assert workers.worker(0).sit_out() == 0


def test_another_value_is_refused(noisy, search, monkeypatch):
    monkeypatch.setenv("TACTICOPT_LOCK", "none")
    with pytest.raises(InputError, match=r"(?s)TACTICOPT_LOCK cannot be 'none'.*timing"):
        search(noisy(), trials=1)


def test_in_turns_only_the_devices_own_state_repeats_a_round():
    @contextmanager
    def load():
        yield lambda launches: [1.0] * launches

    def race(reading, turn):
        readings = map(reading, count(1))
        return run_race({"a": load}, RacePlan(), lambda: next(readings), device_turn=turn)

    crowded = race(lambda n: Conditions(neighbours=n), nullcontext)
    assert crowded.repeated_rounds == crowded.disturbed_rounds == 0
    others, host = caveats(crowded)
    assert "other processes held the GPU" in others
    assert "TACTICOPT_LOCK=timing" in host
    assert race(lambda n: Conditions(neighbours=n), None).repeated_rounds
    assert race(lambda n: Conditions(clock_mhz=1000 + 500 * (n % 2)), nullcontext).repeated_rounds
    assert not caveats(race(lambda n: Conditions(neighbours=0), nullcontext))
