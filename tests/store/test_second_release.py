"""What release 0.2.0, commit c285560, wrote. Never write the fixture anew.

In the store `engines`, the name `classifier` has had three engines for the CPU, each with a task's
figure. It was rolled back to the second, which has a plan. `branches` is from the layered stand-in,
with an INT8 recipe and the knob `weight_scales`. `engines.zip` is the archive of both names.
"""

import json
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import tacticopt as library
from tacticopt.backends.cpu.runtime import CpuRuntime
from tacticopt.core.records.record import Record
from tacticopt.core.records.serving import ServingPlan
from tacticopt.core.serial import to_json
from tacticopt.store.archive import import_archive
from tacticopt.store.documents import read_document
from tacticopt.store.entry import Entry, read_plan
from tacticopt.store.names import Names, Naming
from tacticopt.store.store import Pointer, Store
from tacticopt.tuning.strategy.warm_start import WarmStart
from tests.store.releases import MOVED, TARGET, leaves

FIRST, SECOND = "classifier-41856429-2f11e31598bd", "classifier-6c8d98b2-0a1783dc9671"


@pytest.fixture(autouse=True)
def _on_the_fixtures_machine(tmp_path, monkeypatch):
    with zipfile.ZipFile(Path(__file__).parent / "fixtures" / "release-c285560.zip") as fixture:
        fixture.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(CpuRuntime, "__init__", lambda runtime: setattr(runtime, "target", TARGET))


@pytest.fixture
def search_branches(search, layered, tmp_path):
    options = {"inputs": {"x": np.load("tokens.npy")}, "precision": "fp16,int8", "tolerance": 0.02}
    return lambda **more: search(layered(), path=tmp_path / "branches.onnx", **options, **more)


@pytest.mark.parametrize(
    ("pattern", "kind", "count"),
    [
        ("*/*/record.json", Record, 4),
        ("*/*/plan.json", ServingPlan, 1),
        ("*/current.json", Pointer, 4),
        ("names/*/*", Naming, 2),
    ],
)
def test_every_stored_value_is_read(pattern, kind, count):
    paths = list(Path("engines").glob(pattern))
    assert len(paths) == count
    for path in paths:
        stored = json.loads(path.read_bytes())
        del stored["format"], stored["checksum"]
        lost = leaves(stored) - leaves(to_json(read_document(path, kind)))
        assert {place[-1] for place, _ in lost} <= set(MOVED)


def test_it_loads_before_and_after_a_rollback(command):
    inputs = {"x": np.load("inputs.npy")[:4]}
    with library.load("classifier") as engine:
        (expected,) = onnxruntime.InferenceSession("classifier.onnx").run(None, inputs)
        np.testing.assert_allclose(engine(inputs)["logits"], expected, atol=1e-5)
    command("rollback", "classifier", "--backend", "cpu")
    with library.load("classifier") as engine:
        assert engine.path.parent.parent.name == FIRST
        for given, outputs in zip(*Entry.read(engine.path.parent).checked_sets(), strict=True):
            np.testing.assert_allclose(engine(given)["logits"], outputs["logits"], atol=1e-5)


def test_its_search_is_cached_with_its_figure():
    options = {"dims": ["batch=1:4:8"], "inputs": "inputs.npy", "gates": ["top1"]}
    cached = library.search("classifier.onnx", backend="cpu", tolerance=0.05, **options)
    assert (cached.status, cached.entry.parent.name) == ("cached", SECOND)
    assert cached.record.task.metric == "top1"


def test_its_archive_imports_whole_and_loads():
    imported = import_archive(Path("engines.zip"), Store("other"))
    assert sorted(each.names for each in imported) == [("branches",), ("classifier",)]
    for each in imported:
        (original,), copy = Names(Store()).entries(*each.names), Entry.read(each.entry)
        copy.verify_all()
        assert (copy.key.id, copy.record) == (original.key.id, original.record)
        assert read_plan(copy.folder) == read_plan(original.folder)
    with library.load("classifier", store="other") as engine:
        assert read_plan(engine.path.parent).goal.p99_ms == 100
        assert engine({"x": np.ones((2, 16), "f")})["logits"].shape == (2, 10)


def test_its_int8_search_is_cached_and_goes_on(search_branches):
    Path("engines").rename("store")
    cached = search_branches()
    assert (cached.status, cached.record.winner.recipe.unquantized) == (
        "cached",
        ("cancelled_node",),
    )
    longer = search_branches(trials=5)
    assert (len(longer.record.trials), longer.settings["precision"]) == (5, "int8+fp16")


def test_a_winner_that_names_a_deleted_knob_is_replayed(search_branches):
    (old,) = Names(Store()).entries("branches")
    settings, recipe = old.record.outcome.settings, old.record.winner.recipe
    assert "weight_scales" in settings
    replayed = search_branches(warm_start=WarmStart(settings, replays=True, recipe=recipe)).record
    assert (replayed.effort.stopped_by, replayed.winner.recipe) == ("replayed", recipe)
    with pytest.raises(library.InputError, match="no knob 'weight_scales'"):
        search_branches(knobs=["weight_scales=tensor"])
