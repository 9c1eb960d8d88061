"""`convert` and `export --format onnx`, which write graphs with no GPU."""

import json
import shlex
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

from tacticopt.backends.tensorrt.library import Release, import_library
from tacticopt.cli.main import main
from tacticopt.cli.reporting import instructions_for
from tacticopt.core.records.recipe import CALIBRATION_FILE, Recipe
from tacticopt.export import convert as converting
from tacticopt.model import weights
from tacticopt.quantization.calibration import calibrate
from tacticopt.store.documents import write_document
from tacticopt.store.entry import Entry, Key
from tests import cases, dynamic_shapes
from tests.conftest import remade
from tests.networks import save
from tests.store.targets import TARGET

BATCHES = [{"x": np.random.default_rng(n).normal(size=(4, 16)).astype("f")} for n in range(2)]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        with pytest.raises(SystemExit) as exited:
            main([*map(str, words), "--json"])
        printed = capsys.readouterr()
        assert exited.value.code == status, printed.err
        return SimpleNamespace(**json.loads(printed.out), stderr=printed.err)

    return run


def strided(rng):
    return cases.convolution(rng, None)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def weight_types(path):
    return {tensor.data_type for tensor in onnx.load(path).graph.initializer if tensor.dims[1:]}


def assert_close(first, second, inputs, tolerance):
    expected, found = (onnxruntime.InferenceSession(p).run(None, inputs) for p in (first, second))
    np.testing.assert_allclose(found[0], expected[0], atol=tolerance)


def test_convert_applies_the_rewrites_and_the_precision(run, rtx, tmp_path):
    path = cases.write(strided, tmp_path)
    words = ["convert", path, "--backend", "tensorrt-rtx", "--shapes", "x:1x3x32x32"]
    found = run(*words, "--precision", "fp16", "--output", "out/a.onnx")
    assert "fold_stem" in found.rewrites
    assert found.files == [str(file) for file in (tmp_path / "out").iterdir()]
    assert weight_types("out/a.onnx") == {cases.FLOAT16}
    assert_close(path, "out/a.onnx", {"x": np.ones((1, 3, 32, 32), "f")}, 2e-2)

    assert "--force" in run(*words, "-o", "out/a.onnx", status=2).cure
    found = run(*words, "-o", "out/a.onnx", "--force", "--set", "fold_stem=off")
    assert "fold_stem" not in found.rewrites


