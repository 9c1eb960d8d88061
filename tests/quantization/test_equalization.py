"""Cross-layer equalization scales what it can, and never changes what the model computes."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from tacticopt.core.records.recipe import Calibration, Equalization
from tacticopt.model.ir_model import as_written
from tacticopt.quantization.calibration import Calibrator, Method
from tacticopt.quantization.cross_layer_equalization import equalizing_factors
from tacticopt.quantization.qdq import quantize_model
from tests.cases import constant, model, node, value, weight
from tests.networks import pictures, save
from tests.quantization.running import SETS, error

pytestmark = pytest.mark.usefixtures("reference_in_process")

FULL = Equalization(1.0, crosses_concat=True)


def convolution(source, result, before, after, **attributes):
    kernel = weight(np.random.default_rng(0), f"w_{result}", (after, before, 1, 1))
    return node("Conv", [source, kernel.name], result, **attributes), kernel


def factors_of(parts, peaks, how=FULL, outputs=("y",)):
    """The factors, after a check that they leave every output as it was."""
    nodes = [part[0] if isinstance(part, tuple) else part for part in parts]
    weights = [part[1] for part in parts if isinstance(part, tuple)]
    built = model(nodes, [value("x", [1, 4, 2, 2])], [value(n, None) for n in outputs], weights)
    wired = as_written(built, Path())
    factors = equalizing_factors(wired, {n: np.array(p, "f") for n, p in peaks.items()}, how)
    x = {"x": np.random.default_rng(1).normal(size=(1, 4, 2, 2)).astype("f")}
    before = ReferenceEvaluator(built).run(None, x)
    stored = {tensor.name: tensor for tensor in built.graph.initializer}
    for each in (each for each in nodes if each.name in factors):
        tensor = stored[each.input[1]]
        scaled = factors[each.name].scaled_weight(each, numpy_helper.to_array(tensor))
        tensor.raw_data = scaled.astype("f").tobytes()
    for found, expected in zip(ReferenceEvaluator(built).run(None, x), before, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    return {name.removesuffix("_node"): each for name, each in factors.items()}


def chain(middle):
    last = convolution("middle", "y", 2, 6, group=2)
    return [convolution("x", "up", 4, 4), node(middle, ["up"], "middle"), last]


def branches(*more, order=("left", "right"), axis=1):
    both = [convolution("x", "left", 4, 2), convolution("x", "right", 4, 2)]
    joined = node("Concat", order, "joined", axis=axis)
    return [*both, joined, convolution("joined", "y", 2 if axis == 2 else 4, 3), *more]


@pytest.mark.parametrize(("strength", "gains"), [(0.5, [1, 2, 4, 50**0.5]), (1, [1, 4, 16, 50])])
def test_a_gain_is_a_power_of_the_gap_and_has_a_cap(strength, gains):
    factors = factors_of(chain("Relu"), {"middle": [16, 4, 1, 0]}, Equalization(strength))
    np.testing.assert_allclose(factors["up"].written, gains, rtol=1e-6)


@pytest.mark.parametrize(("middle", "outputs"), [("Sigmoid", ["y"]), ("Relu", ["y", "middle"])])
def test_a_stream_that_something_else_reads_is_not_scaled(middle, outputs):
    assert not factors_of(chain(middle), {"middle": [16, 4, 1, 0]}, outputs=outputs)


@pytest.mark.parametrize("axis", [1, -3])
def test_each_part_of_a_concat_gets_its_own_gains(axis):
    factors = factors_of(branches(axis=axis), {"joined": [16, 8, 2, 1]})
    assert factors["left"].written.tolist() == [1, 2]
    assert factors["right"].written.tolist() == [8, 16]


def test_a_part_that_is_quantized_alone_too_keeps_its_peak():
    parts, peaks = branches(convolution("right", "z", 2, 2)), {"joined": [16, 8, 2, 1]}
    factors = factors_of(parts, peaks | {"right": [2, 1]}, outputs=["y", "z"])
    assert factors["y"].read.tolist() == [1, 2, 1, 2]


def test_only_the_part_that_something_else_reads_stays_as_it_is():
    parts = branches(node("Sigmoid", ["right"], "z"))
    factors = factors_of(parts, {"joined": [16, 8, 2, 1]}, outputs=["y", "z"])
    assert factors["y"].read.tolist() == [1, 2, 1, 1]


def test_a_tensor_that_is_joined_to_itself_has_one_gain():
    parts = branches(order=("left", "left"))
    assert factors_of(parts, {"joined": [16, 8, 16, 8]})["y"].read.tolist() == [1, 2, 1, 2]


def test_concats_that_are_added_share_their_gains():
    more = [convolution("x", "third", 4, 2), node("Concat", ["right", "third"], "other", axis=1)]
    more += [node("Add", ["joined", "other"], "sum"), convolution("sum", "z", 4, 2)]
    factors = factors_of(branches(*more), {"sum": [16, 4, 2, 1]}, outputs=["y", "z"])
    assert factors["third"].written.tolist() == factors["left"].written.tolist() == [1, 4]


@pytest.mark.parametrize(
    ("parts", "outputs"),
    [
        (branches(axis=2), ["y"]),
        (branches(convolution("x", "wide", 4, 4), node("Add", ["joined", "wide"], "z")), "yz"),
        (branches((node("MatMul", ["joined", "w"], "z"), constant("w", np.eye(2)))), "yz"),
    ],
    ids=["along the height", "added to one wide tensor", "multiplied along the width"],
)
def test_a_concat_whose_channels_cannot_be_followed_is_not_scaled(parts, outputs):
    assert not factors_of(parts, {"joined": [16, 8], "left": [16, 8]}, outputs=outputs)


def test_a_vector_that_is_added_along_the_width_is_not_scaled():
    parts = [convolution("x", "map", 4, 2), node("GlobalAveragePool", ["map"], "pooled")]
    parts += [node("Flatten", ["pooled"], "flat"), node("Add", ["map", "flat"], "sum")]
    assert not factors_of([*parts, convolution("sum", "y", 2, 2)], {"sum": [16, 1]})


@pytest.mark.parametrize("inner", ["z", "inner"])
def test_a_stream_that_a_branch_reads_is_not_scaled(inner):
    reader, kernel = convolution("middle", inner, 4, 2)
    branch = onnx.helper.make_graph([reader], "branch", [], [value(inner, None)])
    parts = [node("Constant", [], "yes", value=numpy_helper.from_array(np.array(True)))]
    parts += [(node("If", ["yes"], "z", then_branch=branch, else_branch=branch), kernel)]
    assert not factors_of([*chain("Relu"), *parts], {"middle": [16, 4, 1, 1]}, outputs="yz")


@pytest.fixture
def uneven_branches(tmp_path):
    rng, nodes = np.random.default_rng(0), []
    scales = np.r_[np.full(16, 30.0), np.ones(16)][:, None, None]
    kernels = np.split(rng.normal(0, 0.3, (32, 3, 1, 1)) * scales[:, None], 2)
    weights = [constant("w_loud", kernels[0]), constant("w_faint", kernels[1])]
    weights += [constant("w", rng.normal(0, 0.1, (16, 32, 1, 1)) / scales)]
    nodes += [node("Conv", ["image", f"w_{name}"], name) for name in ("loud", "faint")]
    nodes += [node("Concat", ["loud", "faint"], "joined", axis=1)]
    nodes += [node("Conv", ["joined", "w"], "y")]
    tensors = [value("image", list(pictures(4).shape))], [value("y", [4, 16, 16, 16])]
    return save(model(nodes, *tensors, weights), tmp_path)


def test_a_faint_branch_survives_a_concat_with_a_loud_one(uneven_branches, tmp_path):
    calibration = Calibrator(uneven_branches, SETS).calibration(Method(equalization=1.0))
    quantize_model(uneven_branches, result := tmp_path / "qdq.onnx", "int8", calibration)
    assert error(result, uneven_branches) < 0.03


def test_a_stored_calibration_that_names_no_equalization_gives_its_old_graph(
    uneven_branches, tmp_path
):
    path = Calibrator(uneven_branches, SETS).calibration().write(tmp_path / "calibration.json")
    stored = json.loads(path.read_text())
    del stored["equalization"]
    path.write_text(json.dumps(stored))
    quantize_model(uneven_branches, result := tmp_path / "qdq.onnx", "int8", Calibration.read(path))
    tensors = onnx.load(result).graph.initializer
    faint = next(each for each in tensors if each.name.startswith("faint_node"))
    assert np.abs(numpy_helper.to_array(faint)).max() < 1.5
    assert error(result, uneven_branches) > 0.1
