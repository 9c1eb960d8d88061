"""One contract for every array library: on a GPU the real ones, and without one a stand-in."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache, partial
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import tacticopt
from tacticopt import InputError
from tacticopt.backends.choice import BackendChoice, choose_backend
from tacticopt.backends.preparation import prepare_and_build
from tacticopt.backends.protocol import EngineFiles
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.backends.tensorrt.library import Library
from tacticopt.backends.tensorrt.run.runtime import TensorRTRuntime
from tacticopt.core.serial import to_json
from tacticopt.data.synthetic import make_inputs
from tacticopt.deploy.engine import Engine
from tacticopt.gpu.pinned import is_pinned
from tests import cases
from tests.backends.sources import source_of
from tests.conftest import run_python
from tests.deploy import device_libraries as libraries
from tests.fakes.driver import HostDriver, OnDevice, aligned
from tests.fakes.tensorrt import StandIn

WITH_STREAMS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("Torch", "CuPy", "PyCuda")]
EVERY = ["StandIn", *WITH_STREAMS, pytest.param("Unknown", marks=pytest.mark.gpu)]


def build(case, runtime, folder):
    builder = TensorRTBuilder(runtime.library, runtime.driver)
    sources = "-CUBLAS,-CUBLAS_LT,-CUDNN" if runtime.library.library_sources else None
    dims = ["batch=1:4:64"] if case == "open_batch" else []
    path = cases.write(getattr(cases, case), folder)
    source = source_of(path, builder, folder, dims, tactic_sources=sources)
    settings = {"precision": "fp32", "cuda_graph": True}
    prepare_and_build(builder, source, settings, folder)
    engine, kernels = folder / runtime.engine_file, folder / "runtime.cache"
    return source, EngineFiles(engine, kernels, settings, source.model.outputs)


@pytest.fixture(scope="module")
def built_on_gpu(tmp_path_factory):
    def once(case):
        runtime = BackendChoice(choose_backend("auto")).runtime()
        # RTX lacks the one's operator, and TensorRT 8 needs a working cuBLAS for the other.
        if case == ("nms_output" if runtime.library.is_rtx else "token_ids"):
            pytest.skip("not for this TensorRT")
        source, plan = build(case, runtime, tmp_path_factory.mktemp(case))
        with closing(runtime.open(plan)) as session:
            session.save_cache()
        return source, plan

    return cache(once)


@pytest.fixture(params=EVERY)
def library(request):
    library = getattr(libraries, request.param)()
    with library.context():
        yield library


@pytest.fixture
def load(library, request, tmp_path, built_on_gpu):
    with ExitStack() as loaded:

        def load(case="open_batch", contexts=1):
            if type(library) is libraries.StandIn:
                driver, trt = HostDriver(), request.getfixturevalue("rtx").trt
                runtime = TensorRTRuntime(Library("tensorrt-rtx", StandIn(trt, driver)), driver)
                source, plan = build(case, runtime, tmp_path)
            else:
                cuda = "pycuda" if type(library) is libraries.PyCuda else "bindings"
                runtime = BackendChoice(choose_backend("auto"), None, cuda).runtime()
                source, plan = built_on_gpu(case)
            record = SimpleNamespace(interface=source.interface, dimensions=(), **vars(source))
            entry = SimpleNamespace(record=record, engine=plan.engine)
            engine = Engine(entry, runtime.open(plan), contexts)
            engine.driver = runtime.driver
            for stream in getattr(runtime.driver, "streams", {}).values():
                stream.enqueued = 0
            engine.reference = onnxruntime.InferenceSession(str(source.path))
            return loaded.enter_context(engine)

        yield load


def batch(size, seed=0):
    return np.random.default_rng(seed).normal(size=(size, 16)).astype("f")


def assert_right(engine, library, inputs, outputs):
    assert list(outputs) == [spec.name for spec in engine.outputs]
    for array, wanted in zip(outputs.values(), engine.reference.run(None, inputs), strict=True):
        found = library.get(array)
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        if found.dtype.kind == "i":
            # TensorRT lists the boxes that NMS keeps in another order.
            assert sorted(found.tolist()) == sorted(wanted.tolist())
        else:
            np.testing.assert_allclose(found, wanted, atol=1e-2)


def test_results_outlive_later_calls_whatever_their_shapes_and_addresses(load, library):
    engine = load()
    batches = [batch(size, seed) for seed, size in enumerate((4, 4, 4, 64, 64, 1, 4))]
    arrays = [library.put(x) for x in batches]
    order = [0, 1, 2, 0, 1, 2, 0, 1, 3, 4, 3, 3, 4, 5, 6, 0, 0, 0]
    results = [engine({"x": arrays[index]}) for index in order]
    for index, outputs in zip(order, results, strict=True):
        assert_right(engine, library, {"x": batches[index]}, outputs)


def test_host_and_device_calls_can_alternate(load, library):
    engine, x, other = load(), batch(4), batch(4, seed=1)
    array = library.put(x)
    for _ in range(3):
        outputs = engine({"x": array})
        expected = engine.reference.run(None, {"x": other})[0]
        np.testing.assert_allclose(engine({"x": other})["y"], expected, atol=1e-2)
        assert_right(engine, library, {"x": x}, outputs)


def test_views_give_the_right_result(load, library):
    engine, x = load(), batch(16)
    whole = library.put(x)
    assert_right(engine, library, {"x": x.T}, engine({"x": library.transposed(whole)}))
    # The first is in order but not aligned as TensorRT needs.
    for rows in (slice(1, 5), slice(0, 16, 3)):
        assert_right(engine, library, {"x": x[rows]}, engine({"x": library.sliced(whole, rows)}))


@pytest.mark.parametrize("case", ["token_ids", "shape_tensor_input", "nms_output"])
@pytest.mark.parametrize("on_device", [1, 3])
def test_integers_shape_inputs_and_outputs_sized_by_the_data(load, library, case, on_device):
    engine = load(case)
    for inputs in make_inputs(engine.inputs, engine.record.request.shapes):
        moved = {name: library.put(inputs[name]) for name in list(inputs)[:on_device]}
        assert_right(engine, library, inputs, engine(inputs | moved))


@pytest.mark.parametrize(
    ("name", "array", "words"),
    [
        ("X", batch(4), "Did you mean 'x'"),
        ("x", batch(65), "65x16, but the engine takes 1x16 to 64x16"),
        ("x", batch(4).astype("f2"), "float16, but the model takes float32"),
    ],
)
def test_wrong_arrays_are_explained_even_after_right_ones(load, library, name, array, words):
    engine = load()
    engine({"x": library.put(batch(4))})
    with pytest.raises(InputError, match=words):
        engine({name: library.put(array)})
    with pytest.raises(InputError, match="not a CUDA stream"):
        engine({"x": library.put(batch(4))}, stream="default")


@pytest.mark.parametrize("contexts", [1, 3])
def test_results_never_mix_between_threads(load, library, contexts):
    engine = load(contexts=contexts)

    def call_repeatedly(x):
        array = library.put(x)
        expected = engine.reference.run(None, {"x": x})[0]
        for outputs in [engine({"x": array}) for _ in range(20)]:
            assert_right(engine, library, {"x": x}, outputs)
        for outputs in [engine({"x": x}) for _ in range(20)]:
            np.testing.assert_allclose(outputs["y"], expected, atol=1e-2)

    def work(seed):
        with library.context():
            call_repeatedly(batch(4 + seed % 2, seed))

    with ThreadPoolExecutor(4) as threads:
        assert len(list(threads.map(work, range(8)))) == 8


@pytest.mark.parametrize("library", WITH_STREAMS, indirect=True)
@pytest.mark.parametrize("contexts", [1, 2])
def test_work_follows_the_callers_stream(load, library, contexts):
    engine, array = load(contexts=contexts), library.put(batch(4))
    streams = [library.stream(), library.stream()]
    for seed in range(1, 5):
        x, stream = batch(4, seed), streams[seed % 2]
        source = library.put(x)
        library.write_late(array, source, stream)
        outputs = engine({"x": array}, stream=stream)
        stream.synchronize()
        assert isinstance(outputs["y"], library.kind)
        assert_right(engine, library, {"x": x}, outputs)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["Torch"], indirect=True)
def test_an_array_that_names_another_stream_is_waited_for(load, library):
    engine, array, x = load(), library.put(batch(4)), batch(4, 1)
    writing, reading, source = library.stream(), library.stream(), library.put(x)
    interface = {**array.__cuda_array_interface__, "version": 3, "stream": writing.cuda_stream}
    given = {"x": SimpleNamespace(__cuda_array_interface__=interface)}
    for _ in range(3):
        engine(given, stream=reading)
    library.torch.cuda.synchronize()
    library.write_late(array, source, writing)
    outputs = engine(given, stream=reading)
    reading.synchronize()
    found = {"y": library.torch.as_tensor(outputs["y"], device="cuda")}
    assert_right(engine, library, {"x": x}, found)


@pytest.mark.parametrize("library", ["StandIn"], indirect=True)
class TestWhatReachesTheDevice:
    def test_inputs_are_read_in_place_and_graphs_serve_recurring_addresses(self, load, library):
        engine, arrays = load(), [library.put(batch(4, seed)) for seed in range(3)]
        for array in arrays * 4:
            engine({"x": array})
        assert engine.driver.graph_launches == 9
        assert {array.address for array in arrays}.isdisjoint(engine.driver.copies_from)

    def test_addresses_that_never_recur_cost_no_capture_and_no_memory(self, load, library):
        engine, arrays = load(), [library.put(batch(4)) for _ in range(40)]
        for array in arrays * 2:
            engine({"x": array})
        assert engine.driver.graph_launches == 0
        for array in arrays:
            engine({"x": array}), engine({"x": array})
        gc.collect()
        assert engine.driver.open_resources < 25
        engine.close()
        assert engine.driver.open_resources == 0

    def test_the_work_goes_to_the_given_stream(self, load, library):
        engine = load()
        engine({"x": library.put(batch(4))}, stream=SimpleNamespace(cuda_stream=0))
        assert [stream.enqueued for stream in engine.driver.streams.values()] == [2, 0]

    @pytest.mark.parametrize("stream", [None, 0])
    def test_each_array_is_waited_for_on_its_own_stream(self, load, library, stream):
        engine = load("token_ids")
        inputs = make_inputs(engine.inputs, engine.record.request.shapes)[0]
        arrays = {name: library.put(np.zeros_like(array)) for name, array in inputs.items()}
        assert len(arrays) > 1
        for name, array in arrays.items():
            with engine.driver.activate():
                own = engine.driver.stream()
            own.late.append(partial(np.copyto, array.array, inputs[name]))
            array.__cuda_array_interface__["stream"] = own.handle
        assert_right(engine, library, inputs, engine(arrays, stream=stream))
        assert not any(each.late for each in engine.driver.streams.values())

    def test_the_default_stream_gets_only_the_copies_of_several_contexts(self, load, library):
        engine, x = load(contexts=2), batch(4)
        assert_right(engine, library, {"x": x}, engine({"x": library.put(x)}))
        assert [stream.enqueued for stream in engine.driver.streams.values()] == [1, 1, 0]

    def test_each_stream_has_a_context_of_its_own_on_the_same_weights(self, load, library):
        engine, array = load(contexts=2), library.put(batch(4))
        with engine.driver.activate():
            streams = [engine.driver.stream() for _ in range(2)]
        for stream in streams * 3:
            engine({"x": array}, stream=stream)
        # Each context sees the address once before it captures its own graph.
        assert engine.driver.graph_launches == 4
        assert len({id(session._loaded) for session in engine._pool.sessions}) == 1
        engine.close()
        assert engine.driver.open_resources == len(streams)

    def test_rows_in_reverse(self, load, library):
        engine, x = load(), batch(8)
        assert_right(engine, library, {"x": x[::-2]}, engine({"x": OnDevice(aligned(x)[::-2])}))

    def test_another_devices_array_is_refused_before_any_launch(self, load, library):
        engine, array = load(), library.put(batch(4))
        engine.driver.elsewhere.add(array.address)
        with pytest.raises(InputError, match="another GPU"):
            engine({"x": array})


def test_the_processors_engine_refuses_device_arrays(tuned):
    with pytest.raises(InputError, match="tuned for the processor"):
        tacticopt.load(tuned.entry)({"x": OnDevice(batch(4))})


IN_PYCUDAS_OWN_CONTEXT = """
import json, sys
from types import SimpleNamespace
import numpy as np, pycuda.autoinit, pycuda.driver, pycuda.gpuarray
from tacticopt.backends.choice import BackendChoice, choose_backend
from tacticopt.backends.protocol import EngineFiles
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.serial import from_json
from tacticopt.deploy.engine import Engine
source, plan, cuda = json.loads(sys.argv[1])
if cuda is None:
    sys.modules["cuda"] = None
