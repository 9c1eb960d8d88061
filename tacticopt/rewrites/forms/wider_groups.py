"""A grouped convolution with its groups merged into wider ones, of N input channels each.

The weights become block-diagonal. That multiplies by many zeros, but on tensor cores.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tacticopt.rewrites.forms.parts.convolution import MOST_WEIGHTS, Convolution, convolution
from tacticopt.rewrites.forms.parts.layout import Layout

_AIMS = (32, 64, 128, 192)
_FEWEST_DEPTHWISE_TAPS = 25


def values(node: ir.Node) -> Sequence[int]:
    conv = Convolution.of(node)
    if not conv or (conv.inputs == 1 and conv.taps < _FEWEST_DEPTHWISE_TAPS):
        return ()
    counts = (n for n in range(2, conv.groups + 1) if conv.groups % n == 0)
    widths = [n * conv.inputs for n in counts if n * conv.layer.weight.size <= MOST_WEIGHTS]
    aims = _AIMS[:1] if conv.inputs == 1 else _AIMS
    nearest = {min(widths, key=lambda width: abs(math.log(width / aim))) for aim in aims if widths}
    return sorted(nearest)


def apply(node: ir.Node, value: int) -> None:
    conv, new = convolution(node), Layout(node)
    merged, weight = value // conv.inputs, conv.read_weight()
    blocks = weight.reshape(-1, merged, *weight.shape[1:])
    wide = np.einsum("gmoi...,mn->gmoni...", blocks, np.eye(merged, dtype=weight.dtype))
    wide = wide.reshape(len(blocks), merged * conv.outputs, value, *weight.shape[3:])
    result = conv.written(new, conv.source, wide, conv.layer.read_bias(), conv.axes)
    new.substitute(node.outputs[0], result)
