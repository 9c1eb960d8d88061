"""Space-to-depth stem: replace the first strided Conv with SpaceToDepth and a stride-1 Conv.

A picture's three channels leave most of a tensor core idle. With each block of stride x stride
pixels as one pixel of that many more channels, a smaller kernel gives the same sums.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from tacticopt.core.request import Request
from tacticopt.rewrites.editing import Replacement
from tacticopt.rewrites.patterns import attribute, constant, made_by, nodes_of, operand

_MOST_CHANNELS = 4
# Operators that scale and shift a picture, and leave its size alone.
_NORMALIZING = ("Add", "Cast", "Div", "Identity", "Mul", "Sub")


def matches(model: ir.Model) -> bool:
    return any(_stems(model))


def apply(model: ir.Model, request: Request) -> None:
    for conv, weight, stride in _stems(model):
        pads = attribute(conv, "pads", [0] * 4)
        filling, before, after = [], [], []
        for size, low, high in zip(weight.shape.numpy()[2:], pads[:2], pads[2:], strict=True):
            lead = -low % stride
            filling.append((lead, -(lead + size) % stride))
            before.append((low + lead) // stride)
            blocks = (size + sum(filling[-1])) // stride
            after.append((low + high - size) // stride + blocks - before[-1])
        padded = np.pad(weight.numpy(), [(0, 0), (0, 0), *filling])
        count, channels, height, _ = padded.shape
        blocked = padded.reshape(count, channels, height // stride, stride, -1, stride)
        kernel = blocked.transpose(0, 3, 5, 1, 2, 4).reshape(count, -1, *blocked.shape[2::2])
        new = Replacement(conv)
        picture = new.add("SpaceToDepth", conv.inputs[0], blocksize=stride)
        sizes = {"pads": [*before, *after], "kernel_shape": kernel.shape[2:]}
        operands = picture, new.constant(kernel), *conv.inputs[2:]
        new.substitute(conv.outputs[0], new.add("Conv", *operands, heir_of=conv, **sizes))


def _stems(model: ir.Model) -> Iterator[tuple[ir.Node, ir.TensorProtocol, int]]:
    """Each convolution that can be rewritten, with its weight and its stride."""
    for conv in nodes_of(model, "Conv"):
        weight = constant(conv.inputs[1])
        if weight is None or len(weight.shape) != 4:
            continue
        _, channels, *kernel = weight.shape.numpy()
        stride, other = attribute(conv, "strides", (1, 1))
        is_plain = (
            attribute(conv, "group", 1) == 1
            and set(attribute(conv, "dilations", [1])) == {1}
            and attribute(conv, "auto_pad", "NOTSET") == "NOTSET"
        )
        is_stem = is_plain and min(kernel) >= stride == other > 1 and channels <= _MOST_CHANNELS
        if is_stem and _has_whole_blocks(operand(conv, 0), stride):
            yield conv, weight, stride


def _has_whole_blocks(picture: ir.Value, stride: int) -> bool:
    """Only a size that the model fixes is sure to be a multiple of the stride."""
    while node := made_by(picture, *_NORMALIZING):
        if any(constant(other) is None for other in node.inputs[1:]):
            return False
        picture = operand(node, 0)
    if not picture.is_graph_input() or picture.shape is None or len(picture.shape) != 4:
        return False
    return all(isinstance(side, int) and side > 0 == side % stride for side in picture.shape[2:])
