"""Operators in simpler ones, where ONNX has no function for them that suits TensorRT.

ONNX's normalizations compute their axes, which the parser needs as constants, and its Attention is
too roundabout to be fused. Each function here returns the node's results, or None to decline.
"""

from collections.abc import Callable, Sequence
from string import ascii_lowercase

import numpy as np
import onnx_ir as ir

from tacticopt.rewrites.match.attention import HEADS_FIRST
from tacticopt.rewrites.match.editing import Replacement
from tacticopt.rewrites.match.patterns import attribute, known_size, operand

Results = Sequence[ir.Value | None] | None

# The opsets that brought these.
_OPTIONAL_BIAS, _AXES_AS_INPUT, _SHORT_MASKS = 11, 18, 24
_EPSILON = 1e-5
_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def element_type(value: ir.Value) -> ir.DataType:
    """Behind a plugin, ONNX cannot tell a type."""
    return value.dtype or _FLOAT


def _gemm(node: ir.Node, new: Replacement) -> Results:
    left, right, bias = (*node.inputs, None)[:3]
    dtype = element_type(operand(node, 0))

    def scaled(value: ir.Value, name: str) -> ir.Value:
        factor = attribute(node, name, 1)
        return value if factor == 1 else new.add("Mul", value, new.number(factor, dtype))

    zero = [new.number([0], dtype)] if new.opset < _OPTIONAL_BIAS else []
    flags = {name: attribute(node, name, 0) for name in ("transA", "transB")}
    # It keeps its name, by which its calibration is found.
    product = scaled(new.add("Gemm", left, right, *zero, heir_of=node, **flags), "alpha")
    if bias is None or not attribute(node, "beta", 1):
        return [product]
    return [new.add("Add", product, scaled(bias, "beta"))]


def _einsum(node: ir.Node, new: Replacement) -> Results:
    """In lower case."""
    equation = attribute(node, "equation").replace(" ", "")
    letters = sorted(set(filter(str.isalpha, equation)))
    if "->" not in equation:
        # The result has the letters that come once, in an order that other letters would change.
        once = (letter for letter in letters if equation.count(letter) == 1)
        equation += "->" + "..." * ("..." in equation) + "".join(once)
    lowered = equation.translate(dict(zip(map(ord, letters), ascii_lowercase, strict=False)))
    return [new.add("Einsum", *node.inputs, heir_of=node, equation=lowered)]


def _elu(node: ir.Node, new: Replacement) -> Results:
    """Only the negative part is raised to a power, so nothing overflows."""
    source = operand(node, 0)
    dtype, positive = element_type(source), new.add("Relu", source)
    power = new.add("Exp", new.add("Sub", source, positive))
    negative = new.add("Sub", power, new.number(1, dtype))
    scaled = new.add("Mul", negative, new.number(attribute(node, "alpha", 1.0), dtype))
    return [new.add("Add", positive, scaled)]


def _normalization(node: ir.Node, new: Replacement) -> Results:
    first = attribute(node, "axis", -1)
    if first >= 0 and (first := first - len(operand(node, 0).shape or ())) >= 0:
        raise ValueError("the rank is not known")
    return normalized(node, new, node.inputs, list(range(first, 0)))


def normalized(
    node: ir.Node, new: Replacement, inputs: Sequence[ir.Value | None], axes: list[int]
) -> tuple[ir.Value, ir.Value | None, ir.Value]:
    """As PyTorch spelled it before opset 17, which TensorRT fuses. Its statistics are FP32."""
    source, gain, bias = (*inputs, None)[:3]
    dtype = element_type(operand(node, 0))
    assert source is not None

    def mean(value: ir.Value) -> ir.Value:
        if new.opset < _AXES_AS_INPUT:
            return new.add("ReduceMean", value, axes=axes)
        return new.add("ReduceMean", value, new.integers(axes))

    def cast(value: ir.Value, to: ir.DataType) -> ir.Value:
        return value if dtype == _FLOAT else new.add("Cast", value, to=to)

    values, center = cast(source, _FLOAT), None
    if node.op_type == "LayerNormalization":
        values = new.add("Sub", values, center := mean(values))
    variance = mean(new.add("Pow", values, new.number(2, _FLOAT)))
    epsilon = new.number(attribute(node, "epsilon", _EPSILON), _FLOAT)
    spread = new.add("Sqrt", new.add("Add", variance, epsilon))
    result = new.add("Mul", cast(new.add("Div", values, spread), dtype), gain)
    return new.add("Add", result, bias) if bias else result, center, new.add("Reciprocal", spread)


