"""Triton gets a new version only if the configuration that a user has edited can serve it."""

# The fixtures of the other export tests are imported, and then taken as arguments.

from dataclasses import replace

import numpy as np
import pytest
from google.protobuf import text_format

from tacticopt import InputError
from tacticopt.core.records.request import Served
from tacticopt.core.records.tensors import ShapeRange
from tacticopt.export.pbtxt import parse, quoted
from tacticopt.export.triton import export_triton
from tacticopt.store.entry import Entry
from tests.conftest import remade
from tests.export.conftest import schema
from tests.serving.plans import planned

X = 'input { name: "x" data_type: TYPE_FP32 dims: 16 }'
Y = 'output [ { name: "y", data_type: TYPE_FP32, dims: [ 16 ] } ]'
BOTH = f"max_batch_size: 4 {X} {Y}"


def warm_up(name="x", dims=16, batch=1, data_type="TYPE_FP32", data="zero_data: true"):
    value = f"data_type: {data_type} dims: {dims} {data}"
    return f'model_warmup {{ batch_size: {batch} inputs {{ key: "{name}" value {{ {value} }} }} }}'


@pytest.fixture
def under(tmp_path):
    """Exports under a user's configuration. Returns the refusal, or None."""

    def run(config, entry):
        (folder := tmp_path / "repository" / "demo").mkdir(parents=True, exist_ok=True)
        (folder / "config.pbtxt").write_text(config)
        before = set(folder.rglob("*"))
        refusal = None
        try:
            export_triton([entry], folder.parent, "demo", lambda notice: None)
        except InputError as error:
            refusal = error
        assert (folder / "config.pbtxt").read_text() == config
        assert (set(folder.rglob("*")) == before) == bool(refusal)
        assert not refusal or "move it away" in refusal.cure
        return refusal and refusal.cause

    return run


def test_a_config_that_cannot_serve_is_refused_with_its_fault(under, on_gpu):
    entry = on_gpu()
    faults = {
        BOTH.replace('"x"', "'features'"): "has an input 'features'",
        BOTH.replace('"y"', '"scores"'): "lacks the output 'y'",
        BOTH.replace("TYPE_FP32", "TYPE_FP16", 1): "'x' as TYPE_FP16",
        BOTH.replace("dims: 16", "dims: 12"): "'x' with dims [12]",
        BOTH.replace("dims: 16", "dims: -1"): "'x' with dims [-1]",
        BOTH.replace("[ 16 ]", "[ 4, 4 ]"): "'y' with dims [4, 4]",
        BOTH.replace("dims: 16", "dims: 16 is_shape_tensor: true"): "is_shape_tensor",
        BOTH.replace("size: 4", "size: 0"): "'x' with dims [16]",
        BOTH.replace("size: 4", "size: 9"): "takes at most 8",
        f'{BOTH} name: "other"': "must be 'demo'",
        f'{BOTH} backend: "onnxruntime"': "must be 'tensorrt'",
        f"{BOTH} instance_group < kind: KIND_CPU >": "needs a GPU",
        f'{BOTH} instance_group {{ profile: ["0", "1"] }}': "lists profile 1",
        f'{BOTH} default_model_filename: "../model.plan"': "no plain name",
        f'{BOTH} sequence_batching {{ state {{ input_name: "h" output_name: "y" }} }}': "input 'h'",
        f"{BOTH} {warm_up(name='old')}": "warm-up feeds 'old'",
        f"{BOTH} {warm_up(dims=8)}": "the shape [1, 8]",
        f"{BOTH} {warm_up(batch=9)}": "the shape [9, 16]",
        f"{BOTH} {warm_up(data_type='TYPE_INT32')}": "as TYPE_INT32",
        f"{BOTH} input {{": "cannot be read",
        "max_batch_size: many": "cannot be read",
    }
    for config, fault in faults.items():
        assert fault in (under(config, entry) or "served"), config


