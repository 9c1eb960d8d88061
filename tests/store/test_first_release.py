"""What the first release, commit d1e5bc3, wrote and offered. Never write the fixture anew.

`engines` is a CPU store and `engines.zip` its archive. `gpu-engines` is from the layered stand-in,
with INT8 and tactics. `interface.json` lists that release's names, flags and JSON keys.
"""

import inspect
import json
import subprocess
import sys
import zipfile
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import tacticopt as library
from tacticopt.backends.cpu.runtime import CpuRuntime
from tacticopt.cli.main import cli, main
from tacticopt.core.records.recipe import Calibration
from tacticopt.core.records.record import Record
from tacticopt.core.serial import to_json
from tacticopt.nightly.manifest import SHARED_KEYS
from tacticopt.store.archive import import_archive
from tacticopt.store.documents import read_document
from tacticopt.store.entry import Entry
from tacticopt.store.names import Names, Naming
from tacticopt.store.store import Pointer, Store
from tests.conftest import python_environment
from tests.networks import pictures
from tests.store.releases import MOVED, TARGET, leaves

FIXTURE = Path(__file__).parent / "fixtures" / "release-d1e5bc3.zip"
INTERFACE = json.loads(zipfile.Path(FIXTURE, "interface.json").read_text())
SEARCH = next(iter(INTERFACE["json_keys"])).split()


@pytest.fixture(autouse=True)
def _on_the_fixtures_machine(tmp_path, monkeypatch):
    with zipfile.ZipFile(FIXTURE) as fixture:
        fixture.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(CpuRuntime, "__init__", lambda runtime: setattr(runtime, "target", TARGET))


@pytest.fixture
def answer(capsys):
    def run(*words):
        with pytest.raises(SystemExit, match="0"):
            main([*words, "--json"])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def _like_the_fixtures_processor():
    """ONNX Runtime lays out a stored model's weights for the width of the processor's vectors."""
    (entry,) = Names(Store()).entries("network")
    (inputs, *_), (expected, *_) = entry.checked_sets()
    (logits,) = onnxruntime.InferenceSession(entry.engine).run(None, inputs)
    if not np.allclose(logits, expected["logits"], atol=1e-5):
        pytest.skip("ONNX Runtime itself cannot run the fixture's model on this processor")


def key_paths(data, path=""):
    if isinstance(data, list):
        return {found for item in data for found in key_paths(item, path)}
    items = data.items() if isinstance(data, dict) else ()
    return {found for k, v in items for found in {f"{path}.{k}", *key_paths(v, f"{path}.{k}")}}


@pytest.mark.parametrize(
    ("pattern", "kind", "count"),
    [("*/*/record.json", Record, 3), ("*/current.json", Pointer, 2), ("names/*/*", Naming, 2)],
)
def test_every_stored_value_is_read(pattern, kind, count):
    paths = list(Path().glob(f"*engines/{pattern}"))
    assert len(paths) == count
    for path in paths:
        stored = json.loads(path.read_bytes())
        del stored["format"], stored["checksum"]
        if kind is Record:
            model = stored["model"]
            model["rewrites"] = {knob: model.pop(field) for field, knob in MOVED.items()}
        assert leaves(stored) <= leaves(to_json(read_document(path, kind)))


def test_its_calibration_is_read():
    (path,) = Path().glob("gpu-engines/*/*/calibration.json")
    # Nothing reads a site's noise.
    stored = {leaf for leaf in leaves(json.loads(path.read_bytes())) if "noise" not in leaf[0]}
    assert stored <= leaves(to_json(Calibration.read(path)))


def test_its_engine_loads_and_computes_what_its_file_holds():
    inputs = {"image": pictures(4)}
    with library.load("network") as engine:
        (expected,) = onnxruntime.InferenceSession(engine.path).run(None, inputs)
        np.testing.assert_allclose(engine(inputs)["logits"], expected, atol=1e-5)


@pytest.mark.usefixtures("_like_the_fixtures_processor")
def test_its_engine_gives_its_reference():
    with library.load("network") as engine:
        for inputs, expected in zip(*Entry.read(engine.path.parent).checked_sets(), strict=True):
            np.testing.assert_allclose(engine(inputs)["logits"], expected["logits"], atol=1e-5)


def test_its_archive_imports_whole():
    (imported,) = import_archive(Path("engines.zip"), Store("other"))
    (original,) = Names(Store()).entries("network")
    assert (imported.entry.parent.name, imported.names) == (
        original.folder.parent.name,
        ("network",),
    )
    assert Entry.read(imported.entry).record == original.record


def test_its_search_is_cached_without_reading_the_model():
    program = f"""
import sys
from tacticopt.backends.cpu.runtime import CpuRuntime
from tacticopt.cli.main import main
from tacticopt.core.records.request import Target
CpuRuntime.__init__ = lambda runtime: setattr(runtime, "target", {TARGET!r})
try:
    main({[*SEARCH, "--json"]!r})
finally:
    assert not {{"onnx", "onnx_ir", "optuna", "sympy"}} & set(sys.modules)
    assert not {{"tacticopt.workers.jobs", "tacticopt.cli.commands.bench"}} & set(sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program], env=python_environment())
    assert json.loads(output)["status"] == "cached"


@pytest.mark.usefixtures("_like_the_fixtures_processor")
def test_its_manifest_finds_nothing_to_rebuild(answer):
    assert [each["status"] for each in answer("rebuild")["models"]] == ["unchanged"]


def test_its_int8_search_is_cached_and_goes_on(search, layered, tmp_path):
    (tmp_path / "gpu-engines").rename(tmp_path / "store")
    options = {"path": tmp_path / "outlier.onnx", "precision": "fp16,int8"}
    options |= {"inputs": {"image": pictures(16)}}
    cached = search(layered(steers_tactics=True), **options)
    assert (cached.status, cached.settings["precision"]) == ("cached", "int8+fp16")
    longer = search(layered(steers_tactics=True), trials=15, **options)
    # Its trials gain the defaults of later knobs.
    assert leaves(to_json(cached.record.trials)) <= leaves(to_json(longer.record.trials))
    assert (longer.status, longer.settings["precision"]) == ("tuned", "int8+fp16")


@pytest.mark.parametrize("command", INTERFACE["json_keys"], ids=lambda text: text.split()[0])
def test_no_json_key_is_gone(answer, command):
    keys = {key for key in INTERFACE["json_keys"][command] if key.rpartition(".")[2] not in MOVED}
    assert keys <= key_paths(answer(*command.split()))


def test_no_name_keyword_flag_or_manifest_key_is_gone():
    assert set(INTERFACE["names"]) <= {name for name in library.__all__ if getattr(library, name)}
    for name, keywords in INTERFACE["keywords"].items():
        parameters = inspect.signature(getattr(library, name)).parameters
        assert keywords.items() <= {k: repr(p.default) for k, p in parameters.items()}.items()
    for name, members in INTERFACE["members"].items():
        kind = getattr(library, name)
        declared = [each.name for each in fields(kind)] if is_dataclass(kind) else []
        assert set(members) <= {*dir(kind), *declared}
    for name, flags in INTERFACE["flags"].items():
        assert set(flags) <= {
            flag for each in cli.commands[name].params for flag in each.opts + each.secondary_opts
        }
    assert set(INTERFACE["manifest_keys"]) <= set(SHARED_KEYS)
