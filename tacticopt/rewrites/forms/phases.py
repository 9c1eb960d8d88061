"""ConvTranspose as a convolution for each phase, all in one Conv, and then a shuffle.

With a stride of s, every s-th output is made by the same taps, so no product with a zero is left.
Value 1 computes just the outputs. Value 2 also computes the padding and crops it, with fewer taps.
"""

from collections.abc import Sequence

import onnx_ir as ir

from tacticopt.rewrites.forms.parts.convolution import Convolution, Pattern, convolution
from tacticopt.rewrites.forms.parts.layout import Layout
from tacticopt.rewrites.forms.parts.polyphase import polyphase
from tacticopt.rewrites.match.patterns import attribute

_EXACT, _CROPPED = 1, 2


def values(node: ir.Node) -> Sequence[int]:
    if not (conv := Convolution.of(node, "ConvTranspose")):
        return ()
    return (_EXACT, _CROPPED) if any(a.before % a.stride for a in conv.axes) else (_EXACT,)


def apply(node: ir.Node, value: int) -> None:
    conv, patterns = convolution(node, "ConvTranspose"), []
    extras = attribute(node, "output_padding", [0] * len(conv.axes))
    for axis, extra in zip(conv.axes, extras, strict=True):
        skipped = axis.before % axis.stride if value == _CROPPED else 0
        places = (tap * axis.dilation - axis.before + skipped for tap in range(axis.kernel))
        reads = tuple((p % axis.stride, -(p // axis.stride), tap) for tap, p in enumerate(places))
        added = axis.reach + extra - axis.before - axis.after - axis.stride
        patterns.append(Pattern(axis.stride, 1, reads, (axis.stride, added, 1), skipped))
    new = Layout(node)
    new.substitute(node.outputs[0], polyphase(new, conv, patterns))
