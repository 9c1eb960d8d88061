"""Signals, and workers that go wrong in ways that outlast a call."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from onnx import helper

import tacticopt
from tacticopt.reference.outputs import compute_reference
from tests import cases
from tests.cases import BOOL, INT64, constant, node, value
from tests.fakes.faulty import FaultyBackend
from tests.faults.conftest import is_running, started, wait_until

# The real command, on a back end whose third build hangs in native code.
HANGING = """
import sys
from tacticopt.cli.main import main
from tacticopt.workers import machines
from tests.fakes.faulty import FaultyBackend
machines.BackendChoice = lambda *_: FaultyBackend(sys.argv[1], faults={"3": "native hang"})
main(sys.argv[2:])
"""
# The real command, in whose place the driver itself does something that ignores an interrupt.
DEAF = """
import hashlib, sys, time
from tacticopt.cli.main import main
from tacticopt.tuning import api
def native(*_, **__):
    print("busy", file=sys.stderr, flush=True)
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
def swallowing(*_, **__):
    try:
        print("busy", file=sys.stderr, flush=True)
        time.sleep(3600)
    except KeyboardInterrupt:
        time.sleep(3600)
def converting(*_, **__):
    try:
        print("busy", file=sys.stderr, flush=True)
        time.sleep(3600)
    except KeyboardInterrupt:
        raise ImportError("initialization failed") from None
api.search = globals()[sys.argv[1]]
main(["search", "model.onnx", "--json"])
"""


def check_interrupted(process):
    answer, said = process.communicate(timeout=120)
    assert process.returncode == json.loads(answer)["exit_status"] == 130
    assert "to resume" in said
    assert "Traceback" not in said


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_a_worker_that_is_stuck_in_native_code(
    number, noisy, search, model, tmp_path
):
    backend = noisy()
    words = ("search", model("plain"), "--trials", 4, "--store", "store", "--backend", "cpu")
    with started("-c", HANGING, tmp_path, *words, "--json", cwd=tmp_path) as process:
        wait_until(lambda: backend.lines("hanging"))
        worker = psutil.Process(int(backend.lines("hanging")[0]))
        wait_until(lambda: worker.status() == psutil.STATUS_SLEEPING)
        if number == signal.SIGKILL:
            process.kill()
        else:
            os.killpg(process.pid, number)
            check_interrupted(process)
        wait_until(lambda: not is_running(worker.pid))
    trials = search(backend, trials=4).record.trials
    assert [(trial.number, trial.status) for trial in trials] == [
        (n, "passed") for n in (0, 1, 3, 4)
    ]


@pytest.mark.parametrize("how", ["native", "swallowing", "converting"])
def test_an_interrupt_is_heard_whatever_the_driver_does(how, tmp_path):
    with started("-c", DEAF, how, cwd=tmp_path) as process:
        assert process.stderr.readline() == "busy\n"
        if how == "native":
            spent = psutil.Process(process.pid).cpu_times().user
            wait_until(lambda: psutil.Process(process.pid).cpu_times().user > spent + 0.05)
        process.terminate()
        check_interrupted(process)


@pytest.fixture
def endless(tmp_path):
    """A model whose reference is never done."""
    body = helper.make_graph(
        [node("Tanh", ["state"], "next"), node("Identity", ["go"], "go_on")],
        "body",
        [value("turn", [], INT64), value("go", [], BOOL), value("state", [4])],
        [value("go_on", [], BOOL), value("next", [4])],
    )
    loop = node("Loop", ["", "always", "x"], "y", body=body)
    proto = cases.model([loop], [value("x", [4])], [value("y", [4])], [constant("always", 1, bool)])
    onnx.save(proto, tmp_path / "endless.onnx")
    return tmp_path / "endless.onnx"


def busy_reference(pid):
    def find():
        for child in psutil.Process(pid).children():
            with suppress(psutil.Error, OSError):
                # It offers itself to the kernel's OOM killer once it has settled in.
                score = Path(f"/proc/{child.pid}/oom_score_adj").read_text()
                if "reference" in " ".join(child.cmdline()) and score == "1000\n":
                    return child
        return None

    wait_until(find)
    return find()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_ends_an_endless_reference(number, endless, tmp_path):
    words = ("search", endless, "--backend", "cpu", "--json")
    with started("-m", "tacticopt", *words, cwd=tmp_path) as process:
        child = busy_reference(process.pid)
        process.send_signal(number)
        if number == signal.SIGINT:
            check_interrupted(process)
        wait_until(lambda: not is_running(child.pid))


def test_a_reference_that_crashes_or_is_killed_does_not_take_the_driver_along(endless):
    def compute_until(number):
        with ThreadPoolExecutor(1) as thread:
            reference = thread.submit(compute_reference, endless, [{"x": np.ones(4, "f")}], True)
            busy_reference(os.getpid()).send_signal(number)
            return reference.result()

    assert compute_until(signal.SIGSEGV) is None
    with pytest.raises(tacticopt.MachineError, match="out of memory"):
        compute_until(signal.SIGKILL)


@pytest.mark.parametrize(
    ("fault", "words"), [("poison", "ILLEGAL_ADDRESS"), ("real exhaustion", "out of memory")]
)
def test_a_ruined_worker_costs_one_trial_and_is_replaced(fault, words, noisy, search, tmp_path):
    backend = FaultyBackend(str(tmp_path), faults={"3": fault})
    trials = search(backend, trials=4).record.trials
    assert [trial.status for trial in trials] == ["passed", "passed", "failed", "passed"]
    assert words in trials[2].failure
    assert len({build["pid"] for build in backend.builds}) == 2


def test_a_baseline_that_met_a_ruined_worker_is_built_again(noisy, search, tmp_path):
    record = search(FaultyBackend(str(tmp_path), faults={"1": "poison"}), trials=2).record
    assert (record.trials[0].origin, record.trials[0].status) == ("expert", "failed")
    assert set(record.outcome.baselines) == {"default", "expert"}
