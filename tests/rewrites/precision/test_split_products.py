"""Products in three parts keep FP32's digits on tensor cores that drop all but ten bits."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops import op_conv, op_conv_transpose, op_gemm, op_matmul

from tacticopt.accuracy.metrics.l2 import relative_l2
from tacticopt.backends.preparation import prepare_and_build, prepare_graph
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.core.records.recipe import NO_RECIPE
from tacticopt.core.records.request import Request
from tacticopt.model.reading import read_model
from tests import cases
from tests.backends.sources import source_of
from tests.cases import node, value, weight

SPLIT = {"precision": "tf32x3"}


def in_tf32(operator, name):
    def run(self, a, b, *rest, **attributes):
        a, b = ((each.view("u4") & 0xFFFFE000).view("f") for each in (a, b))
        return operator._run(self, a, b, *rest, **attributes)

    return type(name, (operator,), {"_run": run, "op_domain": ""})


TENSOR_CORES = [
    in_tf32(op_conv.Conv, "Conv"),
    in_tf32(op_conv_transpose.ConvTranspose, "ConvTranspose"),
    in_tf32(op_gemm.Gemm_7, "Gemm"),
    in_tf32(op_matmul.MatMul, "MatMul"),
]


def written(folder, opset=17):
    rng = np.random.default_rng(0)
    nodes = [
        node("Conv", ["x", "kernel", "bias"], "map", pads=[1, 1]),
        node("ConvTranspose", ["map", "up", "bias"], "wide", strides=[2]),
        node("Transpose", ["wide"], "turned", perm=[0, 2, 1]),
        node("MatMul", ["wide", "turned"], "square"),
        node("MatMul", ["square", "square"], "again"),
        node("MatMul", ["again", "bias"], "column"),
        node("Gemm", ["column", "column", "bias"], "outer", transA=1),
        node("MatMul", ["again", "outer"], "mixed"),
        node("Flatten", ["mixed"], "flat"),
        node("Gemm", ["flat", "rows", "bias"], "y", transB=1),
    ]
    shapes = {"kernel": (4, 4, 3), "up": (4, 4, 2), "bias": (4,), "rows": (4, 16)}
    stored = [weight(rng, name, shape, 0.3) for name, shape in shapes.items()]
    ends = [value("x", [2, 4, 6])], [value("y", [2, 4])]
    onnx.save(cases.model(nodes, *ends, stored, opset=opset), path := folder / "m.onnx")
    return path


def error(model, graph, scale=1):
    given = {"x": scale * np.random.default_rng(1).normal(size=(2, 4, 6)).astype("f")}
    (wanted,) = ReferenceEvaluator(onnx.load(model)).run(None, given)
    (found,) = ReferenceEvaluator(onnx.load(graph), new_ops=TENSOR_CORES).run(None, given)
    return relative_l2(wanted.astype(float), found.astype(float))


@pytest.mark.parametrize("opset", [9, 17])
def test_the_split_graph_has_fp32s_accuracy_and_builds(rtx, tmp_path, opset):
    builder, path = TensorRTBuilder(rtx, None), written(tmp_path, opset)
    source = source_of(path, builder, tmp_path)
    graph = prepare_graph(builder, source, SPLIT, NO_RECIPE)
    assert error(path, graph) < 1e-5 < 1e-3 < error(path, path)
    with np.errstate(over="ignore"):
        assert error(path, graph, scale=100) < 1e-2
    prepare_and_build(builder, source, SPLIT, tmp_path)
    assert (tmp_path / "model.engine").stat().st_size


def test_on_rtx_it_is_the_last_resort_and_fp32_may_be_asked_for(rtx, tmp_path):
    builder, model = TensorRTBuilder(rtx, None), read_model(written(tmp_path))
    knob = builder.offer(model, Request()).knob("precision")
    assert (knob.fallbacks, "fp32" in knob.on_request) == (("tf32x3",), True)
    assert builder.reference_settings(model) == {"precision": "fp32"}
