"""Triton's configuration is read back with Triton's own schema."""

import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format

from tacticopt import InputError
from tacticopt.backends.tensorrt.trtexec import command_for_graph, trtexec_for
from tacticopt.core.records.profiles import tritons_profile
from tacticopt.core.records.record import Record
from tacticopt.core.records.request import Features, LayerPrecision, Served
from tacticopt.core.records.tensors import ShapeRange
from tacticopt.core.serial import from_json, to_json
from tacticopt.export.pbtxt import quoted
from tacticopt.export.plain import export_plain
from tacticopt.store.entry import Entry
from tacticopt.store.store import Slot
from tacticopt.store.upgrade import upgraded
from tests.conftest import remade
from tests.export.conftest import schema
from tests.serving.plans import planned
from tests.store.targets import TARGET

HOPPER = replace(TARGET, device="NVIDIA H100", compute_capability="9.0")


def test_a_plan_for_each_capability_as_it_was_timed(export, on_gpu):
    config = export(on_gpu(), on_gpu(HOPPER))
    assert (config.name, config.platform, config.max_batch_size) == ("demo", "tensorrt_plan", 8)
    assert [(t.name, t.dims, t.data_type) for t in (*config.input, *config.output)] == [
        ("x", [16], schema.TYPE_FP32),
        ("y", [16], schema.TYPE_FP32),
    ]
    assert config.instance_group[0].profile == ["0"]
    assert config.optimization.cuda.graphs
    assert [spec.batch_size for spec in config.optimization.cuda.graph_spec] == [4]
    assert set(config.cc_model_filenames) == {"8.9", "9.0"}
    assert set(config.cc_model_filenames.values()) == {p.name for p in export.folder.glob("1/*")}


def test_a_range_that_does_not_start_at_one_is_not_batched(export, on_gpu, tuned):
    request = replace(tuned.record.request, shapes={"x": ShapeRange((2, 16), (4, 16), (8, 16))})
    config = export(on_gpu(graph=False, request=request))
    assert (config.max_batch_size, config.input[0].dims) == (0, [-1, 16])
    assert not config.optimization.cuda.graphs


@pytest.mark.parametrize(("version", "dtype"), [("8.6.1", "TYPE_INT32"), ("10.0.1", "TYPE_INT64")])
def test_types_are_the_engines_own(export, on_gpu, tuned, version, dtype):
    model = tuned.record.model
    model = replace(model, inputs=(replace(model.inputs[0], dtype="int64"),))
    config = export(on_gpu(replace(TARGET, version=version), model=model))
    assert config.input[0].data_type == getattr(schema, dtype)


def test_a_name_from_a_model_stays_text():
    name = 'x" } output { name: "é\\\n'
    assert text_format.Parse(f"name: {quoted(name)}", schema.ModelConfig()).name == name


@pytest.mark.parametrize(
    ("config", "plan"),
    [
        ("max_batch_size: 2", "model.plan"),
        ('default_model_filename: "net.plan"', "net.plan"),
        ('cc_model_filenames [{key: "8.9", value: "ada.plan"}]', "ada.plan"),
    ],
)
def test_an_existing_config_stays_and_finds_the_new_version(export, on_gpu, config, plan):
    (export.folder / "7").mkdir(parents=True)
    (export.folder / "config.pbtxt").write_text(config)
    export(on_gpu())
    assert (export.folder / "config.pbtxt").read_text() == config
    assert [path.name for path in export.folder.glob("8/*")] == [plan]
    assert "config.proposed.pbtxt" in export.notices[0]


@pytest.mark.parametrize("config", ["", 'cc_model_filenames {key: "7.5" value: "t4.plan"}'])
def test_no_version_is_written_that_the_existing_config_cannot_serve(export, on_gpu, config):
    export.folder.mkdir(parents=True)
    (export.folder / "config.pbtxt").write_text(config)
    with pytest.raises(InputError, match="cc_model_filenames"):
        export(on_gpu(), on_gpu(HOPPER))
    assert [path.name for path in export.folder.iterdir()] == ["config.pbtxt"]


def test_an_engine_with_weights_beside_it_needs_its_own_folder(tuned, tmp_path):
    (weights := tmp_path / "model.weights").write_text("weights")
    entry = Slot(tuned.entry.parent).add(tuned.record, [tuned.engine, weights])
    with pytest.raises(InputError, match="folder of its own"):
        export_plain(entry, tuned.store, tmp_path / "out" / "net.onnx")
    assert len(export_plain(entry, tuned.store, tmp_path / "out")) == 3


