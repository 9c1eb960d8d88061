"""Small networks with parts that FP16 would spoil, and their conversion."""

import numpy as np
import onnx
import onnx.parser

from tacticopt.rewrites.precision.convert import convert_model
from tests.cases import constant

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


def converted(path, precision="fp16"):
    folder = path.parent / "converted"
    folder.mkdir(exist_ok=True)
    convert_model(path, folder / "model.onnx", precision)
    return onnx.load(folder / "model.onnx")


def types_of(proto):
    graph = onnx.shape_inference.infer_shapes(proto, strict_mode=True, check_type=True).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.output)}
    return {each.name: types.get(each.output[0]) for each in graph.node}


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


COLUMN = "f = Cast<to=1>(n); c = Unsqueeze(f, last);"
ANGLES = {
    "MatMul": f"{COLUMN} a = MatMul(c, frequency_row)",
    "Mul": f"{COLUMN} a = Mul(c, frequencies)",
    "Einsum": 'f = Cast<to=1>(n); a = Einsum<equation="bi,j->bij">(f, frequencies)',
    "moved": f"{COLUMN} b = MatMul(c, frequency_row); d = Concat<axis=0>(b);"
    "a = Transpose<perm=[0,2,1]>(d)",
}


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
