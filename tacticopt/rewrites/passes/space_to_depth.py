"""Space-to-depth stem: replace the first strided Conv with SpaceToDepth and a stride-1 Conv.

A picture's three channels leave most of a tensor core idle. With each block of stride x stride
pixels as one pixel of that many more channels, a smaller kernel gives the same sums.
"""

from collections.abc import Iterator
from itertools import count

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.model.ir_model import opset_in
from tacticopt.rewrites.match.editing import Replacement
from tacticopt.rewrites.match.patterns import (
    attribute,
    constant,
    fixed_sizes,
    made_by,
    nodes_of,
    operand,
)

_MOST_CHANNELS = 4
# Tensor cores load FP16 channels eight at a time, so zero channels fill up the last eight.
_ALIGNMENT = 8
_PADS_AS_INPUT = 11
# Operators that scale and shift a picture, and leave its size alone.
_NORMALIZING = ("Add", "Cast", "Div", "Mul", "Sub")


def matches(model: ir.Model) -> bool:
    """A picture of dynamic size counts, since the request may fix it."""
    return any(_stems(model, None))


def apply(model: ir.Model, request: Request) -> None:
    for conv, weight, stride in _stems(model, request):
        pads = attribute(conv, "pads", [0] * 4)
        filling, before, after = [], [], []
        for size, low, high in zip(weight.shape.numpy()[2:], pads[:2], pads[2:], strict=True):
            lead = -low % stride
            filling.append((lead, -(lead + size) % stride))
            before.append((low + lead) // stride)
            blocks = (size + sum(filling[-1])) // stride
            after.append((low + high - size) // stride + blocks - before[-1])
        given = weight.shape.numpy()[1]
        extra = next(n for n in count() if (given + n) * stride * stride % _ALIGNMENT == 0)
        extra = extra if opset_in(model.graph) >= _PADS_AS_INPUT else 0
        padded = np.pad(weight.numpy(), [(0, 0), (0, extra), *filling])
        outputs, channels, height, _ = padded.shape
        blocked = padded.reshape(outputs, channels, height // stride, stride, -1, stride)
        kernel = blocked.transpose(0, 3, 5, 1, 2, 4).reshape(outputs, -1, *blocked.shape[2::2])
        new = Replacement(conv)
        picture = operand(conv, 0)
        if extra:
            picture = new.add("Pad", picture, new.integers([0, 0, 0, 0, 0, extra, 0, 0]))
        picture = new.add("SpaceToDepth", picture, blocksize=stride)
        sizes = {"pads": [*before, *after], "kernel_shape": kernel.shape[2:]}
        operands = picture, new.constant(kernel), *conv.inputs[2:]
        new.substitute(conv.outputs[0], new.add("Conv", *operands, heir_of=conv, **sizes))


def _stems(
    model: ir.Model, request: Request | None
) -> Iterator[tuple[ir.Node, ir.TensorProtocol, int]]:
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
        if not is_stem or (sides := _picture_size(operand(conv, 0), request or Request())) is None:
            continue
        if all(request is None if side is None else side % stride == 0 for side in sides):
            yield conv, weight, stride


def _picture_size(value: ir.Value, request: Request) -> list[int | None] | None:
    """The height and width, if the value is an input that has at most been normalized."""
    axes = [2, 3]
    while node := made_by(value, *_NORMALIZING, "Transpose"):
        data = [each for each in node.inputs if each is not None and constant(each) is None]
        if len(data) != 1:
            return None
        if node.op_type == "Transpose":
            axes = [attribute(node, "perm", (3, 2, 1, 0))[axis] for axis in axes]
        value = data[0]
    sizes = fixed_sizes(value, request) if value.is_graph_input() else []
    return [sizes[axis] for axis in axes] if len(sizes) == 4 else None
