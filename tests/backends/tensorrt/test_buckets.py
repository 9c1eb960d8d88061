"""A session with buckets, on a stand-in and on a GPU."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest

from tacticopt.backends.device_caller import DeviceCaller
from tacticopt.backends.preparation import pack_and_build, prepare_and_build
from tacticopt.backends.protocol import EngineFiles
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.backends.tensorrt.run import buffers
from tacticopt.core.records.buckets import Buckets, Padding
from tacticopt.core.records.packing import PACKED_ROWS, SPANS, TEXTS, Packing
from tacticopt.core.records.recipe import Recipe
from tacticopt.core.records.traffic import Traffic
from tests import cases, encoders, padded_models
from tests.backends.engines import also_real
from tests.backends.sources import source_of
from tests.fakes.driver import HostDriver, HostStream, memory_at
from tests.networks import save

# For each model: the axes of its inputs and outputs that have the length, and the fills.
LENGTHS = {
    "self_attention": ({"ids": (1,), "mask": (1,)}, {"y": (1,)}, {}),
    "pad_token": ({"ids": (1,)}, {}, {"ids": 1}),
    "pairs": ({"x": (1,)}, {"y": (1, 2)}, {}),
    "decoder": ({"past": (1,), "mask": (1,)}, {"present": (1,)}, {}),
}
SHAPES = [(8, 39), (1, 1), (3, 17), (3, 18), (2, 20), (3, 9), (7, 30), (1, 8), (3, 17), (2, 2)]


def plan_of(runtime, path, dims):
    builder = TensorRTBuilder(runtime.library, runtime.driver)
    source = source_of(path, builder, path.parent, dims)
    settings = {"precision": "tf32", "cuda_graph": True, "specialization": "lazy"}
    prepare_and_build(builder, source, settings, path.parent)
    return source, EngineFiles(path.parent / "model.engine", None, settings, source.model.outputs)


def bucketed(runtime, name, folder, pads_length=True):
    source, plan = plan_of(runtime, padded_models.write(name, folder), padded_models.dims_of(name))
    inputs, outputs, fills = LENGTHS[name]
    rows = [{spec.name: (0,) for spec in specs} for specs in (source.model.inputs, plan.outputs)]
    batch = Padding("batch", rows[0], *rows, sizes=(3, 8))
    places = dict(list(inputs.items())[:1])
    length = Padding("length", places, inputs, outputs, name == "decoder", sizes=(8, 20, 39))
    calls = (padded_models.call(name, *sizes) for sizes in product(batch.sizes, length.sizes))
    ready = tuple({name: array.shape for name, array in each.items()} for each in calls)
    largest = {name: each.max for name, each in source.request.shapes.items()}
    buckets = Buckets((batch, length), fills, largest, ready)
    return source, replace(plan, buckets=buckets if pads_length else Buckets((batch,), {}, largest))


def assert_right(source, calls, answers):
    reference = onnxruntime.InferenceSession(str(source.path))
    for inputs, outputs in zip(calls, answers, strict=True):
        for found, wanted in zip(outputs.values(), reference.run(None, inputs), strict=True):
            np.testing.assert_allclose(found, wanted, atol=5e-3 * abs(wanted).max(), strict=True)
            assert found.flags.c_contiguous


@also_real
@pytest.mark.parametrize("name", LENGTHS)
def test_calls_in_any_order_keep_their_answers_and_launch_only_graphs(runtime, name, tmp_path):
    source, plan = bucketed(runtime, name, tmp_path)
    calls = [padded_models.call(name, *sizes, seed) for seed, sizes in enumerate(SHAPES)]
    session = runtime.open(plan)
    with closing(DeviceCaller(session)) as caller, closing(session):
        session.make_ready()
        session._execution._enqueue = lambda stream: pytest.fail("TensorRT was asked to run")
        assert_right(source, calls, list(map(session.run, calls)))
        with session.driver.activate():
            answers = caller.answers([caller.uploaded(each, ()) for each in calls])
        assert_right(source, calls, answers)
        assert_right(source, calls[::-1], list(map(session.run, calls[::-1])))


@also_real
def test_a_shape_that_recurs_keeps_its_graph_between_others(runtime, tmp_path):
    source, plan = bucketed(runtime, "self_attention", tmp_path, pads_length=False)
    shapes = [(8, 40), *3 * [(2, 17), (3, 5), (5, 33)]]
    calls = [
        padded_models.call("self_attention", *sizes, seed) for seed, sizes in enumerate(shapes)
    ]
    with closing(runtime.open(plan)) as session:
        answers = list(map(session.run, calls[:-3]))
        session._execution._enqueue = lambda stream: pytest.fail("TensorRT was asked to run")
        assert_right(source, calls, [*answers, *map(session.run, calls[-3:])])


def test_a_replay_takes_shapes_outside_the_buckets_as_new(runtime, tmp_path):
    _, plan = bucketed(runtime, "self_attention", tmp_path, pads_length=False)
    calls = [padded_models.call("self_attention", 3, length) for length in (40, 5, 17)]
    with closing(runtime.open(plan)) as session:
        assert [len(session.replay(calls)) for _ in range(3)] == [3, 3, 3]
    assert runtime.driver.graph_launches == 0


@also_real
@pytest.mark.parametrize(("batch", "primed"), [("1:8:32", 8), ("1:1:32", 32)])
def test_a_first_call_of_one_row_spoils_no_later_call(runtime, tmp_path, batch, primed):
    random, shapes = np.random.default_rng(0), {"weight": (384, 384), "bias": (384,)}
    stored = [cases.constant(name, random.normal(0, 0.1, shape)) for name, shape in shapes.items()]
    nodes = [cases.node("Gemm", ["x", *shapes], "sum", transB=1), cases.node("Tanh", ["sum"], "y")]
    ends = ([cases.value(name, ["batch", 384])] for name in "xy")
    path = save(cases.model(nodes, *ends, stored), tmp_path)
    source, plan = plan_of(runtime, path, [f"batch={batch}"])
    calls = [{"x": random.normal(0, 0.1, (rows, 384)).astype("f")} for rows in (1, 6, 1, 32)]
    with closing(runtime.open(replace(plan, settings={"specialization": "eager"}))) as session:
        assert_right(source, calls, list(map(session.run, calls)))
    if isinstance(runtime.driver, HostDriver):
        assert runtime.library.trt.contexts[-1].first_run == {"x": (primed, 384)}


def test_on_rtx_a_buckets_graph_has_its_own_kernels_and_starts_none_early(runtime, tmp_path):
    _, plan = bucketed(runtime, "pairs", tmp_path)
    with closing(runtime.open(plan)) as session:
        session.make_ready()
        assert runtime.driver.captures_in_order == [True] * len(plan.buckets.ready)
        (config,) = runtime.library.trt.runtime_configs
        assert config.dynamic_shapes_kernel_specialization_strategy.name == "EAGER"


@also_real
@pytest.mark.parametrize("is_pinned", [False, True])
def test_large_rows_go_up_in_pieces_and_their_padding_is_cleared(
    runtime, tmp_path, monkeypatch, is_pinned
):
    monkeypatch.setattr(buffers, "LARGE_BYTES", 64)
    monkeypatch.setattr(buffers, "_PIECE_BYTES", 50)
    # A sum over the rows shows anything that is left in the padding.
    nodes = [cases.node("ReduceSum", ["x", "axes"], "y")]
    ends = [cases.value("x", ["batch", 17])], [cases.value("y", [1, 17])]
    path = save(cases.model(nodes, *ends, [cases.constant("axes", [0], np.int64)]), tmp_path)
    source, plan = plan_of(runtime, path, ["batch=1:4:16"])
    padding = Padding("batch", {"x": (0,)}, {"x": (0,)}, sizes=(16,))
    plan, uploads = replace(plan, buckets=Buckets((padding,), {}, {"x": (16, 17)})), []
    upload = HostStream.upload
    monkeypatch.setattr(
        HostStream, "upload", lambda s, a, h: uploads.append(h.size) or upload(s, a, h)
    )
    with closing(runtime.open(plan)) as session:
        uploads.clear()
        whole = session.pinned((16, 17), "float32") if is_pinned else np.empty((16, 17), "f")
        whole[...] = np.random.default_rng(0).normal(size=whole.shape)
        calls = [{"x": whole[:rows]} for rows in (16, 3, 11, 1)]
        assert_right(source, calls, list(map(session.run, calls)))
        del whole, calls
    if isinstance(runtime.driver, HostDriver):
        assert sum(uploads) == 31 * 17 * 4
        assert (len(uploads) == 4) == is_pinned


def test_a_large_input_goes_up_when_python_has_stopped_its_pools(monkeypatch):
    with ThreadPoolExecutor(1) as stopped:
        monkeypatch.setattr(buffers, "_copiers", lambda: stopped)
    driver, array = HostDriver(), np.arange(2 << 20, dtype="f")
    with driver.activate(), closing(buffers.Buffer(driver, "x", "float32", False)) as buffer:
        buffer.send(array, (), driver.stream())
        np.testing.assert_array_equal(memory_at(buffer.address, buffer.size).view("f"), array)


@also_real
def test_a_cache_that_is_written_in_place_leaves_the_callers_array_alone(runtime, tmp_path):
    node = cases.node("TensorScatter", ["cache", "update", "at"], "written")
    shapes = {"cache": [2, 2, 8, 16], "update": [2, 2, 1, 16]}
    inputs = [cases.value(*each) for each in shapes.items()]
    inputs.append(cases.value("at", [2], onnx.TensorProto.INT64))
    model = cases.model([node], inputs, [cases.value("written", shapes["cache"])], opset=24)
    _, plan = plan_of(runtime, save(model, tmp_path), [])
    if isinstance(runtime.driver, HostDriver):
        runtime.library.trt.aliases["written"] = "cache"
    rng = np.random.default_rng(0)
    given = {name: rng.normal(size=shape).astype("f") for name, shape in shapes.items()}
    steps = [np.array([step, step + 1]) for step in range(3)]
    session = runtime.open(plan)
    with closing(DeviceCaller(session)) as caller, closing(session):
        answers = [session.run({**given, "at": at}) for at in steps]
        with session.driver.activate():
            views = caller.uploaded(given, ())
            answers += caller.answers([{**views, "at": at} for at in steps])
    for at, answer in zip(2 * steps, answers, strict=True):
        expected = given["cache"].copy()
        expected[[0, 1], :, at] = given["update"][:, :, 0]
        np.testing.assert_array_equal(answer["written"], expected)


@also_real
def test_packed_calls_keep_their_answers_and_launch_only_graphs(runtime, tmp_path):
    builder = TensorRTBuilder(runtime.library, runtime.driver)
    path = encoders.write(tmp_path, "biased", "mean", is_fixed=True)
    source, rows, whole = source_of(path, builder, tmp_path), {TEXTS: (0,)}, encoders.ROWS
    ready = tuple({TEXTS: (count, encoders.TOKENS), SPANS: (whole, 3)} for count in (2, 4, whole))
    buckets = Buckets(
        (Padding(PACKED_ROWS, rows, rows, sizes=(2, 4, whole)),), {}, ready[-1], ready
    )
    packing = Packing(source.model.mask, buckets, 0.5)
    settings = {"precision": "tf32", "cuda_graph": True, "packing": True}
    pack_and_build(builder, source, settings, tmp_path, b"", Recipe(profiles=ready[:1]), packing)
    plain = EngineFiles(tmp_path / "model.engine", None, settings, source.model.outputs)
    calls = [encoders.call(seed=seed) for seed in range(8)]
    calls += [
        calls[0] | {"mask": mask} for mask in (calls[0]["mask"][:, ::-1], calls[0]["mask"] | 1)
    ]
    session = runtime.open(plain.on_traffic(Traffic("inputs", (), packing=packing)))
    with closing(DeviceCaller(session)) as caller, closing(session):
        assert [spec.name for spec in session.interface()[0]] == ["ids", "mask"]
        session.make_ready()
        assert len(session._contexts._contexts) == 2
        for execution in session._contexts._contexts.values():
            execution._enqueue = lambda stream: pytest.fail("TensorRT was asked to run")
        assert_right(source, calls, list(map(session.run, calls)))
        for on_host in ((), ("mask",)):
            with session.driver.activate():
                answers = caller.answers([caller.uploaded(each, on_host) for each in calls])
            assert_right(source, calls, answers)


@pytest.mark.gpu
@pytest.mark.parametrize("runtime", ["real"], indirect=True)
def test_the_driver_lists_the_early_starts_and_none_is_left(runtime, tmp_path, monkeypatch):
    from tacticopt.gpu import bindings_driver as module

    counts, edit = [], module._without_early_starts

    def counted(graph):
        before = len(list(module._early_edges(graph)))
        edit(graph)
        counts.append((before, len(list(module._early_edges(graph)))))

    monkeypatch.setattr(module, "_without_early_starts", counted)
    _, plan = bucketed(runtime, "self_attention", tmp_path)
    with closing(runtime.open(plan)) as session:
        session.make_ready()
    before, after = map(sum, zip(*counts, strict=True))
    assert after == 0
    assert before or runtime.driver.device.compute_capability < (9, 0)
