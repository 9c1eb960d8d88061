"""Several identical devices, and a timing cache that is shared with other tools."""

import json
import subprocess
import sys
from threading import Thread

import pytest

from tacticopt import InputError, MachineError
from tacticopt.workers.executors import LocalExecutor, pools_of
from tacticopt.workers.machines import Machines, parse_devices
from tests.searching import Recorder
from tests.tuning.waiting import wait_until


def test_each_device_builds_and_the_first_does_all_the_timing(noisy, search):
    backends = [noisy(device=number) for number in range(3)]
    record = search(backends, trials=6).record
    assert sorted(build["device"] for build in backends[0].builds) == [0, 0, 1, 1, 2, 2]
    assert [trial.status for trial in record.trials] == ["passed"] * 6
    # Elsewhere an engine is loaded once, for its outputs.
    assert [backends[0].lines("loads").count(device) for device in "12"] == [2, 2]


def test_one_search_takes_one_kind_of_device(noisy):
    pools = pools_of(map(LocalExecutor, [noisy(), noisy(device=1, version="1.0")]))
    with pytest.raises(InputError, match="identical"):
        Machines().only(pools)
    with pytest.raises(MachineError, match="L4"):
        Machines(gpu_types=("L4",)).only(pools)


@pytest.mark.parametrize("option", ["", "0,x", "-1", [], [0.5]])
def test_a_list_of_devices_is_checked(option):
    assert parse_devices(" 1, 0,1") == (1, 0)
    with pytest.raises(InputError, match="--device 0,1"):
        parse_devices(option)


def test_a_given_cache_is_one_candidate_and_receives_the_winners(noisy, search, tmp_path):
    shared, worst = tmp_path / "shared.cache", [0] * 20
    shared.write_text(json.dumps({"tactics": worst, "another model": 1}))
    backend = noisy()
    result = search(backend, trials=5, timing_cache=shared)
    assert [build["replays"] for build in backend.builds] == [False, False, True, False, False]
    assert result.record.trials[2].origin == "given cache"
    assert result.record.outcome.baselines["expert"].trial == 0
    own = json.loads((result.entry / "timing.cache").read_text())
    assert own["tactics"] != worst
    assert json.loads(shared.read_text()) == {**own, "another model": 1}


def test_a_file_that_is_no_cache_is_left_alone(noisy, search, tmp_path):
    (precious := tmp_path / "notes.txt").write_text("keep me")
    backend, progress = noisy(), Recorder()
    search(backend, trials=3, timing_cache=precious, progress=progress)
    assert precious.read_text() == "keep me"
    assert not any(build["replays"] for build in backend.builds)
    assert sum("neither used nor changed" in notice for notice in progress.notices) == 1


HOLD_AS_TRTEXEC_DOES = """
import fcntl, sys
with open(sys.argv[1], "wb") as lock:
    fcntl.lockf(lock, fcntl.LOCK_EX)
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/locks")
def test_the_cache_waits_for_the_other_tools_lock(noisy, search, tmp_path):
    shared = tmp_path / "shared.cache"
    result = search(noisy(), trials=2)
    command = [sys.executable, "-c", HOLD_AS_TRTEXEC_DOES, f"{shared}.lock"]
    writer = Thread(target=search, args=(noisy(),), kwargs={"timing_cache": shared})
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        writer.start()
        inode = f":{(tmp_path / 'shared.cache.lock').stat().st_ino} "
        with open("/proc/locks", "rb", buffering=0) as locks:  # noqa: PTH123

            def is_waiting():
                locks.seek(0)
                return any("->" in x and inode in x for x in locks.read().decode().splitlines())

            wait_until(is_waiting)
        assert not shared.exists()
    writer.join()
    assert shared.read_bytes() == (result.entry / "timing.cache").read_bytes()
