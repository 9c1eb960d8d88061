"""Every command is right for the entry of a part."""

import json
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import tacticopt
from tacticopt.core.records.commands import search_command
from tacticopt.model import weights
from tacticopt.store.models import Models
from tacticopt.store.store import Store
from tests.conftest import run_python
from tests.cuts import models

pytestmark = pytest.mark.usefixtures("quick_searches")

CPU = ("--backend", "cpu")
GIVEN = {"x": np.random.default_rng(0).normal(size=(3, 40)).astype("f"), "gain": np.full(1, 2, "f")}
OPTIONS = {"from_": "b", "outputs": "d,c", "dims": "batch=1:3:4", "backend": "cpu", "trials": 1}


@pytest.fixture(scope="module")
def _searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cut")
    model = models.chain(np.random.default_rng(0))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    np.savez(folder / "given.npz", **GIVEN)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TACTICOPT_LOCK_DIR", str(folder / "locks"))
        where = {"store": folder / "engines", "inputs": folder / "given.npz", "name": "part"}
        return folder, tacticopt.search(folder / "model.onnx", **where, **OPTIONS).record


@pytest.fixture
def part(_searched, tmp_path, command):
    """The current folder has copies of the model, its inputs and its store."""
    folder, record = _searched
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    return SimpleNamespace(record=record, folder=folder, store=Store(tmp_path / "engines"))


def check_joined(command, reference, *more, atol=1e-4):
    done = command("export", reference, "--format", "onnx", "-o", "x.onnx", "--json", *more)
    with tacticopt.load(reference, backend="cpu") as engine:
        found = models.joined(done.json["remainder"], engine, GIVEN)
    expected = models.run("model.onnx", GIVEN)
    for name in ("y", "side"):
        np.testing.assert_allclose(found[name], expected[name], atol=atol)
    return done


def test_the_pieces_join_up_with_a_tensor_that_skips_the_engine(part, command):
    done = check_joined(command, "model.onnx")
    assert [each.name for each in onnx.load("x.before.onnx").graph.output] == ["b", "a"]
    assert "repeats" not in done.stderr
    shutil.move("x.onnx", "kept.onnx")
    assert (
        "exists" in command("export", "part", "--format", "onnx", "-o", "x.onnx", status=2).stderr
    )
    assert not (part.store.root.parent / "x.onnx").exists()


def test_weights_that_fit_no_single_file_lie_beside_each_piece(part, command, monkeypatch):
    monkeypatch.setattr(weights, "_LARGEST_SINGLE_FILE", 1000)
    files = check_joined(command, "part").json["files"]
    assert [file for file in files if file.endswith("x.before.onnx.data")]


def test_the_whole_model_is_never_written_over(part, command):
    words = ("export", "part", "--format", "onnx", "-o", "model.onnx", "--force")
    assert "made from" in command(*words, status=2).stderr


def test_the_printed_command_is_answered_from_the_store_without_onnx(part, tmp_path):
    words = shlex.split(search_command(part.record, *CPU, "--trials", "1", "--json"))[1:]
    words[words.index("YOUR_INPUTS")] = "given.npz"
    assert words[1] == str(part.folder / "model.onnx")
    done = run_python("-X", "importtime", "-m", "tacticopt", *words, cwd=tmp_path)
    assert (done.json["status"], done.json["cut"]) == (
        "cached",
        {"from": ["b"], "outputs": ["d", "c"]},
    )
    assert "onnx" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_the_views_name_the_cut(part, command, tmp_path):
    assert "--from 'b' --outputs 'd,c'" in command("show", "model.onnx").stdout
    assert command("list", "--json").json["entries"][0]["cut"] == "--from 'b' --outputs 'd,c'"
    assert command("path", "model.onnx", *CPU).stdout == command("path", "part", *CPU).stdout
    command("report", "part", "--output", "part.html")
    assert "--from" in (tmp_path / "part.html").read_text(encoding="utf-8")
    command("export", "part", "--output", "out")
    about = json.loads((tmp_path / "out" / "model.onnx.json").read_bytes())
    assert (about["model"]["file"], about["model"]["is_part"]) == ("model.onnx", True)