source, plan = from_json(BuildInput, source), from_json(EngineFiles, plan)
runtime = BackendChoice(choose_backend("auto"), None, cuda).runtime()
engine = Engine(SimpleNamespace(record=source, engine=plan.engine), runtime.open(plan))
x = pycuda.gpuarray.to_gpu(np.ones((4, 16), "f"))
results = [engine({"x": x}, stream)["y"] for stream in (None, pycuda.driver.Stream(), None)]
print(json.dumps([result.get().tolist() for result in results]))
"""


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("pycuda"), reason="needs PyCUDA")
@pytest.mark.parametrize("cuda", ["bindings", "pycuda", None])
def test_the_callers_context_is_used_and_left_cleanly(built_on_gpu, cuda):
    source, plan = built_on_gpu("open_batch")
    done = run_python("-c", IN_PYCUDAS_OWN_CONTEXT, json.dumps(to_json([source, plan, cuda])))
    session = onnxruntime.InferenceSession(str(source.path))
    expected = session.run(None, {"x": np.ones((4, 16), "f")})
    np.testing.assert_allclose(done.json, expected * 3, atol=1e-2)
    assert not done.stderr


def test_an_array_from_the_engine_is_uploaded_as_it_lies_and_outlives_it(load):
    engine = load()
    rows = engine.empty("x")
    assert (rows.shape, rows.dtype, is_pinned(rows[:5])) == ((64, 16), "float32", True)
    assert not is_pinned(rows.copy())
    rows[:5] = batch(5)
    np.testing.assert_array_equal(engine({"x": rows[:5]})["y"], engine({"x": batch(5)})["y"])
    for shape in ((65, 16), 5, (2.0, 16)):
        with pytest.raises(InputError, match="It takes 1x16 to 64x16"):
            engine.empty("x", shape)
    with pytest.raises(InputError, match="has no input 'z'"):
        engine.empty("z")
    engine.close()
    np.testing.assert_array_equal(rows[:5], batch(5))