def test_one_server_gets_the_newest_tensorrt_alone(export, on_gpu):
    old = on_gpu(replace(HOPPER, version="8.6.1"), created="2001-01-01T00:00:00+00:00")
    assert set(export(old, on_gpu()).cc_model_filenames) == {"8.9"}
    assert str(old.folder) in export.notices[0]


def test_what_triton_cannot_serve_is_refused_before_anything_is_written(export, on_gpu):
    with pytest.raises(InputError, match="RTX"):
        export(on_gpu(replace(TARGET, backend="tensorrt-rtx")))
    with pytest.raises(InputError, match="differ"):
        export(on_gpu(), on_gpu(HOPPER, graph=False))
    assert not export.folder.exists()


def test_the_processors_entry_goes_to_the_onnx_runtime_back_end(export, tuned):
    config = export(Entry.read(tuned.entry))
    assert config.platform == "onnxruntime_onnx"
    assert (export.folder / "1" / config.default_model_filename).exists()


def test_plain_files_replace_nothing_unasked(tuned, tmp_path):
    entry = replace(Entry.read(tuned.entry), record=replace(tuned.record, cache_file="inputs.npz"))
    output = tmp_path / "out" / "net.engine"
    for _ in range(2):
        names = [p.name for p in export_plain(entry, tuned.store, output)]
        assert names == ["net.engine", "net.engine.json", "net.inputs.npz"]
    output.write_text("mine")
    with pytest.raises(InputError, match="--force"):
        export_plain(entry, tuned.store, output)
    export_plain(entry, tuned.store, output, force=True)
    assert output.read_bytes() == tuned.engine.read_bytes()


@pytest.mark.parametrize(
    ("version", "settings", "flags"),
    [
        (
            "8.5.3.1",
            {"min_timing_iterations": 4, "workspace": "1GiB", "tactic_heuristic": True},
            "--fp16 --avgTiming=1 --minTiming=4 --memPoolSize=workspace:1024 --heuristic "
            "--useCudaGraph",
        ),
        (
            "10.16.1.11",
            {"precision": "fp32", "aux_streams": 0, "tiling": "full", "tactic_sources": "no-jit"},
            "--noTF32 --avgTiming=1 --maxAuxStreams=0 --tilingOptimizationLevel=3 "
            "--tacticSources=-JIT_CONVOLUTIONS --useCudaGraph",
        ),
        ("11.1.0.1", {"cuda_graph": False, "aux_streams": "auto"}, "--avgTiming=1 --noCudaGraph"),
    ],
)
def test_the_trtexec_command_speaks_its_versions_flags(tuned, version, settings, flags):
    settings = {"precision": "fp16", "avg_timing_iterations": 1, "cuda_graph": True, **settings}
    outcome, target = (
        replace(tuned.record.outcome, settings=settings),
        replace(TARGET, version=version),
    )
    found = trtexec_for(remade(tuned.record, outcome=outcome, target=target, model_path="a b.onnx"))
    shapes = ["--minShapes=x:1x16", "--optShapes=x:4x16", "--maxShapes=x:8x16"]
    assert shlex.split(found.command)[:-2] == [
        "trtexec",
        "--onnx=a b.onnx",
        *shapes,
        *flags.split(),
    ]
    assert any("its casts to fp16" in note for note in found.notes) == version.startswith("11")


def test_triton_gets_every_profile_and_a_graph_for_each(export, with_profiles):
    config = export(with_profiles)
    assert config.instance_group[0].profile == ["0", "1", "2"]
    assert [each.batch_size for each in config.optimization.cuda.graph_spec] == [1, 4]


def test_triton_picks_the_profiles_that_were_timed(export, with_profiles):
    profiles = with_profiles.record.build.profiles
    assert [tritons_profile(profiles, {"x": (size, 16)}, True) for size in (1, 4, 5)] == [1, 2, 0]
    export(with_profiles)
    assert export.notices == []


def test_a_tie_in_an_engine_of_the_first_release_is_announced(export, with_profiles):
    stored = to_json(replace(with_profiles.record, environment={"tacticopt": "0.1.0"}))
    del stored["build"]
    export(replace(with_profiles, record=from_json(Record, upgraded(Record, stored))))
    (notice,) = export.notices
    assert "x:4x16 on optimization profile 0, and it was timed on profile 2" in notice


def test_tritons_distance_holds_each_dimension_against_the_one_before():
    short, long = ({"x": ShapeRange((1, 8), (1, size), (1, 512))} for size in (16, 512))
    assert tritons_profile([long, short], {"x": (1, 512)}, is_batched=True) == 1


