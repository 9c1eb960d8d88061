"""A store, an archive and their model as release 0.1.0 wrote them. Never write the fixture anew."""

import zipfile
from pathlib import Path

import numpy as np
import pytest

import tacticopt as library
from tacticopt.backends.cpu.runtime import CpuRuntime
from tacticopt.core.records.request import Target
from tacticopt.store.archive import import_archive
from tacticopt.store.entry import Entry
from tacticopt.store.names import Names
from tacticopt.store.store import Store

TARGET = Target("cpu", "1.32.0", "Example CPU", 2, "Linux", "x86_64")
OPTIONS = {"dims": ["batch=1:4:8"], "knobs": ["spinning=on"], "tolerance": 0.02}
CURRENT, EARLIER = "open_batch-47ccfceb-3db4e4588b12", "open_batch-47ccfceb-c8e238e42116"


@pytest.fixture(autouse=True)
def _on_the_fixtures_machine(tmp_path, monkeypatch):
    with zipfile.ZipFile(Path(__file__).parent / "fixtures" / "version-1.zip") as fixture:
        fixture.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(CpuRuntime, "__init__", lambda runtime: setattr(runtime, "target", TARGET))


def test_it_lists_and_shows(tacticopt):
    listed = [
        (e["key"], e["status"], e["names"]) for e in tacticopt("list", "--json").json["entries"]
    ]
    assert listed == [(CURRENT, "ready", ["demo"]), (EARLIER, "ready", [])]
    assert "x 1x16 to 8x16" in tacticopt("show", "demo").stdout


def test_it_loads_and_gives_its_reference():
    with library.load("demo") as engine:
        for inputs, expected in zip(*Entry.read(engine.path.parent).checked_sets(), strict=True):
            np.testing.assert_allclose(engine(inputs)["y"], expected["y"], atol=1e-5)


def test_its_search_is_cached_and_can_go_on():
    cached = library.search("open_batch.onnx", backend="cpu", **OPTIONS)
    assert (cached.status, cached.entry.parent.name) == ("cached", CURRENT)
    longer = library.search("open_batch.onnx", backend="cpu", trials=3, **OPTIONS)
    assert (longer.entry.parent.name, len(longer.record.trials)) == (CURRENT, 3)
    assert longer.record.trials[:2] == cached.record.trials


def test_its_name_rolls_back():
    assert Names(Store()).roll_back("demo", TARGET).folder.parent.name == EARLIER


def test_its_archive_imports_under_the_same_key():
    (imported,) = import_archive(Path("engines.zip"), Store("other"))
    assert (imported.entry.parent.name, imported.names) == (CURRENT, ("demo",))
