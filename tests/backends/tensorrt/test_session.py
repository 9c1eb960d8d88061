"""The session's own logic (binding, graphs, types, memory), on a stand-in and on a GPU."""

from contextlib import closing

import numpy as np
import onnxruntime
import pytest

from tacticopt import BackendError, InputError
from tacticopt.backends.preparation import prepare_and_build
from tacticopt.backends.protocol import EngineFiles
from tacticopt.backends.tensorrt.build import parsing
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.backends.tensorrt.library import Library
from tacticopt.data.shapes.resolve import ShapeOptions
from tacticopt.data.synthetic import make_inputs
from tests import cases
from tests.backends.engines import also_real
from tests.backends.sources import source_of
from tests.fakes.driver import HostDriver
from tests.networks import save


def assert_graph_launches(runtime, count):
    """Only the stand-in counts them."""
    if isinstance(runtime.driver, HostDriver):
        assert runtime.driver.graph_launches == count


def assert_right(runtime, source, inputs, outputs):
    expected = onnxruntime.InferenceSession(str(source.path)).run(None, inputs)
    assert list(outputs) == [spec.name for spec in source.model.outputs]
    for found, wanted in zip(outputs.values(), expected, strict=True):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        # A GPU multiplies in TF32.
        atol = 1e-5 if isinstance(runtime.driver, HostDriver) else 5e-3 * abs(wanted).max()
        np.testing.assert_allclose(found, wanted, atol=atol)


@pytest.mark.parametrize("name", [case.__name__ for case in cases.VALID])
def test_outputs_keep_the_models_names_types_and_values(runtime, built, name):
    source, plan = built(name)
    sets = make_inputs(source.model.inputs, source.request.shapes)
    with closing(runtime.open(plan)) as session:
        results = [session.run(inputs) for inputs in sets]
    for inputs, outputs in zip(sets, results, strict=True):
        assert_right(runtime, source, inputs, outputs)
    has_fixed_shapes = name not in ("nonzero_output", "nms_output")
    assert_graph_launches(runtime, (2 if has_fixed_shapes else 0))


@pytest.mark.parametrize("is_of_an_earlier_release", [False, True])
def test_an_input_that_is_also_an_output_keeps_its_name(
    runtime, tmp_path, monkeypatch, is_of_an_earlier_release
):
    x, y = (cases.value(name, [2, 4]) for name in "xy")
    path = save(cases.model([cases.node("Relu", ["x"], "y")], [x], [y, x]), tmp_path)
    builder = TensorRTBuilder(runtime.library, runtime.driver)
    source = source_of(path, builder, tmp_path)
    if is_of_an_earlier_release:
        monkeypatch.setattr(parsing, "echoed", lambda model: [])
    prepare_and_build(builder, source, settings := {"precision": "tf32"}, tmp_path)
    plan = EngineFiles(tmp_path / "model.engine", None, settings, source.model.outputs)
    inputs = make_inputs(source.model.inputs, source.request.shapes)[0]
    with closing(runtime.open(plan)) as session:
        assert_right(runtime, source, inputs, session.run(inputs))
        names = ["__x", "y", "x"] if is_of_an_earlier_release else ["x", "y", "x__passthrough"]
        assert list(runtime.library.trt.engines[-1].specs) == names


@also_real
def test_an_input_that_is_also_an_output_keeps_its_range(runtime, tmp_path):
    x, y = (cases.value(name, ["batch", 4]) for name in "xy")
    path = save(cases.model([cases.node("Relu", ["x"], "y")], [x], [y, x]), tmp_path)
    builder = TensorRTBuilder(runtime.library, runtime.driver)
    source = source_of(path, builder, tmp_path, ["batch=1:2:4"])
    prepare_and_build(builder, source, settings := {"precision": "tf32"}, tmp_path)
    plan = EngineFiles(tmp_path / "model.engine", None, settings, source.model.outputs)
    inputs = make_inputs(source.model.inputs, source.request.shapes)[0]
    with closing(runtime.open(plan)) as session:
        assert session.interface()[1] == source.request.shapes
        assert_right(runtime, source, inputs, session.run(inputs))


@also_real
def test_a_graph_is_never_replayed_for_other_shapes(runtime, built):
    source, plan = built("open_batch", dims=["batch=1:4:64"])
    with closing(runtime.open(plan)) as session:
        for batch in (4, 4, 64, 64, 4, 1, 4):
            inputs = {"x": np.random.default_rng(batch).normal(size=(16, batch)).astype("f").T}
            assert_right(runtime, source, inputs, session.run(inputs))
    assert_graph_launches(runtime, 2)


@also_real
def test_new_values_of_a_shape_input_are_bound_anew(runtime, built):
    shapes = ShapeOptions(None, "target:4x4", "target:8x8", "target:16x16")
    _, plan = built("shape_tensor_input", shapes=shapes)
    with closing(runtime.open(plan)) as session:
        for target in ((8, 8), (8, 8), (4, 16)):
            outputs = session.run({"x": np.ones((4, 16), "f"), "target": np.array(target)})
            assert outputs["y"].shape == target


def test_a_refused_capture_falls_back_to_plain_launches(runtime, built):
    source, plan = built("plain")
    runtime.library.trt.refuses_capture = True
    inputs = make_inputs(source.model.inputs, {})[0]
    with closing(runtime.open(plan)) as session:
        assert session.prepare(inputs) is False
        assert_right(runtime, source, inputs, session.run(inputs))


