import gc
import itertools
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from tacticopt.backends.choice import is_installed
from tacticopt.backends.cpu import runtime as cpu_runtime
from tacticopt.gpu.presence import driver_cuda_version, has_nvidia_gpu
from tacticopt.reference import outputs
from tacticopt.store.entry import Key
from tacticopt.store.names import Names
from tacticopt.store.store import Store
from tests import cases
from tests.backends.engines import built, runtime  # noqa: F401
from tests.fakes.inline import run_model, search_in_process, shorten_races
from tests.hub.checkpoints import _hub_cache, hub  # noqa: F401
from tests.searching import layered, noisy, search  # noqa: F401

ROOT = Path(__file__).parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def _remember_what_libraries_reread():
    """Optuna reads its migrations three times a study, and PyTorch its translations each export."""
    from alembic.script import ScriptDirectory

    read, scripts = ScriptDirectory.from_config, {}

    def from_config(config):
        return scripts.setdefault(config.get_main_option("script_location"), read(config))

    ScriptDirectory.from_config = staticmethod(from_config)
    if "torch" in sys.modules:
        with suppress(AttributeError, ImportError):
            from torch.onnx._internal.exporter._registration import onnxscript_apis

            onnxscript_apis.get_torchlib_ops = cache(onnxscript_apis.get_torchlib_ops)


def pytest_collection_finish():
    _remember_what_libraries_reread()
    # Otherwise every full collection of garbage walks all the libraries that are now imported.
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_collection_modifyitems(items):
    if not (has_nvidia_gpu() and driver_cuda_version()):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def _own_store_and_locks(request, tmp_path, monkeypatch):
    monkeypatch.delenv("TACTICOPT_STORE", raising=False)
    # Parallel tests would queue for minutes on the GPU's lock, so only those that measure take it.
    has_turns = "PYTEST_XDIST_WORKER" not in os.environ or request.node.get_closest_marker(
        "measures"
    )
    if not (request.node.get_closest_marker("gpu") and has_turns):
        monkeypatch.setenv("TACTICOPT_LOCK_DIR", str(tmp_path / "locks"))


@pytest.fixture
def reference_in_process(monkeypatch):
    """Starting the reference's process is most of what a small model's run costs."""
    monkeypatch.setattr(outputs, "_run_process", run_model)


@pytest.fixture
def short_races(monkeypatch):
    shorten_races(monkeypatch)


@pytest.fixture
def quick_searches(monkeypatch):
    search_in_process(monkeypatch)


@pytest.fixture
def cpu_latency(monkeypatch):
    """Sets what every launch on the CPU takes in this process, however it is timed."""

    def set_to(milliseconds):
        clock = itertools.count(step=milliseconds / 1000)
        monkeypatch.setattr(cpu_runtime, "time", SimpleNamespace(perf_counter=clock.__next__))

    return set_to


@pytest.fixture
def model(tmp_path):
    """Writes the case of that name and returns its path."""
    folder = tmp_path / "models"
    folder.mkdir()
    return lambda name: cases.write(getattr(cases, name), folder)


def skip_outside_ci(reason):
    """What CI installs must be there in CI; elsewhere its absence is a skip."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture
def rtx():
    from tacticopt.backends.tensorrt.library import import_library

    if not is_installed("tensorrt-rtx"):
        skip_outside_ci("needs TensorRT-RTX")
    return import_library("tensorrt-rtx", "tensorrt_rtx")


class Finished(subprocess.CompletedProcess):
    @property
    def json(self):
        return json.loads(self.stdout)


def python_environment(**changes):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **changes}


def run_python(*arguments, cwd=None, status=0, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=python_environment(**environment),
        capture_output=True,
        encoding="utf-8",
    )
    assert status is None or done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return Finished(done.args, done.returncode, done.stdout, done.stderr)


@pytest.fixture
def tacticopt(tmp_path):
    """Runs the real command in the test's folder, and checks its exit status."""
    return lambda *words, **options: run_python("-m", "tacticopt", *words, cwd=tmp_path, **options)


@pytest.fixture(scope="session")
def _searched_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("searched")
    path = cases.write(cases.open_batch, folder)
    words = ("search", path, "--backend", "cpu", "--trials", 1, "--dim", "batch=1:4:8")
    locks = str(folder / "locks")
    run_python("-m", "tacticopt", *words, "--name", "demo", cwd=folder, TACTICOPT_LOCK_DIR=locks)
    return path, folder / "engines"


def remade(record, **changes):
    """The record with changes, and with the profiles and typing that a search would give it."""
    from tacticopt.tuning.loop import build_of

    record = replace(record, **changes)
    return replace(record, build=build_of(record))


@pytest.fixture
def tuned(_searched_once, tmp_path):
    """A real CPU entry called `demo`, in this test's own copy of its store, `tmp_path/store`."""
    path, original = _searched_once
    store = Store(shutil.copytree(original, tmp_path / "store"))
    (entry,) = Names(store).entries("demo")

    def add(name=None, **changes):
        """Store the same files again, under a changed record."""
        record = remade(entry.record, **changes)
        slot = store.slot(Key(record.model, record.request, record.target))
        added = slot.add(record, [entry.folder / file for file in record.files])
        if name:
            Names(store).set(name, added)
        return added

    return SimpleNamespace(
        model=path,
        store=store,
        entry=entry.folder,
        engine=entry.engine,
        record=entry.record,
        add=add,
    )


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Like `tacticopt`, but in this process, which spares a second of imports."""
    from tacticopt.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, words)))
        done = Finished(words, ended.value.code, *capsys.readouterr())
        assert status is None or done.returncode == status, done.stdout + done.stderr
        return done

    return run
