import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.recipe import Recipe
from tacticopt.core.records.request import Request
from tacticopt.core.serial import to_json
from tacticopt.data.split import calibration_sets
from tacticopt.quantization import qdq
from tacticopt.quantization.calibration import calibrate
from tacticopt.quantization.qdq import quantize_model
from tacticopt.quantization.scales import balanced
from tacticopt.rewrites.applying import describe_model
from tacticopt.rewrites.pipeline import model_for
from tacticopt.rewrites.precision.convert import convert_model
from tests.cases import constant, model, node, value, weight
from tests.networks import residual_network, save, wide_product
from tests.quantization.running import SETS, error, run
from tests.rewrites.applying import rewritten

pytestmark = pytest.mark.usefixtures("reference_in_process")


def quantized(path, kind="int8", source=None, left_out=()):
    result = (source or path).with_name(f"{kind}.onnx")
    quantize_model(source or path, result, kind, calibrate(path, SETS), left_out)
    return result


def test_each_kind_of_site_is_found_with_its_range(tmp_path):
    sites = {site.node: site for site in calibrate(save(residual_network(), tmp_path), SETS).sites}
    kinds = {name: sites[f"{name}_node"].kind for name in ("stem", "up0", "sum0", "logits")}
    assert kinds == {"stem": "stem", "up0": "convolution", "sum0": "residual", "logits": "product"}
    assert (sites["sum0_node"].position, sites["sum0_node"].partner) == (1, "down0_node")
    assert sites["stem_node"].peak == max(np.abs(each["image"]).max() for each in SETS)
    assert sites["up0_node"].work == 4 * 8 * 8 * 16 * 16 * 9


def test_pairs_are_symmetric_and_leave_one_operand_of_a_sum_to_fuse(tmp_path):
    graph = onnx.load(quantized(save(residual_network(), tmp_path), left_out=["down1_node"])).graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    pairs = [each for each in graph.node if each.op_type == "DequantizeLinear"]
    assert not any(stored[each.input[2]].any() for each in pairs)
    results = {each.output[0] for each in pairs}
    read = {each.name: [name in results for name in each.input[:2]] for each in graph.node}
    assert read["up1_node"] == [True, True]
    assert read["sum0_node"] == [False, True]
    assert read["down1_node"] == read["sum1_node"] == [False, False]


@pytest.mark.parametrize(("kind", "bound"), [("int8", 0.02), ("fp8", 0.1)])
@pytest.mark.parametrize("first", ["as given", "fp16", "folded"])
def test_a_quantized_model_is_valid_and_near_its_original(tmp_path, kind, bound, first):
    path, source = save(residual_network(), tmp_path), tmp_path / "first.onnx"
    if first == "fp16":
        convert_model(path, source, "fp16")
    else:
        source = rewritten(path, "fold_stem") if first == "folded" else path
    result = quantized(path, kind, source)
    onnx.checker.check_model(result, full_check=True)
    assert 1e-3 < error(result, path) < bound


def test_equalizing_saves_the_channels_beside_a_loud_one(tmp_path, monkeypatch):
    path = save(residual_network(outlier=40), tmp_path)
    equalized = error(quantized(path, left_out=["logits_node"]), path)
    monkeypatch.setattr(qdq, "equalizing_factors", lambda graph, peaks, how: {})
    assert equalized < 0.5 * error(quantized(path, left_out=["logits_node"]), path)


def test_balanced_rounding_cancels_on_the_mean_input():
    rng = np.random.default_rng(0)
    rows, means = rng.uniform(-127, 127, (50, 300)), rng.uniform(0, 1, 300)
    whole = balanced(rows, means)
    assert np.array_equal(whole, np.rint(whole).clip(-127, 127))
    assert (
        np.abs((whole - rows) @ means).max() <= 0.5 < np.abs((np.rint(rows) - rows) @ means).mean()
    )
    assert np.std(whole - rows) < 1.02 * np.std(np.rint(rows) - rows)


def test_no_sample_both_calibrates_and_judges():
    stack = np.arange(6.0)[:, None]
    (kept,) = calibration_sets([{"x": stack[:4]}, {"x": stack[2:]}], [0])
    assert kept["x"].ravel().tolist() == [0, 1, 0, 1]


