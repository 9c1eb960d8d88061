from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import tacticopt
from tacticopt import InputError, NoMatchingEntryError
from tacticopt.backends import matching
from tacticopt.store.keys import Key
from tacticopt.store.store import Store
from tests.conftest import run_python


@pytest.fixture
def store(tuned, tmp_path):
    return tmp_path / "store"


@pytest.fixture
def engine(store):
    with tacticopt.load("demo", store) as engine:
        yield engine


def add_entry(store, tuned, **changes):
    record = replace(tuned.record, **changes)
    slot = Store(store).slot(Key(record.model, record.request, record.target))
    return slot.publish(record, [tuned.engine])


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
    other = add_entry(store, tuned, request=replace(tuned.record.request, tolerance=0.5))
    with pytest.raises(InputError, match="--name") as raised:
        tacticopt.load(tuned.model, store)
    assert str(other.folder) in str(raised.value)
    assert str(tuned.entry) in str(raised.value)
    assert tacticopt.load("demo", store).path == tuned.engine


def test_a_miss_says_what_differs(store, tuned):
    elsewhere = add_entry(store, tuned, target=replace(tuned.record.target, version="0.1"))
    assert tacticopt.load(tuned.model, store).path == tuned.engine
    with pytest.raises(NoMatchingEntryError, match=r"(?s)version 0\.1 \(here .*tacticopt search"):
        tacticopt.load(elsewhere.folder, store)


def test_a_gpu_machine_is_not_given_the_cpu_engine_in_place_of_its_own(store, tuned, monkeypatch):
    add_entry(store, tuned, target=replace(tuned.record.target, backend="tensorrt", version="9.9"))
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
import tacticopt.backends.tensorrt.runtime, tacticopt.gpu.bindings_driver
print(tacticopt.load(*sys.argv[1:])({"x": numpy.ones((2, 16))})["y"].shape)
"""


def test_loading_needs_none_of_the_searchs_dependencies(store, tuned):
    assert run_python("-c", WITHOUT_DEPENDENCIES, tuned.model, store).stdout.strip() == "(2, 16)"
