"""Each way of writing Q/DQ nodes is valid, is what it says, and computes the same."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from tacticopt.core.records.recipe import PLAIN_QDQ, QdqForm
from tacticopt.core.records.request import LayerPrecision
from tacticopt.core.records.tensors import ShapeRange
from tacticopt.model.node_names import required_types
from tacticopt.quantization.calibration import Calibrator, Method, calibrate
from tacticopt.quantization.qdq import quantize_model
from tacticopt.rewrites.precision.convert import convert_model
from tests.cases import model, node, value, weight
from tests.networks import attention_block, save, tokens
from tests.quantization.running import run

pytestmark = pytest.mark.usefixtures("reference_in_process")

SETS = [{"x": tokens(4, seed)} for seed in range(4)]
WITH_ATTENTION = {"quantize_attention": True}


def written(path, form=PLAIN_QDQ, settings=(), kind="int8", half=False, method=None, sets=SETS):
    source, result = path.with_name("half.onnx") if half else path, path.with_name("qdq.onnx")
    if half:
        convert_model(path, source, "fp16")
    calibration = Calibrator(path, sets).calibration(method or Method()).under(dict(settings))
    quantize_model(source, result, kind, calibration, form=form)
    onnx.checker.check_model(result, full_check=True)
    return onnx.load(result).graph, run(result, sets[0])


def operators(graph):
    return Counter(each.op_type for each in graph.node)


@pytest.mark.parametrize("half", [False, True])
def test_readers_of_one_tensor_can_share_its_pair_and_its_smoothing(tmp_path, half):
    path, options = save(attention_block(), tmp_path), {"half": half, "method": Method(alpha=0.5)}
    own, expected = written(path, **options)
    shared, found = written(path, QdqForm(shares_pairs=True), **options)
    spared = operators(own) - operators(shared)
    assert (spared["QuantizeLinear"], spared["Mul"]) == (2, 2)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("operator", ["MatMul", "Gemm"])
@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_weights_can_be_stored_as_out_by_in(tmp_path, operator, kind):
    rng = np.random.default_rng(0)
    tensors = [value("x", [4, 32])], [value("y", [4, 48])], [weight(rng, "w", (32, 48))]
    path = save(model([node(operator, ["x", "w"], "y")], *tensors), tmp_path)
    options = {"kind": kind, "sets": [{"x": rng.normal(size=(4, 32)).astype("f")}]}
    graph, found = written(path, QdqForm(transposes_weights=True), **options)
    assert [tuple(each.dims) for each in graph.initializer if len(each.dims) == 2] == [(48, 32)]
    np.testing.assert_allclose(found, written(path, **options)[1], atol=1e-5)


@pytest.mark.parametrize(("kind", "bound"), [("int8", 0.05), ("fp8", 0.15)])
def test_attention_gets_pairs_on_all_four_operands_on_request(tmp_path, kind, bound):
    path = save(attention_block(), tmp_path)

    def operands(graph):
        makers = {each.output[0]: each for each in graph.node}
        products = (each for each in graph.node if each.name in ("scores_node", "context_node"))
        pairs = (makers[name] for each in products for name in each.input)
        return [each for each in pairs if each.op_type == "DequantizeLinear"]

    assert not operands(written(path, kind=kind)[0])
    graph, found = written(path, settings=WITH_ATTENTION, kind=kind, half=True)
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    scales = [types[each.input[1]] for each in operands(graph)]
    assert scales == [TensorProto.FLOAT if kind == "int8" else TensorProto.FLOAT16] * 4
    assert np.linalg.norm(found - run(path, SETS[0])) < bound * np.linalg.norm(found)


@pytest.mark.parametrize(
    ("rows", "width", "outputs", "is_quantized"),
    [(2, 16, 16, True), (1, 64, 64, False), (8, 15, 64, False), (8, 64, 10, False)],
)
def test_a_product_too_small_for_tensor_cores_is_skipped(
    tmp_path, rows, width, outputs, is_quantized
):
    rng = np.random.default_rng(0)
    tensors = [value("x", [rows, width])], [value("y", [rows, outputs])]
    built = model([node("MatMul", ["x", "w"], "y")], *tensors, [weight(rng, "w", (width, outputs))])
    found = calibrate(save(built, tmp_path), [{"x": np.ones((rows, width), "f")}])
    assert bool(found.sites) == is_quantized


def test_rows_are_counted_at_the_shape_that_is_tuned_for(tmp_path):
    tensors = [value("x", ["n", 16])], [value("y", ["n", 16])]
    built = model(
        [node("MatMul", ["x", "w"], "y")],
        *tensors,
        [weight(np.random.default_rng(0), "w", (16, 16))],
    )
    shapes = {"x": ShapeRange((1, 16), (64, 16), (64, 16))}
    assert calibrate(save(built, tmp_path), [{"x": np.ones((1, 16), "f")}], shapes).sites


def test_a_layer_precision_never_applies_to_a_qdq_node(tmp_path):
    graph, _ = written(save(attention_block(), tmp_path))
    assert any(each.name.startswith("normed/") for each in graph.node)
    assert required_types(graph, [LayerPrecision("normed*", "fp32")]) == {"normed_node": "fp32"}
