"""A convolution with zero channels added, up to a multiple of N, which tensor cores can load."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tacticopt.rewrites.forms.parts.convolution import (
    ALIGNMENT,
    Convolution,
    convolution,
    rounded_up,
)
from tacticopt.rewrites.forms.parts.layout import Layout


def values(node: ir.Node) -> Sequence[int]:
    conv = Convolution.of(node)
    if not conv or (conv.groups > 1 and not conv.inputs == conv.outputs == 1):
        return ()
    channels = (conv.groups * conv.inputs, conv.groups * conv.outputs)
    is_unaligned = any(count % ALIGNMENT for count in channels) and conv.taps > 1
    return (ALIGNMENT,) if is_unaligned and conv.groups * conv.inputs > ALIGNMENT else ()


def apply(node: ir.Node, value: int) -> None:
    conv, new = convolution(node), Layout(node)
    inputs, outputs = conv.groups * conv.inputs, conv.groups * conv.outputs
    more_in, more_out = (rounded_up(count, value) - count for count in (inputs, outputs))
    spatial = [0] * len(conv.axes)
    filling = [more_in, 0, 0] if conv.groups > 1 else [0, more_out, more_in]
    weight = np.pad(conv.read_weight(), [(0, more) for more in (*filling, *spatial)])
    source = new.pad(conv.source, [0, 0, *spatial], [0, more_in, *spatial])
    bias = np.pad(conv.layer.read_bias(), (0, more_out))
    result = conv.written(new, source, weight, bias, conv.axes)
    new.substitute(node.outputs[0], new.crop(result, {1: (0, outputs)} if more_out else {}))
