"""Models of one operator that a TensorRT may lack."""

import numpy as np
import onnx
import onnx.parser

from tacticopt.rewrites.pipeline import ALWAYS_DECOMPOSED

EVERY = ALWAYS_DECOMPOSED | {
    "Gelu",
    "LayerNormalization",
    "Mish",
    "RMSNormalization",
    "RotaryEmbedding",
}
MATRICES = "float[3,4] a, float[5,4] b, float[5] c"
HEADS = "float[2,4,3,8] q, float[2,2,5,8] k, float[2,2,5,8] v"
ROWS = "float[2,3,4] x, float[4] g, float[4] b"
# The opset, the inputs, and a node that makes `y`.
NODES = {
    "Gemm": (17, MATRICES, "y = Gemm<alpha=0.5, beta=2.0, transB=1>(a, b, c)"),
    "old Gemm": (9, MATRICES, "y = Gemm<beta=0.25, transB=1>(a, b, c)"),
    "grouped heads": (23, HEADS, "y = Attention<is_causal=1>(q, k, v)"),
    "boolean mask": (23, f"{HEADS}, bool[3,5] m", "y = Attention(q, k, v, m)"),
    "past": (
        23,
        f"{HEADS}, float[3,7] m, float[2,2,2,8] pk, float[2,2,2,8] pv",
        "y, keys, values = Attention<scale=0.2>(q, k, v, m, pk, pv)",
    ),
    "flat heads": (
        23,
        "float[2,3,16] q, float[2,3,16] k",
        "y = Attention<q_num_heads=2, kv_num_heads=2>(q, k, k)",
    ),
    "causal past": (
        24,
        f"{HEADS}, bool[2,1,3,7] m, float[2,2,2,8] pk, float[2,2,2,8] pv",
        "y, keys, values = Attention<is_causal=1, softcap=2.0>(q, k, v, m, pk, pv)",
    ),
    "short mask": (24, f"{HEADS}, float[3,4] m", "y = Attention(q, k, v, m)"),
    "scores shown": (23, HEADS, 'y, "", "", scores = Attention(q, k, v)'),
    "rotary": (
        23,
        "float[1,2,3,8] x, float[1,3,4] c, float[1,3,4] s",
        "y = RotaryEmbedding(x, c, s)",
    ),
    "RMS": (23, ROWS, "y = RMSNormalization<epsilon=0.1>(x, g)"),
    "layer": (17, ROWS, "y = LayerNormalization(x, g, b)"),
    "two axes": (18, "float[2,3,4] x, float[3,4] g", "y, u, r = LayerNormalization<axis=1>(x, g)"),
    "Gelu": (20, ROWS, 'y = Gelu<approximate="tanh">(x)'),
    "Mish": (20, ROWS, "y = Mish(x)"),
    "Swish": (24, ROWS, "y = Swish(x)"),
}


def one_node(opset, inputs, text):
    proto = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}]> main ({inputs}) => () {{ [own] {text} }}'
    )
    proto.graph.output.extend(onnx.ValueInfoProto(name=n) for n in proto.graph.node[0].output if n)
    return onnx.shape_inference.infer_shapes(proto)


def inputs_for(proto):
    random, types = (
        np.random.default_rng(0),
        {v.name: v.type.tensor_type for v in proto.graph.input},
    )
    arrays = {n: random.normal(size=[d.dim_value for d in t.shape.dim]) for n, t in types.items()}
    is_bool = {name for name, each in types.items() if each.elem_type == onnx.TensorProto.BOOL}
    return {n: a > -0.5 if n in is_bool else a.astype("f") for n, a in arrays.items()}