def test_what_every_set_shares_is_no_sample():
    sets = [{"table": np.ones((9, 9)), "x": np.full((2, 1), n)} for n in range(4)]
    assert [each["x"][0, 0] for each in calibration_sets(sets, [0, 1])] == [0, 1]


@pytest.mark.parametrize("case", ["own residual", "old upsample", "wider operand"])
def test_an_awkward_graph_stays_near_its_original(tmp_path, case):
    rng = np.random.default_rng(0)
    loud = rng.normal(0, 0.3, (16, 3, 1, 1)) * rng.lognormal(0, 1, (16, 1, 1, 1))
    weights = [constant("a", loud), weight(rng, "b", (16, 16, 1, 1), std=0.1)]
    nodes = [node("Conv", ["image", "a"], "first"), node("Relu", ["first"], "x")]
    if case == "own residual":
        nodes += [node("Conv", ["x", "b"], "inner"), node("Add", ["inner", "x"], "sum")]
        nodes += [node("Conv", ["sum", "b"], "y")]
    elif case == "old upsample":
        weights += [constant("twice", [1, 1, 2, 2])]
        nodes += [node("Upsample", ["x", "twice"], "large"), node("Conv", ["large", "b"], "y")]
    else:
        nodes += [node("Unsqueeze", ["x"], "wide", axes=[0]), node("Conv", ["x", "b"], "inner")]
        nodes += [node("Add", ["inner", "wide"], "y")]
    dims = [None] * (5 if case == "wider operand" else 4)
    built = model(nodes, [value("image", [4, 3, 16, 16])], [value("y", dims)], weights, opset=9)
    path = save(built, tmp_path)
    onnx.checker.check_model(result := quantized(path), full_check=True)
    assert all(np.ndim(site.means) == 1 for site in calibrate(path, SETS).sites)
    assert error(result, path) < 0.06


@pytest.mark.parametrize(
    ("operator", "options"), [("Clip", {"min": 0.0, "max": 6.0}), ("Pad", {"pads": [0] * 8})]
)
def test_bounds_that_are_attributes_survive_int8_among_fp16(tmp_path, operator, options):
    random = np.random.default_rng(0)
    weights = [constant(n, random.normal(size=(16, c, 1, 1))) for n, c in (("a", 3), ("b", 16))]
    nodes = [
        node("Conv", ["image", "a"], "x"),
        node(operator, ["x"], "bounded", **options),
        node("Conv", ["bounded", "b"], "y"),
    ]
    ends = [value("image", [4, 3, 16, 16])], [value("y", [4, 16, 16, 16])]
    path = save(model(nodes, *ends, weights, opset=10), tmp_path)
    (calibration := tmp_path / "calibration.json").write_text(
        json.dumps(to_json(calibrate(path, SETS)))
    )
    source = BuildInput(
        path, describe_model(path), Request(), (), tmp_path, calibration=calibration
    )
    kinds = {"int8": ("stem", "convolution")}
    result = model_for(source, {"precision": "int8+fp16"}, Recipe(), True, kinds)
    assert "QuantizeLinear" in [each.op_type for each in onnx.load(result).graph.node]
    assert error(result, path) < 0.06


@pytest.mark.parametrize("operator", ["MatMul", "Gemm"])
def test_an_int8_product_among_fp16_layers_has_fp32_scales(tmp_path, operator):
    proto, sets = wide_product(operator)
    path, half, result = save(proto, tmp_path), tmp_path / "half.onnx", tmp_path / "int8.onnx"
    convert_model(path, half, "fp16")
    quantize_model(half, result, "int8", calibrate(path, sets))
    onnx.checker.check_model(result, full_check=True)
    graph = onnx.load(result).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    scales = [types[each.input[1]] for each in graph.node if each.op_type == "DequantizeLinear"]
    assert scales == [onnx.TensorProto.FLOAT] * 2
    np.testing.assert_allclose(run(result, sets[0]), run(path, sets[0]), atol=5e-3)