@pytest.mark.parametrize("inputs", [GIVEN, {"b": GIVEN["x"]}], ids=["the model's", "the part's"])
def test_verify_and_bench_take_either_inputs(part, command, inputs):
    np.savez("new.npz", **inputs)
    words = ("part", *CPU, "--inputs", "new.npz")
    assert "No regression" in command("verify", *words, "--max-slowdown", "100000%").stdout
    assert "3x40" in command("bench", *words, "--duration", "0.1s").stdout


def test_an_archive_loads_by_the_model_and_is_cut_again_for_an_export(part, command, monkeypatch):
    command("export", "part", "--output", "part.zip")
    shutil.rmtree("engines")
    command("import", "part.zip")
    hidden = part.folder.rename(part.folder.with_name("hidden"))
    try:
        lost = command("export", "part", "--format", "onnx", "-o", "x.onnx", status=2)
        assert "has moved or changed" in lost.stderr
        check_joined(command, "model.onnx")
        check_joined(command, "part", "--model", "model.onnx", "--force")
    finally:
        hidden.rename(part.folder)
    (folder,) = Models(part.store).folders()
    assert (folder / "model.onnx").read_bytes() == Path(part.record.model_path).read_bytes()


def test_prune_keeps_a_part_as_long_as_its_entry(part, command):
    command("prune", "--max-size", "1B")
    assert len(Models(part.store).folders()) == 1
    command("prune", "--max-size", "1B", "--include-named")
    assert Models(part.store).folders() == []


def test_the_path_means_the_whole_model_once_that_has_an_entry(part):
    tacticopt.search("model.onnx", backend="cpu", trials=1)
    with tacticopt.load("model.onnx", backend="cpu") as engine:
        assert [spec.name for spec in engine.outputs] == ["y", "side"]
    with tacticopt.load(
        "model.onnx", backend="cpu", build={**OPTIONS, "inputs": [GIVEN]}
    ) as engine:
        assert [spec.name for spec in engine.outputs] == ["d", "c"]


def test_halves_pass_between_the_pieces_and_repeated_work_is_told(saved, command):
    types = ("--input-type", "fp16", "--output-type", "fp16", "--dim", "batch=3")
    command(
        "search", saved(models.chain), "--from", "b", "--outputs", "d", *types, *CPU, "--trials", 1
    )
    done = check_joined(command, "model.onnx", atol=0.05)
    assert "also reads 'c' from within it, and so repeats 1 node" in done.stderr
    assert "--outputs 'd,c'" in done.stderr


def test_a_part_may_end_at_one_of_a_nodes_outputs(saved, command):
    given = {"image": np.random.default_rng(0).normal(size=(1, 3, 32, 32)).astype("f")}
    command("search", saved(models.detector), "--outputs", "scores", *CPU, "--trials", 1)
    done = command("export", "model.onnx", "--format", "onnx", "-o", "x.onnx", "--json")
    assert "--outputs 'scores,corners'" in done.stderr
    with tacticopt.load("model.onnx", backend="cpu") as engine:
        found = models.joined(done.json["remainder"], engine, given)["found"]
    np.testing.assert_allclose(found, models.run("model.onnx", given)["found"], atol=1e-5)


def test_a_night_follows_new_weights_outside_the_part(saved, command, tmp_path):
    np.savez("given.npz", **GIVEN)
    (tmp_path / "tacticopt.toml").write_text(
        '[[models]]\npath = "model.onnx"\nfrom = ["b"]\noutputs = "d, c"\ninputs = "given.npz"\n'
        'trials = 1\nmax_slowdown = "100000%"\nbackend = "cpu"\n'
    )

    def night(*more, status=0):
        (result,) = command("rebuild", "--json", *more, status=status).json["models"]
        # The champion's inputs came from the old weights, and would show no drift.
        assert result["output_change"] is None
        return result["status"], result["reason"]

    model = onnx.load(saved(models.chain))
    assert night() == ("promoted", "new model")
    assert night("--dry-run") == ("unchanged", "unchanged")
    model.graph.initializer[0].CopyFrom(models.chain(np.random.default_rng(1)).graph.initializer[0])
    onnx.save(model, "model.onnx")
    assert night() == ("promoted", "new weights")
    check_joined(command, "model")
