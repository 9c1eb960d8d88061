"""A narrow convolution, with neighbouring positions along its last axis folded into the channels.

Few channels leave most of a tensor core idle. With N outputs as one position of N times the
channels, and any stride moved into the channels too, a shorter kernel gives the same sums.
"""

from collections.abc import Sequence

import onnx_ir as ir

from tacticopt.rewrites.forms.parts.convolution import Convolution, convolution
from tacticopt.rewrites.forms.parts.layout import Layout
from tacticopt.rewrites.forms.parts.polyphase import polyphase

_WIDE = 128


def values(node: ir.Node) -> Sequence[int]:
    conv = Convolution.of(node)
    if not conv or conv.groups > 1:
        return ()
    narrowest = min(conv.inputs * conv.axes[-1].stride, conv.outputs)
    fitting = (n for n in (1, 2, 4, 8) if n * narrowest <= _WIDE)
    return [n for n in fitting if n * conv.axes[-1].stride > 1]


def apply(node: ir.Node, value: int) -> None:
    conv, new = convolution(node), Layout(node)
    patterns = [*(axis.in_blocks(1) for axis in conv.axes[:-1]), conv.axes[-1].in_blocks(value)]
    new.substitute(node.outputs[0], polyphase(new, conv, patterns))
