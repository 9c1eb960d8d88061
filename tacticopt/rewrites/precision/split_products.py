"""3xTF32: each FP32 product as three in TF32, for a TensorRT that multiplies in nothing finer.

An operand is a high part, which TF32 holds exactly, plus a low part. Then
a b = a_high b_high + a_low b_high + a b_low, and only the two small terms are rounded. The three
are joined along the axis that the product sums over, so it stays one layer. As three layers and
two sums, TensorRT-RTX 1.4 got them wrong at some shapes.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.tensors import Array
from tacticopt.model.ir_model import read_ir, save_ir
from tacticopt.rewrites.match.editing import Replacement, infer_shapes, tidy
from tacticopt.rewrites.match.patterns import attribute, constant, is_op, operand

_FLOAT = ir.DataType.FLOAT
# The sign, the exponent and the first ten bits of the fraction.
_TF32_BITS = 0xFFFFE000
_LARGEST_HALF = 65504
_HIGH, _LOW, _WHOLE = range(3)
# For each operand, its part in each of the three terms.
_TERMS = ((_HIGH, _LOW, _WHOLE), (_HIGH, _HIGH, _LOW))


def split_products(source: Path, destination: Path) -> bool:
    """Whether there was any product. The graph must be of opset 11 or later."""
    model = read_ir(source)
    infer_shapes(model)
    products = {node: axes for node in model.graph.all_nodes() if (axes := _summed_axes(node))}
    for node, axes in products.items():
        new = Replacement(node)
        for position, axis in enumerate(axes):
            joined = _joined(new, operand(node, position), _TERMS[position], axis)
            node.replace_input_with(position, joined)
    if products:
        tidy(model)
        save_ir(model, source.parent, destination)
    return bool(products)


def _summed_axes(node: ir.Node) -> tuple[int, int] | None:
    """Of the two operands of an FP32 product. A grouped convolution's sums are short."""
    if not any(each and each.dtype == _FLOAT for each in (*node.inputs, *node.outputs)):
        return None
    if is_op(node, "Conv", "ConvTranspose") and attribute(node, "group", 1) == 1:
        return 1, int(node.op_type == "Conv")
    if is_op(node, "Gemm"):
        return int(not attribute(node, "transA")), int(bool(attribute(node, "transB")))
    if is_op(node, "MatMul"):
        shape = operand(node, 1).shape
        return -1, -1 if shape is not None and len(shape) == 1 else -2
    return None


def _joined(new: Replacement, value: ir.Value, terms: Sequence[int], axis: int) -> ir.Value:
    if (weight := constant(value)) is not None:
        shape = list(weight.shape.numpy())
        shape[axis] *= len(terms)
        return new.weight(lambda: _joined_weight(weight.numpy(), terms, axis), _FLOAT, shape)
    # FP16 has the digits of TF32. What lies beyond its range stays in the low part.
    half = new.add("Cast", value, to=ir.DataType.FLOAT16)
    ends = (new.number(sign * _LARGEST_HALF, ir.DataType.FLOAT16) for sign in (-1, 1))
    high = new.add("Cast", new.add("Clip", half, *ends), to=_FLOAT)
    parts = high, new.add("Sub", value, high), value
    return new.add("Concat", *(parts[each] for each in terms), axis=axis)


def _joined_weight(weight: Array, terms: Sequence[int], axis: int) -> Array:
    high = (weight.view(np.uint32) & _TF32_BITS).view(np.float32)
    parts = high, weight - high, weight
    return np.concatenate([parts[each] for each in terms], axis)