def test_a_config_that_can_serve_is_kept(under, on_gpu, tuned):
    entry = on_gpu()
    for config in (
        "",
        f'{BOTH} {warm_up(batch=4)} # name: "z" data_type: TYPE_UINT8',
        BOTH.replace("dims: 16", "dims: [4, 4] reshape { shape: 16 }"),
        f"{X} {Y}".replace("dims: 16", "dims: [2, 16]").replace("[ 16 ]", "[ -1, 16 ]"),
        'max_batch_size: 8 sequence_batching { state { input_name: "x" output_name: "y" } }',
    ):
        assert under(config, entry) is None, config
    assert under('backend: "onnxruntime" max_batch_size: 8', Entry.read(tuned.entry)) is None


def test_our_own_config_serves_with_a_comment_added(under, export, with_profiles, tuned):
    for entry in (planned(with_profiles), Entry.read(tuned.entry)):
        (export.folder / "config.pbtxt").unlink(missing_ok=True)
        export(entry)
        assert under((export.folder / "config.pbtxt").read_text() + "# ours\n", entry) is None


def test_profiles_must_fit_the_batch_limit(under, on_gpu, tuned):
    served = tuple(Served({"x": (size, 16)}, 0.5) for size in (1, 4))
    outcome = replace(tuned.record.outcome, settings={"precision": "fp16", "profiles": "exact"})
    entry = on_gpu(request=replace(tuned.record.request, served=served))
    entry = replace(entry, record=remade(entry.record, outcome=outcome))
    assert "only batches above" in under('max_batch_size: 2 instance_group {profile: "2"}', entry)
    assert "None of its" in under('max_batch_size: 2 instance_group {profile: "1"}', entry)


def test_an_axis_that_is_no_batch_is_not_joined(under, on_gpu, tuned):
    shapes = {"x": ShapeRange((2, 16), (4, 16), (8, 16))}
    entry = on_gpu(request=replace(tuned.record.request, shapes=shapes))
    assert "no batch axis" in under(BOTH, entry)
    assert "would join requests" in under("instance_group { count: 2 }", entry)
    (batch,) = tuned.record.dimensions
    steps = on_gpu(dimensions=(replace(batch, objection="its rows are steps"),))
    assert "its rows are steps" in under(BOTH, steps)


def test_warm_up_ids_must_lie_in_the_new_table(under, on_gpu, tuned, tmp_path):
    model = tuned.record.model
    ids = replace(model.inputs[0], dtype="int32", table_rows=50)
    entry = on_gpu(model=replace(model, inputs=(ids,)))
    config = "max_batch_size: 1 " + warm_up(data_type="TYPE_INT32", data='input_data_file: "ids"')
    (folder := tmp_path / "repository/demo/warmup").mkdir(parents=True)
    np.full(16, 50, "int32").tofile(folder / "ids")
    assert "values that the engine does not take" in under(config, entry)
    np.full(16, 49, "int32").tofile(folder / "ids")
    assert under(config, entry) is None


@pytest.mark.parametrize(
    ("plan", "names"),
    [(b"x y x__passthrough", ["x", "y", "x__passthrough"]), (b"__x y x", ["__x", "y", "x"])],
)
def test_an_input_that_is_an_output_has_the_plans_names(
    export, on_gpu, tuned, monkeypatch, plan, names
):
    sets = [[{name: np.ones((4, 16), "f") for name in side}] for side in ("x", "yx")]
    monkeypatch.setattr(Entry, "checked_sets", lambda entry: sets)
    tuned.engine.write_bytes(plan)
    model = tuned.record.model
    config = export(on_gpu(model=replace(model, outputs=(*model.outputs, *model.inputs))))
    assert [tensor.name for tensor in (*config.input, *config.output)] == names
    assert list(config.model_warmup[0].inputs) == names[:1]
    assert f"returns it as {names[-1]!r}" in export.notices[0]


def test_names_are_read_as_protobuf_reads_them():
    for spelled in (quoted('a" } é\\\n#'), "'é' \"\\x41\\t\""):
        text = f"name: {spelled};"
        assert parse(text).text("name") == text_format.Parse(text, schema.ModelConfig()).name