def test_a_batch_limit_leaves_out_the_profiles_above_it(export, with_profiles):
    config = export(planned(with_profiles, max_batch=2))
    assert config.instance_group[0].profile == ["0", "1"]
    assert [each.batch_size for each in config.model_warmup] == [1, 2]


def test_the_plan_becomes_instances_a_batcher_and_a_graph_for_each_size(export, on_gpu):
    config = export(planned(on_gpu(), max_batch=6, contexts=3))
    assert (config.max_batch_size, config.instance_group[0].count) == (6, 3)
    assert config.dynamic_batching.preferred_batch_size == [6]
    assert config.dynamic_batching.max_queue_delay_microseconds == 250
    assert [each.batch_size for each in config.optimization.cuda.graph_spec] == [1, 2, 3, 4, 5, 6]
    assert sorted(each.batch_size for each in config.model_warmup) == [1, 4, 6]
    assert "refuses a larger request" in export.notices[0]


def test_graphs_name_the_other_dimensions_where_those_are_dynamic(export, on_gpu, tuned):
    request = replace(tuned.record.request, shapes={"x": ShapeRange((1, 8), (4, 12), (8, 16))})
    graphs = export(planned(on_gpu(request=request), max_batch=4)).optimization.cuda.graph_spec
    assert [(each.batch_size, *each.input["x"].dim) for each in graphs[-2:]] == [(4, 16), (4, 12)]


@pytest.mark.parametrize("origin", ["served", "inputs"])
def test_a_mix_gets_the_graphs_that_it_was_planned_with(export, on_gpu, tuned, origin):
    request = replace(tuned.record.request, shapes={"x": ShapeRange((1, 8), (4, 12), (8, 16))})
    mix = (Served({"x": (1, 16)}, 0.7), Served({"x": (1, 9)}, 0.3))
    config = export(planned(on_gpu(request=request), max_batch=2, mix=mix, origin=origin))
    graphs = [(s.batch_size, *s.input["x"].dim) for s in config.optimization.cuda.graph_spec]
    is_sample = origin == "inputs"
    assert graphs == ([] if is_sample else [(1, 16), (2, 16), (1, 9), (2, 9)])
    assert config.optimization.cuda.graphs != is_sample
    assert any("no CUDA graphs" in notice for notice in export.notices) == is_sample
    assert {each.inputs["x"].dims[0] for each in config.model_warmup} == {12 if is_sample else 16}


def test_several_gpus_get_the_plan_of_the_slowest(export, on_gpu):
    fast = planned(on_gpu(HOPPER), contexts=4, rate_per_s=9000.0, max_batch=8)
    assert export(planned(on_gpu(), max_batch=8), fast).instance_group[0].count == 2
    assert TARGET.device in export.notices[0]


@pytest.mark.parametrize(("rows", "max_batch_size", "dims"), [(1, 1, [16]), (4, 0, [4, 16])])
def test_a_fixed_batch_keeps_its_graph_or_is_told_so(
    export, on_gpu, tuned, monkeypatch, rows, max_batch_size, dims
):
    sets = [[{name: np.ones((rows, 16), "f")}] for name in "xy"]
    monkeypatch.setattr(Entry, "checked_sets", lambda entry: sets)
    request = replace(tuned.record.request, shapes={"x": ShapeRange(*[(rows, 16)] * 3)})
    config = export(on_gpu(request=request))
    assert (config.max_batch_size, config.input[0].dims) == (max_batch_size, dims)
    assert [each.batch_size for each in config.optimization.cuda.graph_spec] == [1] * (rows == 1)
    assert ["gain is lost" in notice for notice in export.notices] == [True] * (rows > 1)


def test_an_earlier_exports_config_follows_the_plan_until_it_is_edited(export, on_gpu):
    assert not export(entry := on_gpu()).HasField("dynamic_batching")
    assert export(planned(entry)).instance_group[0].count == 2
    with (export.folder / "config.pbtxt").open("a") as file:
        file.write("response_cache { enable: true }\n")
    assert export(planned(entry, contexts=3)).instance_group[0].count == 2
    assert "count: 3" in (export.folder / "config.proposed.pbtxt").read_text()


def test_trtexec_gets_profiles_and_routes_and_a_note_on_the_rest(with_profiles):
    found = trtexec_for(with_profiles.record)
    assert "--profile=1 --minShapes=x:1x16 --optShapes=x:1x16 --maxShapes=x:1x16" in found.command
    assert "--setBuildRoute=-fuse=on" in found.command
    assert found.notes[0].endswith("fold_stem, its casts to fp16, 2 nodes in FP32.")


