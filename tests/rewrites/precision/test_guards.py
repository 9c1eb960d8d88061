"""What a lower precision would spoil stays FP32, and no more than that.

Each model has its awkward part between two projections, which must still be lowered.
"""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from tests.cases import constant
from tests.networks import save
from tests.rewrites.lowered import (
    ANGLES,
    EXTREME,
    INTEGERS,
    MASKS,
    SCORES,
    VARIANCES,
    X,
    converted,
    network,
    types_of,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
INTEGERS["margin"] = [0, 0, 1, 0, 0, 0]


def lower(body, folder, x=X, n=range(8), precision="fp16", opset=17):
    """The lowered model, the names of its nodes that still make FP32, and its error."""
    before = network(body, opset)
    after = converted(save(before, folder), precision)
    onnx.checker.check_model(after, full_check=True)
    inputs = {"x": x, "n": np.array([n], np.int64)}
    wanted, got = (
        ReferenceEvaluator(m).run(None, inputs)[0].astype(float) for m in (before, after)
    )
    own = {node.name for node in before.graph.node}
    wide = {name for name, kind in types_of(after).items() if kind == TensorProto.FLOAT} & own
    return after, wide, np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("name", EXTREME)
def test_a_constant_beyond_fp16_keeps_its_effect(name, tmp_path):
    _, wide, error = lower(EXTREME[name], tmp_path)
    assert error < 5e-3
    assert wide.isdisjoint({"h", "y"})


def test_a_factor_that_brings_an_input_into_range_costs_no_layer(tmp_path):
    proto = network("m = Relu(h)")
    proto.graph.node[0].input[0] = "scaled"
    proto.graph.node.insert(0, onnx.parser.parse_node("scaled = Mul(turned, tiny)"))
    proto.graph.node.insert(0, onnx.parser.parse_node("turned = Neg(x)"))
    proto.graph.initializer.append(constant("tiny", 1e-9))
    types = types_of(converted(save(proto, tmp_path)))
    assert types["turned"] == types["scaled"] == TensorProto.FLOAT
    assert types["h"] == types["y"] == TensorProto.FLOAT16


def test_a_dead_channel_costs_nothing(tmp_path):
    _, wide, error = lower("a = Mul(h, faint); m = Add(a, ones)", tmp_path)
    assert not wide
    assert error < 5e-3


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_clamped_and_attention_stays_in_one_piece(name, precision, tmp_path):
    body = f"{SCORES} {MASKS[name]}; p = Softmax(a); m = MatMul(p, h)"
    _, wide, error = lower(body, tmp_path, n=[1] * 5 + [0] * 3, precision=precision)
    assert error < (5e-3 if precision == "fp16" else 5e-2)
    assert wide.isdisjoint({"s", "a", "b", "p", "m"})
    # Rows that are masked throughout, with scores far below zero.
    body = body.replace("s = MatMul(h, t)", "r = MatMul(h, t); s = Sub(r, k300)")
    assert np.isfinite(lower(body, tmp_path, n=[0] * 8, precision=precision)[2])


@pytest.mark.parametrize("after", ["b = Identity(a)", "b = Div(a, three)", "b = Add(a, h)"])
@pytest.mark.parametrize("name", ["product", "subtracted", "chosen", "filled", "compared"])
def test_a_wholly_masked_row_keeps_its_equal_weights(name, after, tmp_path):
    body = f"{SCORES} {MASKS[name]}; {after}; p = Softmax(b); m = MatMul(p, h)"
    assert lower(body, tmp_path, n=[0] * 8)[2] < 5e-3


def test_scores_get_no_floor_where_no_row_can_be_wholly_masked(tmp_path):
    body = f"{SCORES} a = Add(s, causal); p = Softmax(a); m = MatMul(p, h)"
    assert "Max" not in [node.op_type for node in lower(body, tmp_path)[0].graph.node]


def test_no_cast_follows_a_softmax_or_splits_a_gelu(tmp_path):
    body = f"""{SCORES} a = Cast<to=1>(s); p = Softmax(a); q = Cast<to=1>(p); c = IsNaN(q);
        r = Where(c, zero, q); u = MatMul(r, h);
        cube = Pow(u, three); v = Add(u, cube); g = Tanh(v); m = Mul(u, g)"""
    after, _, error = lower(body, tmp_path)
    assert [node.output[0] for node in after.graph.node if node.op_type == "Cast"] == ["x/low", "y"]
    assert error < 5e-3


@pytest.mark.parametrize("name", ANGLES)
def test_angles_keep_their_digits(name, tmp_path):
    body = f"{ANGLES[name]}; s = Sin(a); k = Cos(a); u = Mul(h, s); v = Mul(h, k); m = Add(u, v)"
    _, wide, error = lower(body, tmp_path, n=range(4001, 4009))
    assert error < 5e-3
    assert wide.isdisjoint({"h", "u", "v", "m", "y"})


def test_a_network_that_ends_in_a_sine_is_lowered(tmp_path):
    assert lower("a = Relu(h); b = MatMul(a, w); m = Sin(b)", tmp_path)[1] == {"m"}


@pytest.mark.parametrize("name", VARIANCES)
def test_a_variance_keeps_its_range(name, tmp_path):
    rows = np.array([0, 1e-3, 1, 1, 100, 1000, 1000, 3000], "f")[:, None]
    body = f"g = Neg(h); {VARIANCES[name]}; m = Mul(o, ones)"
    _, wide, error = lower(body, tmp_path, x=X * rows)
    assert error < 5e-3
    assert wide.isdisjoint({"h", "g", "m", "y"})
