"""Builder features on TensorRT-RTX's real builder, and on the stand-in where they need a GPU."""

import sys
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

from tacticopt import BackendError, InputError
from tacticopt.backends.preparation import prepare_and_build, prepare_and_inspect, prepare_graph
from tacticopt.backends.protocol import EngineFiles
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.backends.tensorrt.build.parsing import parse
from tacticopt.backends.tensorrt.library import Library
from tacticopt.backends.tensorrt.run.loaded import refit_from_network
from tacticopt.backends.tensorrt.run.runtime import TensorRTRuntime
from tacticopt.core.records.recipe import Recipe
from tacticopt.request.features import find_python_plugins
from tests.backends.sources import source_of
from tests.cases import constant, model, node, value
from tests.fakes.driver import HostDriver
from tests.fakes.tensorrt import StandIn
from tests.networks import pictures, residual_network, save

TF32 = {"precision": "tf32", "cuda_graph": True}


@pytest.fixture
def runtime(rtx):
    driver = HostDriver()
    yield TensorRTRuntime(Library("tensorrt-rtx", StandIn(rtx.trt, driver)), driver)
    assert driver.open_resources == 0


@pytest.fixture
def built(runtime, tmp_path):
    def build(network, name="first", refits=None, **features):
        builder, folder = TensorRTBuilder(runtime.library, runtime.driver), tmp_path / name
        folder.mkdir()
        source = source_of(save(network, tmp_path, name), builder, folder, features=features)
        if refits:
            prepare_and_build(builder, source, TF32, folder, refits=refits)
        else:
            prepare_and_build(builder, source, TF32, folder)
        outputs, required = source.model.outputs, source.request.features
        return EngineFiles(folder / "model.engine", None, TF32, outputs, features=required)

    return build


def is_right(runtime, plan, network):
    inputs = {"image": pictures(4)}
    with closing(runtime.open(plan)) as session:
        *_, (found,) = (session.run(inputs).values() for _ in range(3))
    (expected,) = onnxruntime.InferenceSession(network.SerializeToString()).run(None, inputs)
    return found.flags.c_contiguous and np.allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("word", ["hwc", "chw32"])
def test_callers_see_ordinary_arrays_whatever_the_formats(runtime, built, word):
    tensors = [value("image", [4, 3, 16, 16])], [value("y", [4, 3, 16, 16])]
    ramp = constant("ramp", np.arange(48).reshape(3, 1, 16))
    network = model([node("Mul", ["image", "ramp"], "y")], *tensors, [ramp])
    plan = built(network, input_formats=word, output_formats={"y": word})
    assert is_right(runtime, plan, network)
    engine = runtime.library.trt.engines[-1]
    assert {engine.get_tensor_format(name).name for name in ("image", "y")} == {word.upper()}


@pytest.mark.parametrize("stripped", [False, True])
def test_a_refit_gives_the_new_weights_answers(runtime, built, stripped):
    old, new = residual_network(), residual_network(seed=1)
    first = built(old, refit=True, strip_weights=stripped)
    builds = len(runtime.library.trt.configs)
    refitted = built(new, "second", first, refit=True, strip_weights=stripped)
    assert len(runtime.library.trt.configs) == builds
    assert is_right(runtime, refitted, new)
    assert is_right(runtime, first, old)


def test_an_engine_that_cannot_be_refitted_is_a_failed_trial(built):
    with pytest.raises(BackendError, match="could not refit"):
        built(residual_network(seed=1), "second", built(residual_network()))


def test_a_stripped_engine_takes_its_weights_from_the_graph_beside_it(runtime, built):
    plan = built(network := residual_network(), strip_weights=True)
    assert is_right(runtime, plan, network)
    (plan.engine.parent / "weights.onnx").unlink()
    (plan.engine.parent / "weights.data").unlink()
    assert not is_right(runtime, plan, network)


@pytest.mark.parametrize(("budget", "size"), [("25%", 1000), ("2KiB", 2048), ("1GiB", 4000)])
def test_a_weight_budget_is_set_at_load_and_rules_out_the_graph(runtime, built, budget, size):
    assert is_right(runtime, built(network := residual_network(), weight_budget=budget), network)
    assert runtime.library.trt.engines[-1].weight_streaming_budget_v2 == size
    assert bool(runtime.driver.graph_launches) == (size == 4000)


def test_tensorrt_8_is_refitted_with_the_weights_of_the_parsed_layers(rtx, tmp_path):
    builder = TensorRTBuilder(rtx, None)
    source = source_of(save(network := residual_network(), tmp_path), builder, tmp_path)
    parsed = parse(rtx, builder._new_builder(()), source.path, source)
    wanted, given = (["stem_node"] * 2, [rtx.trt.WeightsRole.KERNEL, rtx.trt.WeightsRole.BIAS]), []
    refitter = SimpleNamespace(
        get_all=lambda: wanted,
        set_weights=lambda *arguments: not given.append(arguments[2]),
        refit_cuda_engine=lambda: True,
    )
    trt = SimpleNamespace(Refitter=lambda *_: refitter, IConvolutionLayer=rtx.trt.IConvolutionLayer)
    library = SimpleNamespace(trt=trt, logger=None, failure=rtx.failure)
    refit_from_network(library, None, parsed)
    for found, tensor in zip(given, network.graph.initializer[:2], strict=True):
        np.testing.assert_array_equal(found, onnx.numpy_helper.to_array(tensor).ravel())
    wanted[0][0] = "gone"
    with pytest.raises(BackendError, match="no new weights for the layer 'gone'"):
        refit_from_network(library, None, parsed)


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
def test_layer_precisions_hold_at_every_precision_and_through_rewrites(rtx, tmp_path, precision):
    builder, rules = TensorRTBuilder(rtx, None), ["up*=fp16", "up1_node=bf16", "stem_node=fp32"]
    path, features = save(residual_network(), tmp_path), {"layer_precisions": rules}
    source = source_of(path, builder, tmp_path, features=features)
    settings, recipe = {"precision": precision, "fold_stem": True}, Recipe(("up0_node",))
    network = parse(
        rtx, builder._new_builder(()), prepare_graph(builder, source, settings, recipe), source
    )
    layers = map(network.get_layer, range(network.num_layers))
    types = [each.get_output(0).dtype.name for each in layers if each.type.name == "CONVOLUTION"]
    other = {"tf32": "FLOAT", "fp16": "HALF", "bf16": "BF16"}[precision]
    assert types == ["FLOAT", "HALF", other, "BF16", other]