@pytest.mark.parametrize("version", ["8.5.3.1", "8.6.1.6", "9.0.1.4"])
def test_trtexec_8_is_given_one_profile(with_profiles, version):
    record = remade(with_profiles.record, target=replace(TARGET, version=version))
    for found in (trtexec_for(record), command_for_graph(record, Path("w.onnx"), (), ())):
        is_old = version.startswith("8")
        assert ("--profile" in found.command) != is_old
        assert found.command.count("--maxShapes") == (1 if is_old else 3)
        assert "--maxShapes=x:8x16" in found.command
        assert ("its profiles for x:1x16; x:4x16" in " ".join(found.notes)) == is_old


def with_features(entry, version="10.16.1.11", plugins=(), settings=(), **features):
    record = entry.record
    record = remade(
        record,
        request=replace(record.request, features=Features(**features)),
        target=replace(record.target, version=version),
        outcome=replace(record.outcome, settings=record.outcome.settings | dict(settings)),
        plugins=plugins,
    )
    return replace(entry, record=record)


@pytest.mark.parametrize(
    ("given", "flags"),
    [
        ({"refit": True, "strip_weights": True}, "--refit --stripWeights"),
        ({"hardware_compatibility": "same-compute-capability"}, "=sameComputeCapability"),
        ({"weight_streaming": True, "weight_budget": "1KiB"}, "--weightStreamingBudget=1024B"),
        ({"dla_core": 0, "preview": {"profilesharing": False}}, "=0 --preview=-profileSharing0806"),
        ({"input_formats": {"x": "hwc"}}, "--inputIOFormats=fp32:hwc"),
        ({"output_formats": {"y": "hwc"}, "version": "11.1"}, "--outputIOFormats=hwc"),
        ({"layer_precisions": (LayerPrecision("a", "fp32"),)}, "=obey --layerPrecisions=a:fp32"),
        (
            {"layer_precisions": (LayerPrecision("a", "fp32"),), "settings": {"precision": "int8"}},
            "=prefer --layerPrecisions=a:fp32",
        ),
        ({"embed_plugins": True, "plugins": ("a.so", "b.py")}, "--setPluginsToSerialize=a.so --"),
        ({"settings": {"strongly_typed": True, "max_tactics": 32}}, "--stronglyTyped --maxTactics"),
    ],
    ids=str,
)
def test_the_trtexec_command_has_the_builder_features(with_profiles, given, flags):
    command = trtexec_for(with_features(with_profiles, **given).record).command
    assert flags in command
    assert "b.py" not in command
    assert not {"--fp16", "--stronglyTyped"} <= set(command.split())


def test_triton_is_told_of_formats_and_dla_and_refuses_stripped_weights(export, with_profiles):
    features = {"input_formats": {"x": "hwc"}, "dla_core": 1, "version_compatible": True}
    config = export(with_features(with_profiles, **features))
    assert [each.is_non_linear_format_io for each in (*config.input, *config.output)] == [1, 0]
    assert config.instance_group[0].secondary_devices[0].device_id == 1
    assert any("version-compatible=true" in notice for notice in export.notices)
    with pytest.raises(InputError, match="stripped"):
        export(with_features(with_profiles, strip_weights=True))


@pytest.mark.parametrize(("output_axis", "max_batch_size"), [(0, 8), (1, 0)])
def test_a_batch_must_lead_the_outputs_whatever_they_call_it(
    export, on_gpu, tuned, output_axis, max_batch_size
):
    (output,), (batch,) = (model := tuned.record.model).outputs, tuned.record.dimensions
    renamed = replace(model, outputs=(replace(output, dims=("unk__7", *output.dims[1:])),))
    dimensions = (replace(batch, outputs={"y": output_axis}),)
    assert export(on_gpu(model=renamed, dimensions=dimensions)).max_batch_size == max_batch_size


def test_tritons_model_is_named_after_the_entry_that_it_holds(tuned, command, tmp_path):
    for day, name in enumerate(("older", "newer"), 1):
        request = replace(tuned.record.request, tolerance=day / 10)
        tuned.add(name, request=request, created=f"2030-01-0{day}T00:00:00+00:00")
    command("export", "older", "newer", "--store", "store", "--format", "triton", "-o", "served")
    assert [path.name for path in (tmp_path / "served").iterdir()] == ["newer"]
