"""Folds the stride of a convolution on a picture into its channels.

Three channels leave most of a tensor core idle. With each block of stride by stride pixels as one
pixel of that many more channels, the same sums come from a smaller kernel with no stride.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, helper, numpy_helper

from tacticopt.model.graph import FreshNames, constants, drop_unread
from tacticopt.model.nodes import attributes
from tacticopt.model.weights import read_array

_MOST_CHANNELS = 4
# What scales and shifts a picture, and leaves its size alone.
_NORMALIZING = frozenset({"Add", "Cast", "Div", "Identity", "Mul", "Sub"})


def has_stem(model: ModelProto) -> bool:
    return any(True for _ in _stems(model.graph))


def fold_stems(model: ModelProto, folder: Path) -> None:
    """`folder` holds the model's weight files."""
    graph, fresh = model.graph, FreshNames(model.graph)
    stored = constants(graph)
    for index, stride in reversed(list(_stems(graph))):
        node = graph.node[index]
        weight = read_array(stored[node.input[1]], folder)
        pads = attributes(node).get("pads", [0] * 4)
        filling, before, after = [], [], []
        for size, low, high in zip(weight.shape[2:], pads[:2], pads[2:], strict=True):
            lead = -low % stride
            filling.append((lead, -(lead + size) % stride))
            before.append((low + lead) // stride)
            blocks = (size + sum(filling[-1])) // stride
            after.append((low + high - size) // stride + blocks - before[-1])
        padded = np.pad(weight, [(0, 0), (0, 0), *filling])
        count, channels, height, _ = padded.shape
        blocked = padded.reshape(count, channels, height // stride, stride, -1, stride)
        folded = blocked.transpose(0, 3, 5, 1, 2, 4).reshape(count, -1, *blocked.shape[2::2])
        picture, kernel = fresh(node.input[0], "folded"), fresh(node.input[1], "folded")
        graph.initializer.append(numpy_helper.from_array(folded, kernel))
        fold = helper.make_node(
            "SpaceToDepth", node.input[:1], [picture], picture, blocksize=stride
        )
        node.input[:2] = picture, kernel
        node.ClearField("attribute")
        node.attribute.append(helper.make_attribute("pads", [*before, *after]))
        node.attribute.append(helper.make_attribute("kernel_shape", folded.shape[2:]))
        graph.node.insert(index, fold)
    drop_unread(graph)


def _stems(graph: GraphProto) -> Iterator[tuple[int, int]]:
    """The position and stride of each convolution that can be folded."""
    stored = constants(graph)
    # Only sizes that the model fixes are sure to be whole numbers of blocks.
    sizes = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim[2:]]
        for value in graph.input
        if value.name not in stored
    }
    for index, node in enumerate(graph.node):
        if node.domain or not node.input or node.input[0] not in sizes:
            continue
        size, others = sizes[node.input[0]], node.input[1:]
        if node.op_type in _NORMALIZING and all(name in stored for name in others):
            sizes[node.output[0]] = size
        elif node.op_type == "Conv" and others[0] in stored and len(size) == 2:
            given = attributes(node)
            stride, other = given.get("strides", (1, 1))
            is_plain = (
                given.get("group", 1) == 1
                and set(given.get("dilations", [1])) == {1}
                and given.get("auto_pad", b"NOTSET") == b"NOTSET"
            )
            _, channels, *kernel = stored[others[0]].dims
            fits = all(side and not side % stride for side in size) and min(kernel) >= stride
            if is_plain and fits and stride == other > 1 and channels <= _MOST_CHANNELS:
                yield index, stride
