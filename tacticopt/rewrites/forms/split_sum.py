"""Split-K: a convolution with a long sum for each of few outputs, as N groups that are added up.

Few outputs make few tiles, which leave most of the GPU idle. Each group has tiles of its own.
"""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from tacticopt.rewrites.forms.parts.convolution import ALIGNMENT, Convolution, convolution
from tacticopt.rewrites.forms.parts.layout import Layout, fixed_size

_SHORTEST_SUM = 2048
# More outputs than these keep a large GPU busy as they are.
_MOST_OUTPUTS = 1 << 21
_PARTS = 4


def values(node: ir.Node) -> Sequence[int]:
    conv = Convolution.of(node)
    if not conv or conv.groups > 1 or conv.inputs % (_PARTS * ALIGNMENT):
        return ()
    is_long = conv.inputs * conv.taps >= _SHORTEST_SUM
    return (_PARTS,) if is_long and fixed_size(node.outputs[0]) <= _MOST_OUTPUTS else ()


def apply(node: ir.Node, value: int) -> None:
    conv, new = convolution(node), Layout(node)
    (weight,) = conv.read_weight()
    weight = weight.reshape(conv.outputs, value, -1, *weight.shape[2:]).swapaxes(0, 1)
    bias = np.pad(conv.layer.read_bias(), (0, (value - 1) * conv.outputs))
    sums = conv.written(new, conv.source, weight, bias, conv.axes)
    parts = new.split(sums, [conv.outputs] * value, 1)
    new.substitute(node.outputs[0], reduce(partial(new.add, "Add"), parts))