def _attention(node: ir.Node, new: Replacement) -> Results:
    """Two products with only a scale, one mask and a Softmax between, which becomes one kernel."""
    if _is_unusual(node, new.opset):
        return None
    mask, past_key, past_value = (*node.inputs[3:], None, None, None)[:3]
    query, key, value = (operand(node, position) for position in range(3))
    dtype, heads = element_type(query), attribute(node, "q_num_heads")
    if is_flat := bool(heads) and (query.shape is None or len(query.shape) == 3):
        query = _by_head(query, heads, new)
        key, value = (_by_head(each, attribute(node, "kv_num_heads"), new) for each in (key, value))
    groups = _head_groups(query, key, new)
    key, value = (
        new.add("Concat", past, each, axis=2) if past else each
        for past, each in ((past_key, key), (past_value, value))
    )
    keys, values = (
        new.add("Gather", each, groups, axis=1) if groups else each for each in (key, value)
    )
    scores = new.add("MatMul", query, new.add("Transpose", keys, perm=(0, 1, 3, 2)))
    scores = new.add("Mul", scores, _scale(node, query, new))
    if cap := attribute(node, "softcap"):
        limit = new.number(cap, dtype)
        scores = new.add("Mul", new.add("Tanh", new.add("Div", scores, limit)), limit)
    zero, hidden = new.number(0, dtype), new.number(-np.inf, dtype)
    bias = new.add("Where", mask, zero, hidden) if mask and mask.dtype == ir.DataType.BOOL else mask
    if attribute(node, "is_causal"):
        bias = new.add("Where", _is_ahead(query, key, past_key, new), hidden, bias or zero)
    weights = new.add("Softmax", new.add("Add", scores, bias) if bias else scores, axis=-1)
    result = new.add("MatMul", weights, values)
    if mask:
        # A wholly masked row gives zeros.
        result = new.add("Where", new.add("IsNaN", result), zero, result)
    if is_flat:
        result = new.add("Transpose", result, perm=HEADS_FIRST)
        result = new.add("Reshape", result, new.integers([0, 0, -1]))
    return [result, new.add("Identity", key), new.add("Identity", value)]


def _is_unusual(node: ir.Node, opset: int) -> bool:
    """Whether it shows its scores, has a window or padded keys, or a mask that may be too short."""
    _, key, _, mask, past = (*node.inputs, None, None)[:5]
    masked, keys = known_size(mask, -1), (known_size(key, -2), known_size(past, -2) if past else 0)
    is_short = opset >= _SHORT_MASKS and masked and masked != sum(filter(None, keys))
    has_window = any(attribute(node, f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    return bool(
        is_short or has_window or any(node.inputs[6:]) or any(v.name for v in node.outputs[3:])
    )


def _by_head(value: ir.Value, heads: int, new: Replacement) -> ir.Value:
    size = (known_size(value, 2) or 0) // heads or None
    split = new.add("Reshape", value, new.integers([0, 0, heads, size or -1]))
    result = new.add("Transpose", split, perm=HEADS_FIRST)
    result.dtype, result.shape = element_type(value), ir.Shape([None, heads, None, size])
    return result


def _head_groups(query: ir.Value, key: ir.Value, new: Replacement) -> ir.Value | None:
    """The key's head for each of the query's, unless they have as many."""
    heads, shared = known_size(query, 1), known_size(key, 1)
    if heads and shared:
        return None if heads == shared else new.constant(np.arange(heads) // (heads // shared))
    repeats = new.add("Div", _size(query, 1, new), _size(key, 1, new))
    return new.add("Div", _positions(query, 1, new), repeats)


def _scale(node: ir.Node, query: ir.Value, new: Replacement) -> ir.Value:
    size, dtype = known_size(query, 3), element_type(query)
    if (scale := attribute(node, "scale", size and size**-0.5)) is not None:
        return new.number(scale, dtype)
    root = new.add("Sqrt", new.add("Cast", _size(query, 3, new), to=_FLOAT))
    return new.add("Cast", new.add("Reciprocal", root), to=dtype)


def _is_ahead(query: ir.Value, key: ir.Value, past: ir.Value | None, new: Replacement) -> ir.Value:
    """For each query and each key, whether the key comes later."""
    rows = new.add("Unsqueeze", _positions(query, 2, new), new.integers([1]))
    rows = new.add("Add", rows, _size(past, 2, new)) if past else rows
    return new.add("Less", rows, _positions(key, 2, new))


def _size(value: ir.Value, axis: int, new: Replacement) -> ir.Value:
    return new.add("Gather", new.add("Shape", value), new.number(axis, _INT64))


def _positions(value: ir.Value, axis: int, new: Replacement) -> ir.Value:
    return new.add("Range", new.number(0, _INT64), _size(value, axis, new), new.number(1, _INT64))


EXPANSIONS: dict[str, Callable[[ir.Node, Replacement], Results]] = {
    "Attention": _attention,
    "Einsum": _einsum,
    "Elu": _elu,
    "Gemm": _gemm,
    "LayerNormalization": _normalization,
    "RMSNormalization": _normalization,
}