def test_times_leave_out_the_transfers(runtime, built):
    source, plan = built("plain")
    with closing(runtime.open(plan)) as session:
        assert session.prepare(make_inputs(source.model.inputs, {})[0]) is True
        assert session.time(3) + session.time_queued(40) == pytest.approx([0.5] * 43)
        assert session.overheads().upload_ms == pytest.approx(0.001)


@pytest.mark.parametrize("tries_a_graph", [False, True])
def test_layers_are_timed_without_a_graph_where_that_fails(
    runtime, built, monkeypatch, tries_a_graph
):
    monkeypatch.setattr(Library, "profiles_graphs", tries_a_graph)
    source, plan = built("plain")
    with closing(runtime.open(plan)) as session:
        session.prepare(make_inputs(source.model.inputs, {})[0])
        assert [layer.ms for layer in session.layers(3)][:2] == pytest.approx([0.1, 0.2])


def test_ids_that_an_int32_engine_cannot_hold_are_refused(runtime, built):
    source, plan = built("token_ids")
    inputs = make_inputs(source.model.inputs, source.request.shapes)[0]
    inputs["input_ids"][0, 0] = 2**32
    with closing(runtime.open(plan)) as session, pytest.raises(InputError, match="fit int32"):
        session.run(inputs)


def test_every_rtx_load_uses_the_runtime_cache(runtime, built):
    _, plan = built("open_batch", dims=["batch=1:4:8"], specialization="eager")
    for _ in range(2):
        with closing(runtime.open(plan)) as session:
            session.save_cache()
    first, second = runtime.library.trt.runtime_configs
    assert (first.cache.given, second.cache.given) == (None, b"kernels")
    assert second.dynamic_shapes_kernel_specialization_strategy.name == "EAGER"


def test_a_plan_that_does_not_load_gives_tensorrts_reason(runtime, built):
    _, plan = built("plain")
    plan.engine.write_bytes(b"junk")
    with pytest.raises(BackendError, match="Magic tag does not match"):
        runtime.open(plan)


def test_each_call_takes_the_narrowest_profile_and_keeps_its_graph(runtime, model, tmp_path):
    builder = TensorRTBuilder(runtime.library, runtime.driver)
    serve = ["batch=1", "batch=4", "batch=8"]
    source = source_of(model("open_batch"), builder, tmp_path, serve=serve)
    settings = {"precision": "tf32", "cuda_graph": True, "profiles": "exact"}
    prepare_and_build(builder, source, settings, tmp_path)
    plan = EngineFiles(tmp_path / "model.engine", None, settings, source.model.outputs)
    with closing(runtime.open(plan)) as session:
        for batch in (4, 1, 3, 8) * 2:
            inputs = {"x": np.random.default_rng(batch).normal(size=(batch, 16)).astype("f")}
            assert_right(runtime, source, inputs, session.run(inputs))
    contexts = runtime.library.trt.contexts
    assert [(each.profile, each.shapes["x"][0]) for each in contexts] == [
        (0, 3),
        (2, 4),
        (1, 1),
        (3, 8),
    ]
    assert_graph_launches(runtime, 4)


@also_real
def test_a_graph_can_be_set_aside_to_time_plain_launches(runtime, built):
    source, plan = built("plain")
    inputs = make_inputs(source.model.inputs, {})[0]
    with closing(runtime.open(plan)) as session:
        assert [session.prepare(inputs), session.prepare(inputs, plainly=True)] == [True, False]
        session.time(3)
        assert_graph_launches(runtime, 0)


@also_real
def test_contexts_share_the_weights_and_nothing_else(runtime, built):
    source, plan = built("open_batch", ["batch=1:4:8"])
    first = runtime.open(plan)
    with closing(first.new_context()) as second:
        small, large = ({"x": np.full((rows, 16), rows, "f")} for rows in (2, 8))
        for _ in range(3):
            assert_right(runtime, source, small, first.run(small))
            assert_right(runtime, source, large, second.run(large))
        # Each kept its own binding, and so its CUDA graph.
        assert_graph_launches(runtime, 4)
        assert first._loaded is second._loaded
        assert first._stream is not second._stream
        first.close()
        assert_right(runtime, source, small, second.run(small))
    assert second._loaded.engine is None


def test_before_tensorrt_10_a_context_with_dynamic_shapes_loads_the_engine_again(
    runtime, built, monkeypatch
):
    source, plan = built("open_batch", ["batch=1:4:8"])
    monkeypatch.setattr(Library, "binds_profiles", True)
    with closing(runtime.open(plan)) as first, closing(first.new_context()) as second:
        assert first._loaded is not second._loaded
        assert_right(runtime, source, inputs := {"x": np.ones((2, 16), "f")}, second.run(inputs))


@also_real
def test_in_tritons_place_each_batch_size_keeps_its_graph_until_a_buffer_moves(runtime, built):
    source, plan = built("open_batch", ["batch=1:4:64"])
    with closing(runtime.open(plan)) as session:
        session.run_as_triton(is_batched=True)
        for seed, rows in enumerate([8, 3, 1] * 3 + [64, 8]):
            inputs = {"x": np.random.default_rng(seed).normal(size=(rows, 16)).astype("f")}
            assert_right(runtime, source, inputs, session.run(inputs))
    assert_graph_launches(runtime, 6)


@also_real
def test_a_context_sends_no_detailed_nvtx_ranges(runtime, built, rtx):
    with closing(runtime.open(built("plain")[1])) as session:
        assert session._execution.context.nvtx_verbosity == rtx.trt.ProfilingVerbosity.NONE
