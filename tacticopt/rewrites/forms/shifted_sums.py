"""A convolution with few outputs as one pointwise product for all taps, and a sum of shifted maps.

The taps become output channels, which fill the tensor cores, and the input is read just once.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tacticopt.rewrites.forms.parts.convolution import ALIGNMENT, POINT, Convolution, convolution
from tacticopt.rewrites.forms.parts.layout import END, Layout

_MOST_TAPS = 27


def values(node: ir.Node) -> Sequence[int]:
    conv = Convolution.of(node)
    if not conv or conv.groups > 1 or any(axis.stride > 1 for axis in conv.axes):
        return ()
    # The products are written out, so they must not be much larger than the input.
    is_thin = 1 < conv.taps <= _MOST_TAPS and conv.taps * conv.outputs <= 1.5 * conv.inputs
    return (1,) if is_thin else ()


def apply(node: ir.Node, value: int) -> None:
    conv, new = convolution(node), Layout(node)
    points, rows = [1] * len(conv.axes), conv.taps * conv.outputs
    weight = conv.read_weight().reshape(conv.outputs, conv.inputs, -1).transpose(2, 0, 1)
    weight = np.pad(weight.reshape(rows, -1), [(0, -rows % ALIGNMENT), (0, 0)])
    zeros, axes = np.zeros(len(weight), weight.dtype), [POINT] * len(points)
    products = conv.written(
        new, conv.source, weight.reshape(1, *weight.shape, *points), zeros, axes
    )
    before, after = zip(*((axis.before, axis.after) for axis in conv.axes), strict=True)
    products = new.pad(products, [0, 0, *before], [0, 0, *after])
    total = new.constant(conv.layer.read_bias().reshape(-1, *points))
    for number, taps in enumerate(np.ndindex(*(axis.kernel for axis in conv.axes))):
        bounds = {1: (number * conv.outputs, (number + 1) * conv.outputs)}
        for at, (tap, axis) in enumerate(zip(taps, conv.axes, strict=True), 2):
            bounds[at] = tap * axis.dilation, (tap + 1 - axis.kernel) * axis.dilation or END
        total = new.add("Add", new.crop(products, bounds), total)
    new.substitute(node.outputs[0], total)
