"""Graphs with narrower inputs and outputs, on ONNX Runtime and on the real TensorRT-RTX."""

import copy
from types import SimpleNamespace

import numpy as np
import onnx
import onnx.parser
import pytest

from tacticopt.backends.cpu.builder import CpuBuilder
from tacticopt.backends.preparation import prepare_and_build, prepare_graph
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.backends.tensorrt.build.layer_precisions import constrain_types
from tacticopt.backends.tensorrt.build.parsing import parse
from tacticopt.core.records.recipe import NO_RECIPE
from tacticopt.data.synthetic import make_inputs
from tacticopt.rewrites.pipeline import model_for, with_interface
from tests.backends.sources import source_of
from tests.networks import residual_network, save
from tests.rewrites.narrow import NARROW, PIXELS, run, written


def made_up(source):
    return make_inputs(source.interface.model_inputs, source.request.shapes, 1)[0]


@pytest.mark.parametrize(
    ("given", "taken"),
    [
        ("float[2,3,4,5]", (2, 4, 5, 3)),
        ("float[2,4,5,3]", (2, 4, 5, 3)),
        ("float[2,1,4,5]", (2, 4, 5, 1)),
        ("float[3,4,5]", (4, 5, 3)),
        ("float[2,4,5]", (2, 4, 5)),
        ("float16[2,3,4,5]", (2, 4, 5, 3)),
        ("double[2,3,4,5]", (2, 4, 5, 3)),
    ],
)
def test_the_model_sees_the_very_values_that_the_reference_saw(tmp_path, given, taken):
    path = written(f"g ({given} x) => ({given} y) {{ y = Identity(x) }}", tmp_path)
    source = source_of(path, CpuBuilder(1), tmp_path, **PIXELS)
    arrays = made_up(source)
    fed = source.interface.to_engine(arrays)
    assert (fed["x"].shape, fed["x"].dtype) == (taken, np.uint8)
    onnx.checker.check_model(graph := with_interface(source, path), full_check=True)
    assert np.array_equal(run(graph, fed)["y"], arrays["x"])
    # The only layer that TensorRT lets read uint8.
    assert [n.op_type for n in onnx.load(graph).graph.node if "x" in n.input] == ["Cast"]


def test_tensors_that_branches_and_other_nodes_read_keep_their_type_inside(tmp_path):
    text = """g (float[2] x, bool c, float[2] same) => (float[2] y, float[2] z, float[2] same) {
        y = Neg(x)
        z = If(c) <then_branch = a () => (float[2] t) { t = Mul(x, y) },
                   else_branch = b () => (float[2] e) { e = Identity(y) }> }"""
    path = written(text, tmp_path)
    source = source_of(path, CpuBuilder(1), tmp_path, input_types="fp16", output_types="fp16")
    arrays = {"x": np.float32([2, 3]), "c": np.array(True), "same": np.float32([1, 1])}
    found = run(with_interface(source, path), source.interface.to_engine(arrays))
    assert {n: (a.dtype.name, a.tolist()) for n, a in found.items()} == {
        "y": ("float16", [-2, -3]),
        "z": ("float16", [-4, -9]),
        "same": ("float32", [1, 1]),
    }


def test_an_opset_without_broadcasting_is_converted_first(tmp_path):
    path = written("g (float[1,3,2,2] x) => (float[1,3,2,2] y) { y = Neg(x) }", tmp_path, opset=6)
    source = source_of(path, CpuBuilder(1), tmp_path, **PIXELS)
    arrays = made_up(source)
    found = run(with_interface(source, path), source.interface.to_engine(arrays))
    assert np.array_equal(found["y"], -arrays["x"])


def test_an_fp16_graph_with_fp16_ends_never_passes_through_fp32(tmp_path):
    path = save(residual_network(), tmp_path)
    source = source_of(path, CpuBuilder(1), tmp_path, input_types="fp16", output_types="fp16")
    graph = model_for(source, {"precision": "fp16"}, NO_RECIPE, True, {})
    onnx.checker.check_model(graph, full_check=True)
    casts = [n.attribute[0].i for n in onnx.load(graph).graph.node if n.op_type == "Cast"]
    assert onnx.TensorProto.FLOAT not in casts


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        (NARROW, {"precision": "tf32"}),
        (NARROW, {"precision": "fp16", "fold_stem": True, "fold_constants": True}),
        ({"input_types": "fp16"}, {"precision": "bf16"}),
    ],
)
def test_rtx_builds_them_over_a_range_of_batches(rtx, tmp_path, options, settings):
    builder, path = TensorRTBuilder(rtx, None), save(residual_network("batch"), tmp_path)
    source = source_of(path, builder, tmp_path, ["batch=1:2:4"], **options).for_engine()
    prepare_and_build(builder, source, settings, tmp_path)
    assert (tmp_path / "model.engine").stat().st_size
    graph = prepare_graph(builder, source, settings)
    network = parse(rtx, builder._new_builder(()), graph, source)
    ends = network.get_input(0), network.get_output(0)
    specs = (*source.model.inputs, *source.model.outputs)
    assert [(t.name, rtx.numpy_dtype(t.dtype, t.name), t.shape[1:]) for t in ends] == [
        (spec.name, spec.dtype, spec.dims[1:]) for spec in specs
    ]
    operators = {node.op_type for node in onnx.load(graph).graph.node}
    assert ("SpaceToDepth" in operators) == ("fold_stem" in settings)


def test_rtx_builds_a_fixed_picture_beside_a_dynamic_input(rtx, tmp_path):
    text = """g (float[1,3,4,6] x, float[n,1,1,1] k) => (float[n,3,4,6] y) { y = Mul(x, k) }"""
    builder, path = TensorRTBuilder(rtx, None), written(text, tmp_path)
    source = source_of(path, builder, tmp_path, ["n=1:2:3"], **PIXELS | {"input_types": "x=uint8"})
    prepare_and_build(builder, source.for_engine(), {"precision": "tf32"}, tmp_path)
    assert (tmp_path / "model.engine").stat().st_size


def test_a_weakly_typed_tensorrt_gets_fp16_outputs_from_the_builder_and_no_cast(rtx, tmp_path):
    library = copy.copy(rtx)
    library.strongly_typed = False
    builder, path = TensorRTBuilder(library, None), save(residual_network(), tmp_path)
    source = source_of(path, builder, tmp_path, **NARROW)
    graph = prepare_graph(builder, source, {"precision": "tf32"})
    casts = [n.attribute[0].i for n in onnx.load(graph).graph.node if n.op_type == "Cast"]
    assert casts == [onnx.TensorProto.FLOAT]
    outputs = [SimpleNamespace(name=name, dtype=None) for name in ("logits", "other")]
    network = SimpleNamespace(num_outputs=2, get_output=outputs.__getitem__)
    constrain_types(rtx.trt, network, None, graph, ())
    assert [tensor.dtype for tensor in outputs] == [rtx.trt.DataType.HALF, None]
