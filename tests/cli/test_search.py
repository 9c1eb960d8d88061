"""The CPU back end, end to end, through the real command."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tacticopt as library
from tacticopt.gpu.presence import has_nvidia_gpu
from tacticopt.store.entry import Entry
from tests import cases
from tests.conftest import python_environment, run_python

CPU = ("--backend", "cpu")


def test_search_list_show_path_and_the_printed_line_of_code(tacticopt, model, tmp_path):
    path = Path(shutil.copy(model("open_batch"), tmp_path / "my módel.onnx")).name
    store = ("--store", "a store?%")
    done = tacticopt("search", path, "--trials", 3, *CPU, *store)
    assert "batch size is open" in done.stderr
    assert done.stderr.count("passed") == 3
    assert "\x1b" not in done.stderr + done.stdout
    for label in ("Winner", "Settings", "Latency", "vs default", "Accuracy", "made-up", "Engine"):
        assert label in done.stdout

    line = done.stdout.partition("Load it")[2].strip()
    script = f"import numpy, tacticopt\n{line}\nprint(*engine({{'x': numpy.ones((1, 16))}}))"
    assert run_python("-c", script, cwd=tmp_path).stdout.strip() == "y"

    found = tacticopt("search", path, "--trials", 3, *CPU, *store, "--name", "n", "--json").json
    assert (found["status"], found["backend"], found["names"]) == ("cached", "cpu", ["n"])
    assert Path(found["engine"]).parent == Path(found["entry"])
    assert found["latency_ms"] == found["objective_ms"]["value"] > 0
    assert tacticopt("path", "n", *store).stdout.strip() == found["engine"]
    assert tacticopt("show", path, *store, "--json").json["settings"] == found["settings"]
    assert "trial 2" in tacticopt("show", "n", *store).stdout
    (listed,) = tacticopt("list", *store, "--json").json["entries"]
    assert (listed["entry"], listed["latency_ms"]) == (found["entry"], found["latency_ms"])
    assert listed["key"] in tacticopt("list", *store).stdout


@pytest.mark.skipif(has_nvidia_gpu(), reason="needs a machine without a GPU")
def test_with_no_gpu_the_cpu_is_announced_and_a_gpu_back_end_is_refused(tacticopt, model):
    assert "no NVIDIA GPU" in tacticopt("search", model("plain"), "--trials", 1).stderr
    failed = tacticopt("search", model("plain"), "--backend", "tensorrt", "--json", status=3)
    assert "--backend cpu" in failed.json["cure"]


def test_a_cached_answer_imports_nothing_heavy(tacticopt, tuned):
    words = ("search", tuned.model, *CPU, "--dim", "batch=1:4:8", "--store", "store", "--json")
    done = tacticopt(*words, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.json["status"] == "cached"
    assert "numpy" in imported
    assert not imported & {"onnx", "onnx_ir", "optuna", "sqlalchemy", "sympy"}
    assert not imported & {"tacticopt.core.records.serving", "tacticopt.tuning.strategy.space"}


@pytest.mark.parametrize("module", ["nightly.rebuild", "diagnose.verify"])
def test_what_may_need_no_graph_imports_no_onnx(module):
    imported = run_python("-c", f"import sys, tacticopt.{module}; print(*sys.modules)").stdout
    assert {"numpy", "onnx_ir", "optuna"} & set(imported.split()) == {"numpy"}


def test_help_imports_no_library(tacticopt):
    done = tacticopt("search", "--help", PYTHONPROFILEIMPORTTIME="1")
    assert "Examples:" in done.stdout
    assert " click\n" in done.stderr
    assert "numpy" not in done.stderr


@pytest.mark.usefixtures("quick_searches")
@pytest.mark.parametrize("name", [case.__name__ for case in cases.VALID])
def test_awkward_models_search_and_load(model, tmp_path, name):
    path, store = model(name), tmp_path / "store"
    result = library.search(
        path, store=store, backend="cpu", trials=1, shapes=cases.SHAPES.get(name)
    )
    shutil.rmtree(path.parent)
    inputs, reference = Entry.read(result.entry).checked_sets()
    with library.load(result.entry) as engine:
        for output, array in engine(inputs[0]).items():
            np.testing.assert_allclose(array, reference[0][output], rtol=1e-3, atol=1e-4)


def test_one_request_however_it_is_spelled_and_another_for_other_weights(model, tmp_path):
    def search(path, **options):
        return library.search(path, store=tmp_path / "store", backend="cpu", trials=1, **options)

    path = model("open_batch")
    first = search(path, shapes="x:2x16", knobs=["threads=1,2"])
    again = search(path, dims={"batch": 2}, knobs={"Threads": [2, 1]}, seed=5, tolerance=0.01)
    assert (again.status, again.entry) == ("cached", first.entry)

    path = model("external_data")
    first = search(path)
    weights = path.with_suffix(".data")
    weights.write_bytes(bytes(4) + weights.read_bytes()[4:])
    assert search(path).entry != first.entry


def test_real_inputs_are_used_and_said_to_be(tacticopt, model, tmp_path):
    for batch in (2, 5):
        np.save(tmp_path / f"{batch}.npy", np.ones((batch, 16)))
    done = tacticopt("search", model("open_batch"), "--inputs", ".", "--trials", 1, *CPU)
    assert "x 2x16 to 5x16" in done.stdout
    assert "7 samples of yours" in done.stdout


@pytest.mark.parametrize(
    ("name", "words", "expected"),
    [
        ("unnamed_dims", (), "--shapes x:1x3x224x224"),
        ("shape_tensor_input", (), "--shapes target:8x8"),
        ("unknown_operator", (), "Mystery"),
        ("lfs_pointer", (), "git lfs pull"),
        ("plain", ("--budget", "soon"), "90s"),
        ("plain", ("--trials", "0"), "1 or more"),
        ("plain", ("--set", "thread=2"), "Did you mean 'threads'"),
        ("plain", ("--set", "threads=-1"), "from 1 to 1024"),
        ("plain", ("--precision", "fp61"), "no precision"),
        ("plain", ("--tactic-sources", "CUBLAS"), "-CUBLAS"),
        ("plain", ("--plugin", "nowhere.so"), "nowhere.so"),
        ("plain", ("--tolerance", "nan"), "1e-2"),
        ("plain", ("--bugdet", "1m"), "--budget"),
    ],
)
def test_bad_input_exits_with_two_and_leaves_nothing(
    command, model, tmp_path, name, words, expected
):
    done = command("search", model(name), *words, *CPU, "--json", status=2)
    assert expected in done.stderr
    assert done.json["error"] in done.stderr
    assert not list(tmp_path.glob("engines/[!.]*"))


def test_nothing_accurate_and_nothing_stored_exit_with_one(tacticopt, model, tmp_path):
    (tmp_path / "strict.py").write_text("def never(a, b): return False")
    done = tacticopt("search", model("plain"), "--gate", "y=strict:never", *CPU, status=1)
    assert "fails strict:never" in done.stderr
    assert "tacticopt search" in tacticopt("path", model("plain"), status=1).stderr


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_an_interrupt_says_how_to_resume_and_it_does(tacticopt, model, tmp_path, number):
    words = ["search", str(model("plain")), *CPU]
    with subprocess.Popen(
        [sys.executable, "-m", "tacticopt", *words, "--trials", "1000"],
        cwd=tmp_path,
        env=python_environment(),
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with SIGINT ignored, which children would inherit.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if line.startswith("trial 1"))
        os.kill(process.pid, number)
        rest = process.stderr.read()
    assert process.returncode == 130
    assert "resume" in rest
    assert "Traceback" not in rest
    assert "unfinished" in tacticopt("list").stdout
    assert "Going on from" in tacticopt(*words, "--trials", 2).stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_live_line(model, tmp_path):
    import pty

    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "tacticopt", "search", model("plain"), "--trials", "2", *CPU]
    environment = python_environment(TERM="xterm", TTY_INTERACTIVE="1")
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=theirs, stderr=theirs):
        os.close(theirs)
        screen = b""
        while b"tacticopt.load" not in screen:
            screen += os.read(ours, 4096)
    os.close(ours)
    assert b"\x1b[2K" in screen
    assert b"Confirming on fresh samples..." not in screen
