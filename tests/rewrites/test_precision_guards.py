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
from tests.rewrites.test_mixed_precision import converted, types_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(1, 8, 8)).astype("f")
LOWEST = np.finfo("f").min
FAINT = np.r_[np.full(4, 1e-9), np.ones(4)]
CONSTANTS = {
    **{name: RANDOM.normal(0, 0.4, (8, 8)) for name in ("w_in", "w", "w_out")},
    "zero": 0,
    "one": 1,
    "two": 2,
    "three": 3,
    "minus_half": -0.5,
    "k300": 300,
    "k1e4": 1e4,
    "huge": 1e9,
    "tiny": 1e-9,
    "lowest": LOWEST,
    "near_limit": -65504,
    "epsilon": 1e-12,
    "faint": FAINT,
    "loud": 1 / FAINT,
    "ones": np.ones(8),
    "zeros": np.zeros(8),
    "w_huge": RANDOM.normal(0, 1e8, (8, 8)),
    "w_tiny": RANDOM.normal(0, 1e-9, (8, 8)),
    "w_faint": RANDOM.normal(0, 0.4, (8, 8)) * FAINT,
    "w_loud": RANDOM.normal(0, 0.4, (8, 8)) / FAINT[:, None],
    "w_large": RANDOM.normal(0, 1e3, (8, 8)),
    "variances": np.full(8, 1e7),
    "causal": np.triu(np.full((8, 8), LOWEST), 1),
    "frequencies": 100.0 ** -(np.arange(8) / 8),
    "frequency_row": [100.0 ** -(np.arange(8) / 8)],
}
INTEGERS = {"last": [-1], "second": [1], "billion": 10**9, "pads": [0, 0, 1, 0, 0, -1]}
INTEGERS["margin"] = [0, 0, 1, 0, 0, 0]


