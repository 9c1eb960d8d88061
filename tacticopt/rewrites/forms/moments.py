"""InstanceNormalization of a convolution with a small window, from the moments of the windows.

A channel is w·x for each window x. So its mean is w·E[x] and its variance w·Cov(x)·w, and the
large map is not read for either. Speech models begin like this.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tacticopt.rewrites.forms.parts.convolution import ALIGNMENT, Convolution, rounded_up
from tacticopt.rewrites.forms.parts.layout import Layout, Size
from tacticopt.rewrites.match.patterns import attribute, constant, is_op, operand

_LARGEST_WINDOW = 31
# Windows in one product. A single product for all would be one thread block's work.
_BLOCK = 256


def values(node: ir.Node) -> Sequence[int]:
    conv = _before(node) if is_op(node, "InstanceNormalization") else None
    is_small = conv and conv.groups == 1 and conv.inputs * conv.taps <= _LARGEST_WINDOW
    return (1,) if is_small and all(constant(each) for each in node.inputs[1:]) else ()


def neighbours(node: ir.Node) -> list[ir.Node]:
    return list(filter(None, [operand(node, 0).producer()]))


def apply(node: ir.Node, value: int) -> None:
    conv, new = _before(node), Layout(node, *neighbours(node))
    assert conv is not None
    scale, shift = (each.numpy() for each in map(constant, node.inputs[1:]) if each is not None)
    # A last tap of 1 takes the bias, and makes the sums of the others part of their products.
    weight = np.c_[conv.read_weight().reshape(conv.outputs, -1), conv.layer.read_bias()]
    width = rounded_up(taps := weight.shape[1], ALIGNMENT)
    blocks, count = _blocks_of_windows(new, conv, width)
    # The products cancel in a channel that passes only a quiet band.
    new.needs_fp32 = True
    products = new.add("MatMul", new.add("Transpose", blocks, perm=[0, 1, 3, 2]), blocks)
    sums = new.crop(new.reduce("ReduceSum", products, [1]), {2: (0, taps), 3: (0, taps)})
    assert conv.source.dtype is not None
    moments = new.add("Div", sums, new.add("Cast", new.sizes([count]), to=conv.source.dtype))
    means = new.crop(moments, {2: (taps - 1, taps)})
    outer = new.add("Mul", new.add("Transpose", means, perm=[0, 1, 3, 2]), means)

    def by_channel(statistic: ir.Value, factors: np.ndarray) -> ir.Value:
        """Not a MatMul, which would round to TF32. RTX 1.4 can sum two axes of it wrongly."""
        row = new.add("Reshape", statistic, new.sizes([0, 1, 1, -1]))
        terms = new.add("Mul", row, new.constant(factors.reshape(conv.outputs, 1, -1)))
        return new.reduce("ReduceSum", terms, [3])

    variance = by_channel(new.add("Sub", moments, outer), weight[:, :, None] * weight[:, None])
    epsilon = new.constant(np.array(attribute(node, "epsilon", 1e-5), weight.dtype))
    deviation = new.add("Sqrt", new.add("Add", new.add("Relu", variance), epsilon))
    gain = new.add("Div", new.constant(scale.reshape(-1, 1, 1)), deviation)
    centre = new.add("Mul", by_channel(means, weight[:, None]), gain)
    offset = new.add("Sub", new.constant(shift.reshape(-1, 1, 1)), centre)
    shape = new.sizes([-1, conv.outputs, *[1] * len(conv.axes)])
    gain, offset = (new.add("Reshape", each, shape) for each in (gain, offset))
    new.needs_fp32 = False
    scaled = new.add("Mul", operand(node, 0), gain, heir_of=node)
    new.substitute(node.outputs[0], new.add("Add", scaled, offset))


def _before(node: ir.Node) -> Convolution | None:
    return Convolution.of(operand(node, 0).producer())


def _blocks_of_windows(new: Layout, conv: Convolution, width: int) -> tuple[ir.Value, Size]:
    """By sample, block, window and tap, filled up with zeros. Also the number of real windows."""
    taps, dtype = conv.inputs * conv.taps, conv.layer.weight.dtype.numpy()
    picking = np.eye(width, taps, dtype=dtype).reshape(width, *conv.layer.weight_shape[1:])
    operands = new.constant(picking), new.constant(np.eye(width, dtype=dtype)[taps])
    windows = new.add("Conv", conv.source, *operands, **conv.node.attributes)
    count: Size = 1
    for at, axis in enumerate(conv.axes, 2):
        count = new.compute("Mul", count, axis.in_blocks(1).end(new, new.size_of(conv.source, at)))
    last = new.add("Transpose", windows, perm=[0, *range(2, 2 + len(conv.axes)), 1])
    filling = new.compute("Sub", new.compute("Mul", new.blocks(count, _BLOCK), _BLOCK), count)
    rows = new.pad(new.add("Reshape", last, new.sizes([0, -1, width])), [0] * 3, [0, filling, 0])
    return new.add("Reshape", rows, new.sizes([0, -1, _BLOCK, width])), count
