"""Every command on a real CPU entry that takes uint8 pictures and returns FP16."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import tacticopt
from tacticopt.backends.tensorrt.trtexec import command_for_graph, trtexec_for
from tacticopt.core.records.commands import search_command
from tacticopt.core.records.request import InputType
from tacticopt.core.records.timing import Overheads
from tacticopt.report.summary import transfer_advice
from tacticopt.store.entry import Entry
from tests.cli.running import command
from tests.conftest import remade
from tests.data.pictures.files import class_folders
from tests.networks import residual_network, save
from tests.rewrites.narrow import run
from tests.tuning.pixels import imagenet, pixels

TYPES = ("--preprocess", "imagenet", "--input-type", "uint8", "--output-type", "fp16")


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("narrow")
    model, store = save(residual_network("batch"), folder), folder / "store"
    pictures = class_folders(folder / "pictures", (2, 2, 2))
    words = ["--dim", "batch=1:2:4", "--inputs", pictures, *TYPES, "--backend", "cpu"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TACTICOPT_LOCK_DIR", str(folder / "locks"))
        found = command("search", model, *words, "--trials", 1, "--store", store, "--json")
    entry = Entry.read(Path(json.loads(found)["entry"]))
    return SimpleNamespace(
        model=model, store=store, pictures=pictures, entry=entry.folder, record=entry.record
    )


def assert_like_the_model(logits, model, given):
    assert logits.dtype == np.float16
    assert np.allclose(logits, run(model, {"image": imagenet(given)})["logits"], atol=5e-3)


def test_load_takes_pixels_at_any_batch_in_the_range(narrow):
    with tacticopt.load(narrow.entry) as engine:
        assert [(s.dtype, s.dims) for s in engine.inputs] == [("uint8", ("batch", 16, 16, 3))]
        assert_like_the_model(engine({"image": pixels(3)})["logits"], narrow.model, pixels(3))
        with pytest.raises(tacticopt.InputError, match="takes 1x16x16x3 to 4x16x16x3"):
            engine({"image": np.zeros((1, 3, 16, 16), np.uint8)})


def test_show_and_the_report_give_the_interface(narrow, tmp_path):
    shown = " ".join(command("show", narrow.entry).split())
    assert "image 1x16x16x3 to 4x16x16x3, uint8 in HWC" in shown
    assert "Output logits float16" in shown
    command("report", narrow.entry, "--output", tmp_path / "page.html")
    assert "uint8 in HWC" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_the_repeat_command_and_a_manifest_find_the_same_entry(narrow, tmp_path):
    line = search_command(narrow.record, "--backend", "cpu", "--store", str(narrow.store), "--json")
    words = [narrow.pictures if word == "YOUR_INPUTS" else word for word in shlex.split(line)[1:]]
    assert json.loads(command(*words))["status"] == "cached"
    (tmp_path / "models.toml").write_text(
        f"""store = '{narrow.store}'
        [[models]]
        path = '{narrow.model}'
        inputs = '{narrow.pictures}'
        dim = "batch=1:2:4"
        backend = "cpu"
        preprocess = "imagenet"
        input-type = "uint8"
        output_types = {{ logits = "fp16" }}"""
    )
    command("rebuild", tmp_path / "models.toml")
    with tacticopt.load("network", narrow.store) as engine:
        assert engine.path.parent == narrow.entry


def test_verify_judges_new_pictures_and_arrays_against_the_model(narrow, tmp_path):
    np.save(tmp_path / "pixels.npy", pixels(2))
    for more in (
        ["--locate"],
        ["--inputs", narrow.pictures],
        ["--inputs", tmp_path / "pixels.npy"],
    ):
        found = json.loads(
            command("verify", narrow.entry, *more, "--max-slowdown", "1000000%", "--json")
        )
        assert 0 < found["accuracy"]["outputs"][0]["error"] < 1e-3


def test_bench_and_profile_take_the_models_shapes(narrow, tmp_path):
    shapes = "--shapes", "image:3x3x16x16"
    found = json.loads(command("bench", narrow.entry, *shapes, "--duration", "0.05s", "--json"))
    assert found["engines"][0]["shapes"] == {"image": [3, 16, 16, 3]}
    command(
        "profile", narrow.entry, *shapes, "--extract", tmp_path / "part", "--stretch", "stem_node"
    )
    assert np.load(tmp_path / "part/inputs.npz")["image"].shape == (3, 3, 16, 16)


def test_exports_and_convert_have_the_interface(narrow, tmp_path):
    command("export", narrow.entry, "--output", tmp_path / "plain")
    command("export", narrow.entry, "--format", "onnx", "--output", tmp_path / "winner.onnx")
    words = "--dim", "batch=1:2:4", "--precision", "tf32", *TYPES
    command("convert", narrow.model, *words, "--output", tmp_path / "converted.onnx")
    assert "SpaceToDepth" in {n.op_type for n in onnx.load(tmp_path / "converted.onnx").graph.node}
    for name in ("plain/model.onnx", "winner.onnx", "converted.onnx"):
        logits = run(tmp_path / name, {"image": pixels(2)})["logits"]
        assert_like_the_model(logits, narrow.model, pixels(2))
    command("export", narrow.entry, "--format", "triton", "--output", tmp_path / "triton")
    (config,) = (path.read_text() for path in tmp_path.glob("triton/*/config.pbtxt"))
    assert 'name: "image" data_type: TYPE_UINT8 dims: [16, 16, 3]' in config
    assert 'name: "logits" data_type: TYPE_FP16 dims: [24]' in config


def on_tensorrt(record, version, **request):
    return remade(
        record,
        target=replace(record.target, backend="tensorrt", version=version),
        outcome=replace(record.outcome, settings={"precision": "tf32"}),
        request=replace(record.request, **request),
    )


def test_the_trtexec_lines_have_the_layout_of_the_graph_that_they_name(narrow):
    record = on_tensorrt(narrow.record, "10.16")
    line = trtexec_for(record)
    assert {"--optShapes=image:2x3x16x16", "--outputIOFormats=fp16:chw"} < {*line.command.split()}
    assert "whose graph differs in its input types." in line.notes[0]
    exported = command_for_graph(record, Path("winner.onnx"), (), ()).command.split()
    assert {"--optShapes=image:2x16x16x3", "--outputIOFormats=fp16:chw"} < {*exported}
    halves = {"input_types": {"image": InputType("float16")}}
    assert "--inputIOFormats=fp16:chw" in trtexec_for(on_tensorrt(record, "8.5", **halves)).command
    strong = trtexec_for(on_tensorrt(record, "11.0", **halves))
    assert "IOFormats" not in strong.command
    assert "its input types, its output types" in strong.notes[0]


def test_the_options_are_named_where_transfers_pass_a_fifth_of_the_latency(narrow):
    def advice(record, upload_ms, **request):
        costs = Overheads(upload_ms=upload_ms, download_ms=0.1)
        outcome = replace(record.outcome, median_ms=1.0, overheads=costs)
        request = replace(record.request, **request)
        return transfer_advice(replace(record, outcome=outcome, request=request))

    plain = {"input_types": {}, "output_types": {}, "preprocess": None}
    assert advice(narrow.record, 0.09, **plain) is None
    assert "21%" in advice(narrow.record, 0.11, **plain)
    assert "--input-type uint8 with --preprocess" in advice(narrow.record, 0.11, **plain)
    assert advice(narrow.record, 0.5) is None