def network(body, opset=17):
    """`body` makes `m` of `h`. It may read the integers `n`, and any constant above."""
    proto = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : {opset}]>
        main (float[1,8,8] x, int64[1,8] n) => (float[1,8,8] y) {{
            h = MatMul(x, w_in)
            {body.replace(";", " ")}
            y = MatMul(m, w_out)
        }}""")
    read = {name for node in proto.graph.node for name in node.input}
    for values, dtype in ((CONSTANTS, np.float32), (INTEGERS, np.int64)):
        proto.graph.initializer.extend(constant(n, values[n], dtype) for n in read & set(values))
    for node in proto.graph.node:
        node.name = node.output[0]
    return proto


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


EXTREME = {
    "factor": "a = Mul(h, huge); b = Relu(a); m = Div(b, huge)",
    "tiny factor": "a = Mul(h, tiny); b = Relu(a); m = Div(b, tiny)",
    "by channel": "a = Mul(h, faint); b = Relu(a); m = Mul(b, loud)",
    "by channel, with a bias": "a = Mul(h, faint); b = Add(a, faint); m = Div(b, faint)",
    "across a layer": "a = Mul(h, tiny); b = MatMul(a, w); m = Mul(b, huge)",
    "weight": "a = MatMul(h, w_huge); m = Mul(a, tiny)",
    "tiny weight": "a = MatMul(h, w_tiny); b = Relu(a); m = MatMul(b, w_huge)",
    "weight's channels": "a = MatMul(h, w_faint); m = Mul(a, loud)",
    "weight's rows": "a = Mul(h, faint); m = MatMul(a, w_loud)",
    "transposed weight": "t = Transpose(w_huge); a = MatMul(h, t); m = Div(a, huge)",
    "bias": "a = Mul(h, k1e4); b = Add(a, huge); c = Div(b, huge); m = Mul(c, h)",
    "bound": "a = Mul(h, huge); b = Clip(a, zero, huge); m = Mul(b, tiny)",
    "padding": "a = Pad(h, pads, huge); b = Mul(a, tiny); m = Add(b, h)",
    "padding for a pool": "a = Pad(h, margin, lowest); m = MaxPool<kernel_shape=[2]>(a)",
    "masked maximum": "c = Less(h, one); a = Where(c, h, lowest); b = ReduceMax<axes=[-1]>(a);"
    "m = Mul(h, b)",
    "computed": "c = Mul(k1e4, k1e4); a = Mul(h, c); m = Div(a, c)",
    "cast": "c = Cast<to=1>(billion); a = Mul(h, c); m = Div(a, c)",
    "cast alike": "c = CastLike(billion, h); a = Mul(h, c); m = Div(a, c)",
    "normalized away": "a = Mul(h, huge); m = LayerNormalization(a, ones)",
    "variance": "a = MatMul(h, w_large); m = BatchNormalization(a, ones, zeros, zeros, variances)",
    "epsilon": "a = Relu(h); b = Add(a, epsilon); m = Log(b)",
    "least divisor": "a = Relu(h); b = Max(a, epsilon); m = Div(a, b)",
    "no mask": "c = Less(h, zero); a = Where(c, lowest, h); m = Div(a, lowest)",
    "scaled logits": "a = Mul(h, huge); b = Add(a, h); m = Softmax(b)",
}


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


KEEP = "f = Cast<to=1>(n); d = Sub(one, f);"
MASKS = {
    "product": f"{KEEP} k = Mul(d, lowest); a = Add(s, k)",
    "just in range": f"{KEEP} k = Mul(d, near_limit); a = Add(s, k)",
    "subtracted": f"{KEEP} k = Mul(d, huge); a = Sub(s, k)",
    "chosen": "c = Cast<to=9>(n); k = Where(c, zero, lowest); a = Add(s, k)",
    "filled": "c = Cast<to=9>(n); a = Where(c, s, lowest)",
    "two": "c = Cast<to=9>(n); k = Where(c, zero, lowest); b = Add(s, k); a = Add(b, causal)",
    "compared": f"{KEEP} j = Mul(d, lowest); c = Equal(j, lowest); k = Where(c, j, causal);"
    "a = Add(s, k)",
    "of any shape": "z = Shape(s); j = ConstantOfShape<value=float[1]{-3e38}>(z);"
    "k = Trilu(j, second); a = Add(s, k)",
}
SCORES = "t = Transpose<perm=[0,2,1]>(h); s = MatMul(h, t);"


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


def test_no_cast_follows_a_softmax_or_splits_a_gelu(tmp_path):
    body = f"""{SCORES} a = Cast<to=1>(s); p = Softmax(a); q = Cast<to=1>(p); c = IsNaN(q);
        r = Where(c, zero, q); u = MatMul(r, h);
        cube = Pow(u, three); v = Add(u, cube); g = Tanh(v); m = Mul(u, g)"""
    after, _, error = lower(body, tmp_path)
    assert [node.output[0] for node in after.graph.node if node.op_type == "Cast"] == ["x/low", "y"]
    assert error < 5e-3


COLUMN = "f = Cast<to=1>(n); c = Unsqueeze(f, last);"
ANGLES = {
    "MatMul": f"{COLUMN} a = MatMul(c, frequency_row)",
    "Mul": f"{COLUMN} a = Mul(c, frequencies)",
    "Einsum": 'f = Cast<to=1>(n); a = Einsum<equation="bi,j->bij">(f, frequencies)',
    "moved": f"{COLUMN} b = MatMul(c, frequency_row); d = Concat<axis=0>(b);"
    "a = Transpose<perm=[0,2,1]>(d)",
}


@pytest.mark.parametrize("name", ANGLES)
def test_angles_keep_their_digits(name, tmp_path):
    body = f"{ANGLES[name]}; s = Sin(a); k = Cos(a); u = Mul(h, s); v = Mul(h, k); m = Add(u, v)"
    _, wide, error = lower(body, tmp_path, n=range(4001, 4009))
    assert error < 5e-3
    assert wide.isdisjoint({"h", "u", "v", "m", "y"})


def test_a_network_that_ends_in_a_sine_is_lowered(tmp_path):
    assert lower("a = Relu(h); b = MatMul(a, w); m = Sin(b)", tmp_path)[1] == {"m"}


MEAN = "ReduceMean<axes=[-1]>"
CENTRE = f"u = {MEAN}(g); c = Sub(g, u);"
DIVIDE = "e = Add(v, epsilon); r = Sqrt(e); o = Div(c, r)"
VARIANCES = {
    "Pow": f"{CENTRE} q = Pow(c, two); v = {MEAN}(q); {DIVIDE}",
    "Mul": f"{CENTRE} q = Mul(c, c); v = {MEAN}(q); {DIVIDE}",
    "centred twice": f"{CENTRE} d = Sub(g, u); q = Mul(c, d); v = {MEAN}(q); {DIVIDE}",
    "pooled": f"{CENTRE} q = Mul(c, c); v = GlobalAveragePool(q); {DIVIDE}",
    "Einsum": f'{CENTRE} q = Einsum<equation="ijk,ijk->ij">(c, c);v = Unsqueeze(q, last); {DIVIDE}',
    "moments": f"{CENTRE} q = Mul(g, g); a = {MEAN}(q); b = Mul(u, u); v = Sub(a, b); {DIVIDE}",
    "inverse root": "q = Mul(g, g); v = ReduceSum(q, last); e = Add(v, epsilon);"
    "r = Pow(e, minus_half); o = Mul(g, r)",
    "Reciprocal": f"q = Mul(g, g); v = {MEAN}(q); e = Add(v, epsilon); r = Sqrt(e);"
    "i = Reciprocal(r); o = Mul(g, i)",
    "norm": "v = ReduceL2<axes=[-1]>(g); e = Clip(v, epsilon); o = Div(g, e)",
}


@pytest.mark.parametrize("name", VARIANCES)
def test_a_variance_keeps_its_range(name, tmp_path):
    rows = np.array([0, 1e-3, 1, 1, 100, 1000, 1000, 3000], "f")[:, None]
    body = f"g = Neg(h); {VARIANCES[name]}; m = Mul(o, ones)"
    _, wide, error = lower(body, tmp_path, x=X * rows)
    assert error < 5e-3
    assert wide.isdisjoint({"h", "g", "m", "y"})