def test_convert_needs_no_tensorrt_and_calibrates(run, model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setattr(converting, "import_library", import_library.__wrapped__)
    (tmp_path / "sets").mkdir()
    for index, arrays in enumerate(BATCHES):
        np.savez(tmp_path / f"sets/{index}.npz", **arrays)
    words = ["convert", model("plain"), "--backend", "tensorrt", "-o", "a.onnx"]
    assert "--inputs" in run(*words, "--precision", "fp16,int8", status=2).error
    found = run(*words, "--precision", "fp16,int8", "--inputs", "sets")
    assert (found.precision, found.strongly_typed) == ("int8+fp16", True)
    assert "TensorRT 11" in found.stderr
    assert "QuantizeLinear" in operators("a.onnx")


def test_convert_leaves_precision_to_a_weakly_typed_builder(run, model, monkeypatch):
    monkeypatch.setattr(converting, "import_library", lambda *_: Release("tensorrt", "10.16"))
    found = run("convert", model("plain"), "--backend", "tensorrt", "-o", "a.onnx")
    assert "builder flag" in found.stderr
    assert weight_types("a.onnx") == {cases.FLOAT}


@pytest.mark.parametrize(
    ("case", "words", "advice"),
    [
        (cases.plain, "--precision int9", "Did you mean 'int8'"),
        (cases.plain, "--precision fp16,bf16", "one precision"),
        (cases.plain, "--set workspace=1GiB", "changes no graph"),
        (cases.plain, "-o a.engine", ".onnx"),
        (cases.nonzero_output, "", "no kernel"),
        (cases.truncated_file, "", ""),
        (dynamic_shapes.flattened, "--shapes x:1x1x8x8", "does not run"),
    ],
)
def test_convert_refuses_as_a_search_does(run, rtx, tmp_path, case, words, advice):
    path = cases.write(case, tmp_path)
    words = ["--backend", "tensorrt-rtx", "-o", "a.onnx", *words.split()]
    assert advice in run("convert", path, *words, status=2).stderr
    assert not list(tmp_path.glob("a.*"))


def test_convert_says_which_back_end_quantizes_convolutions(run, rtx, tmp_path):
    rng = np.random.default_rng(0)
    nodes = [cases.node("Conv", ["x", "k"], "c"), cases.node("Flatten", ["c"], "flat")]
    nodes += [cases.node("MatMul", ["flat", "w"], "y")]
    tensors = [cases.value("x", [1, 3, 4, 4])], [cases.value("y", [1, 2])]
    constants = [cases.weight(rng, "k", (8, 3, 4, 4)), cases.weight(rng, "w", (8, 2))]
    path = save(cases.model(nodes, *tensors, constants), tmp_path)
    np.save(tmp_path / "x.npy", rng.normal(size=(4, 3, 4, 4)).astype("f"))
    words = ["--backend", "tensorrt-rtx", "--precision", "int8"]
    refused = run("convert", path, *words, "--inputs", "x.npy", "-o", "a.onnx", status=2)
    assert "only with --backend tensorrt" in refused.stderr


def test_large_weights_go_into_one_file_and_the_source_is_safe(run, model, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_LARGEST_SINGLE_FILE", 0)
    wide = cases.dense(np.random.default_rng(0))
    wide.graph.initializer[0].CopyFrom(cases.weight(np.random.default_rng(0), "w", (16, 128)))
    wide.graph.output[0].CopyFrom(cases.value("y", [4, 128]))
    onnx.save(wide, "wide.onnx", save_as_external_data=True, location="b.onnx.data")
    before = {file: file.read_bytes() for file in tmp_path.glob("*.onnx*")}
    for output in ("wide.onnx", "b.onnx"):
        assert "made from" in run("convert", "wide.onnx", "-o", output, "--force", status=2).error
    assert {file: file.read_bytes() for file in tmp_path.glob("*.onnx*")} == before

    run("convert", "wide.onnx", "-o", "out/a.onnx")
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["a.onnx", "a.onnx.data"]
    assert_close("wide.onnx", "out/a.onnx", BATCHES[0], 2e-2)


@pytest.fixture
def winner(tuned, tmp_path):
    """Stores a GPU's entry for the tuned model, with its calibration."""

    def add(version, precision, backend="tensorrt", **recipe):
        record = remade(
            tuned.record,
            target=replace(TARGET, backend=backend, version=version, compute_capability="9.0"),
            outcome=replace(tuned.record.outcome, settings={"precision": precision}),
            trials=(replace(tuned.record.winner, recipe=Recipe(**recipe)),),
        )
        calibration = calibrate(tuned.model, BATCHES).write(tmp_path / CALIBRATION_FILE)
        files = [calibration, *(tuned.entry / name for name in record.files)]
        slot = tuned.store.slot(Key(record.model, record.request, record.target))
        return slot.add(record, files).folder

    return add


def test_export_writes_the_winners_graph_as_the_report_says(run, tuned, winner):
    entry = Entry.read(winner("1.4.0", "int8+fp16", "tensorrt-rtx"))
    (told,) = (i for i in instructions_for(tuned.store, entry, "demo") if "graph" in i.title)
    found = run(*shlex.split(told.code)[1:])
    assert {"QuantizeLinear", "Cast"} <= set(operators("winner.onnx"))
    assert "--onnx=winner.onnx --minShapes=x:1x16" in found.build["command"]


def test_export_keeps_the_recipe_in_the_graph_or_in_flags(run, winner):
    words = ["--format", "onnx", "-o", "a.onnx", "--force"]
    run("export", winner("11.4.0", "fp16"), *words)
    assert weight_types("a.onnx") == {cases.FLOAT16}
    run("export", winner("11.4.0", "fp16", fp32_nodes=("hidden_node",)), *words)
    assert weight_types("a.onnx") == {cases.FLOAT}
    found = run("export", winner("8.5.3", "fp16", fp32_nodes=("hidden_node",)), *words)
    assert {"--fp16", "--layerPrecisions=hidden_node:fp32"} <= set(found.build["command"].split())


@pytest.mark.parametrize("version", ["8.5.3", "11.4.0"])
def test_export_writes_a_barrier_that_no_flag_gives(run, tuned, winner, version):
    entry = Entry.read(winner(version, "fp16", barriers=("hidden_node",)))
    found = run("export", entry.folder, "--format", "onnx", "-o", "a.onnx")
    assert operators("a.onnx").count("Slice") == 2
    assert_close(tuned.model, "a.onnx", BATCHES[0], 2e-2)
    assert "not fused" not in str(found.build)
    assert "1 node not fused" in str(instructions_for(tuned.store, entry, "demo"))


def test_export_needs_the_very_model(run, tuned, model):
    words = ["export", tuned.add(model_path="gone.onnx").folder, "--format", "onnx", "-o", "a.onnx"]
    assert "--model" in run(*words, status=2).cure
    assert "not the model" in run(*words, "--model", model("plain"), status=2).error
    run(*words, "--model", tuned.model)
    assert operators("a.onnx") == operators(tuned.model)


def test_export_says_whether_it_wrote_the_graph_that_was_built(run, search, layered):
    found = search(layered(version="11.0.0"), trials=1, precision="fp16")
    words = ("-o", "winner.onnx", "--format", "onnx", "--force")
    assert "search again" not in run("export", found.entry, *words).stderr

    changed = replace(found.record.winner, graph_sha256="0" * 64)
    for trial, said in ((changed, "differs"), (replace(changed, graph_sha256=None), "no hash")):
        write_document(found.entry / "record.json", replace(found.record, trials=(trial,)))
        assert said in run("export", found.entry, *words).stderr
