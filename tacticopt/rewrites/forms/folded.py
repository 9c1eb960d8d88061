"""A narrow convolution, with N neighbouring positions folded into its channels.

Few channels leave most of a tensor core idle, and a depthwise convolution uses none. With N outputs
as one position of N times the channels, and any stride moved into the channels too, a shorter
kernel gives the same sums.
"""

from collections.abc import Sequence

import onnx_ir as ir

from tacticopt.rewrites.forms.parts.convolution import Convolution, convolution
from tacticopt.rewrites.forms.parts.layout import Layout
from tacticopt.rewrites.forms.parts.polyphase import polyphase

_NARROW = 16
# A smaller depthwise kernel does too little arithmetic to pay for two shuffles.
_FEWEST_TAPS = 36
# By the number of positions, the rows and columns of a depthwise convolution's tile.
_TILES = {16: (4, 4), 32: (4, 8), 64: (8, 8)}


def values(node: ir.Node) -> Sequence[int]:
    if not (conv := Convolution.of(node)):
        return ()
    stride = conv.axes[-1].stride
    if conv.groups > 1:
        is_plain = len(conv.axes) == 2 and all(a.stride == a.dilation == 1 for a in conv.axes)
        if not (is_plain and conv.inputs == 1 and conv.taps >= _FEWEST_TAPS):
            return ()
        return (64,) if all(axis.size and axis.size <= 8 for axis in conv.axes) else (16, 32)
    is_narrow = conv.inputs <= _NARROW and conv.taps > 1
    has_patches = all(axis.kernel == axis.stride for axis in conv.axes) and conv.taps > 1
    strided = [1] if stride > 1 and (is_narrow or has_patches) else []
    return [*strided, *((2, 4) if is_narrow and not has_patches else ())]


def apply(node: ir.Node, value: int) -> None:
    conv, new = convolution(node), Layout(node)
    tile = _TILES[value] if conv.groups > 1 else (*[1] * (len(conv.axes) - 1), value)
    patterns = [axis.in_blocks(count) for axis, count in zip(conv.axes, tile, strict=True)]
    new.substitute(node.outputs[0], polyphase(new, conv, patterns))
