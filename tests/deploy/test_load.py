import shlex
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import tacticopt
from tacticopt import InputError, NoMatchingEntryError
from tacticopt.backends import matching
from tests.conftest import run_python


@pytest.fixture
def store(tuned, tmp_path):
    return tmp_path / "store"


@pytest.fixture
def engine(store):
    with tacticopt.load("demo", store) as engine:
        yield engine


def test_any_shape_in_range_from_any_thread_matches_the_model(engine, tuned):
    reference = onnxruntime.InferenceSession(str(tuned.model))
    # float64 and not contiguous, as arrays often arrive.
    batches = [np.random.default_rng(n).normal(size=(16, n)).T for n in (1, 8, 3, 3)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: engine({"x": x}), batches))
    for x, outputs in zip(batches, results, strict=True):
        expected = reference.run(None, {"x": x.astype("f")})[0]
        np.testing.assert_allclose(outputs["y"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (np.ones((1, 16)), "dict of arrays"),
        ({"X": np.ones((1, 16))}, "Did you mean 'x'"),
        ({}, "'x' is missing"),
        ({"x": [[1.0], [1.0, 2.0]]}, "not an array"),
        ({"x": np.ones((9, 16))}, "9x16, but the engine takes 1x16 to 8x16"),
        ({"x": np.ones((1, 16), "u1")}, "uint8, but the model takes float32"),
    ],
)
def test_wrong_calls_are_explained(engine, inputs, words):
    with pytest.raises(InputError, match=words):
        engine(inputs)


def test_a_closed_engine_says_so(engine):
    engine.close()
    with pytest.raises(InputError, match="closed"):
        engine({"x": np.ones((1, 16))})


def test_the_store_can_come_from_the_environment(store, tuned, monkeypatch):
    monkeypatch.setenv("TACTICOPT_STORE", str(store))
    assert tacticopt.load(tuned.model).path == tuned.engine


def test_several_fitting_entries_ask_for_a_name(store, tuned):
    other = tuned.add(request=replace(tuned.record.request, tolerance=0.5))
    with pytest.raises(InputError, match='name="NAME"') as raised:
        tacticopt.load(tuned.model, store)
    assert str(other.folder) in str(raised.value)
    assert str(tuned.entry) in str(raised.value)
    assert tacticopt.load("demo", store).path == tuned.engine


def test_a_miss_says_what_differs(store, tuned):
    elsewhere = tuned.add(target=replace(tuned.record.target, version="0.1"))
    assert tacticopt.load(tuned.model, store).path == tuned.engine
    with pytest.raises(NoMatchingEntryError, match=r"(?s)version 0\.1 \(here .*tacticopt search"):
        tacticopt.load(elsewhere.folder, store)


def test_the_command_in_a_miss_makes_the_very_entry_that_is_missing(store, tuned, tmp_path):
    request = replace(tuned.record.request, tolerance=0.05, knobs={"spinning": (False,)})
    tuned.add("served", request=request, target=replace(tuned.record.target, version="0.1"))
    with pytest.raises(NoMatchingEntryError) as raised:
        tacticopt.load("served", store)
    words = shlex.split(raised.value.cure.partition("run: ")[2])
    run_python("-m", *words, "--backend", "cpu", "--trials", 1)
    assert tacticopt.load("served", store).record.request == request


def test_it_builds_only_when_asked(model, tmp_path):
    path, store = model("plain"), tmp_path / "store"
    with pytest.raises(NoMatchingEntryError):
        tacticopt.load(path, store)
    assert not store.exists()
    built = tacticopt.load(path, store, backend="cpu", build={"trials": 1})
    assert tacticopt.load(path, store, backend="cpu", build=True).path == built.path
    with pytest.raises(NoMatchingEntryError, match="not a file"):
        tacticopt.load("a-name", store, build=True)


def test_a_gpu_machine_is_not_given_the_cpu_engine_in_place_of_its_own(store, tuned, monkeypatch):
    tuned.add(target=replace(tuned.record.target, backend="tensorrt", version="9.9"))
    monkeypatch.setattr(matching, "has_nvidia_gpu", lambda: False)
    assert tacticopt.load(tuned.model, store).path == tuned.engine
    monkeypatch.setattr(matching, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(matching, "is_installed", lambda backend: False)
    with pytest.raises(NoMatchingEntryError, match=r"pip install tensorrt-cu1\d==9\.9"):
        tacticopt.load(tuned.model, store)
    assert tacticopt.load(tuned.model, store, backend="cpu").path == tuned.engine


WITHOUT_DEPENDENCIES = """
import sys
for name in "click filelock ml_dtypes onnx optuna pynvml rich sqlalchemy".split():
    sys.modules[name] = None
import numpy, tacticopt
import tacticopt.backends.tensorrt.run.runtime, tacticopt.gpu.bindings_driver
print(tacticopt.load(*sys.argv[1:])({"x": numpy.ones((2, 16))})["y"].shape)
"""


def test_loading_needs_none_of_the_searchs_dependencies(store, tuned):
    assert run_python("-c", WITHOUT_DEPENDENCIES, tuned.model, store).stdout.strip() == "(2, 16)"