def test_a_pattern_that_matches_no_node_is_refused_with_the_nearest(rtx, tmp_path):
    builder, features = TensorRTBuilder(rtx, None), {"layer_precisions": {"stem_nod": "fp32"}}
    source = source_of(save(residual_network(), tmp_path), builder, tmp_path, features=features)
    with pytest.raises(InputError, match=r"matches no node(?s:.*)stem_node"):
        prepare_and_inspect(builder, source)


def test_rtx_builds_with_the_features_that_need_no_gpu(rtx, tmp_path):
    builder, path = TensorRTBuilder(rtx, None), save(residual_network(), tmp_path)
    features = {"sparsity": True, "weight_streaming": True, "preview": "+aliasedPluginIO1003"}
    plans = set()
    for more in ({}, {"input_formats": "hwc"}):
        prepare_and_build(
            builder, source_of(path, builder, tmp_path, features=features | more), TF32, tmp_path
        )
        plans.add((tmp_path / "model.engine").read_bytes())
    assert len(plans) == 2


@pytest.mark.parametrize(
    ("side", "word", "choices"),
    [
        ("input", "hwc8", "chw, chw2, chw32"),
        ("input", "chw4", "chw, chw2, chw32"),
        ("output", "chw16", "chw, chw2, chw4, chw32, hwc8, hwc16"),
        ("input", "chw32", None),
        ("output", "hwc8", None),
    ],
)
def test_rtx_refuses_just_the_formats_that_it_cannot_build(rtx, tmp_path, side, word, choices):
    tensors = [value("x", [2, 3, 8, 8])], [value("y", [2, 3, 8, 8])]
    path = save(model([node("Sigmoid", ["x"], "y")], *tensors), tmp_path)
    options = {"input_types": "fp16", "output_types": "fp16", "features": {f"{side}_formats": word}}
    builder = TensorRTBuilder(rtx, None)
    source = source_of(path, builder, tmp_path, **options).for_engine()
    if choices:
        with pytest.raises(InputError, match=rf"{side} '.' in the format {word}") as refused:
            prepare_and_inspect(builder, source)
        assert f"from: {choices}." in refused.value.cure
        with pytest.raises(BackendError):
            prepare_and_build(builder, source, TF32, tmp_path)
    else:
        prepare_and_inspect(builder, source)
        prepare_and_build(builder, source, TF32, tmp_path)
        assert (tmp_path / "model.engine").stat().st_size


@pytest.mark.parametrize(
    "features",
    [{"version_compatible": True}, {"hardware_compatibility": "ampere+"}, {"dla_core": 0}],
    ids=str,
)
def test_rtx_refuses_the_features_that_it_has_only_by_name(rtx, tmp_path, features):
    path = save(residual_network(), tmp_path)
    with pytest.raises(InputError, match=r"needs .*This is TensorRT-RTX"):
        source_of(path, TensorRTBuilder(rtx, None), tmp_path, features=features)


@pytest.mark.parametrize("axis", [0, 1, None])
def test_sparsity_is_searched_where_the_weights_are_pruned(rtx, tmp_path, axis):
    weight = np.random.default_rng(0).normal(size=(64, 64))
    # Half of the weights are zero either way, but not two of every four without an axis.
    kept = np.arange(64) % 4 < 2
    weight *= (weight > 0) if axis is None else np.expand_dims(kept, 1 - axis)
    tensors = [value("x", [8, 64])], [value("y", [8, 64])], [constant("w", weight)]
    path = save(model([node("MatMul", ["x", "w"], "y")], *tensors), tmp_path)
    source = source_of(path, builder := TensorRTBuilder(rtx, None), tmp_path)
    offer = builder.offer(source.model, source.request)
    assert ("sparse_weights" in offer.absent) == (axis is None)


def test_a_python_plugin_is_imported_once_under_its_own_name(runtime, built, tmp_path):
    (package := tmp_path / "my_plugins").mkdir()
    (package / "__init__.py").write_text("registered = []")
    (package / "pad.py").write_text("from . import registered\nregistered.append('pad')")
    (tmp_path / "broken_plugin.py").write_text("import no_such_package")
    paths = find_python_plugins(["my_plugins.pad", "broken_plugin.py"], tmp_path)
    assert "my_plugins" not in sys.modules
    plan = replace(built(residual_network()), plugins=(str(paths[0]),))
    for _ in range(2):
        runtime.library._plugins.clear()
        runtime.open(plan).close()
    assert sys.modules.pop("my_plugins").registered == ["pad"]
    del sys.modules["my_plugins.pad"]
    with pytest.raises(InputError, match=r"broken_plugin\.py cannot be imported.*no_such_package"):
        runtime.open(replace(plan, plugins=(str(paths[1]),)))
