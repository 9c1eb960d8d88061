"""Channel alignment: widen inner tensors to a multiple of 8 channels, by padding the weights.

Tensor cores read 8 channels at a time, and other counts get slow kernels. Each layer that writes
such a tensor repeats its last channel, so the new ones are as finite as the real ones, and each
layer that reads it gives them a weight of zero.
"""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.rewrites.match.editing import Replacement
from tacticopt.rewrites.match.linear_layers import CONVOLUTIONS, LinearLayer, linear_layers
from tacticopt.rewrites.match.patterns import (
    RESHAPES,
    attribute,
    constant,
    is_op,
    is_tokenwise,
    known_size,
    operand,
    order_of,
    sizes_of,
    small_constant,
)

_MULTIPLE = 8
# Fewer channels would more than double the tensor.
_FEWEST = 4
_POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")
_NORMS = ("BatchNormalization", "InstanceNormalization")
_REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")

_Mode = Literal["edge", "constant"]


def matches(model: ir.Model) -> bool:
    return any(_groups(model))


def apply(model: ir.Model, request: Request) -> None:
    for group in _groups(model):
        group.widen()


def _groups(model: ir.Model) -> Iterator["_Group"]:
    seen: set[ir.Value] = set()
    for layer in linear_layers(model):
        result = layer.node.outputs[0]
        if layer.channels % _MULTIPLE and layer.channels >= _FEWEST and result not in seen:
            group = _Group(layer.channels)
            is_closed = group.gather(result, layer.channel_axis)
            seen.update(group.axes)
            if is_closed:
                yield group


class _Group:
    """The tensors that share one channel axis, and what must change with it."""

    def __init__(self, channels: int) -> None:
        self.axes: dict[ir.Value, int] = {}
        self._channels, self._extra = channels, -channels % _MULTIPLE
        self._waiting: list[tuple[ir.Value, int]] = []
        # By node, the input's position and its axis.
        self._weights: dict[tuple[ir.Node, int, int], _Mode] = {}
        # The nodes that the channels pass through.
        self._inner: dict[ir.Node, None] = {}

    def gather(self, first: ir.Value, first_axis: int) -> bool:
        """Whether every node that touches the channels is understood."""
        self._waiting.append((first, first_axis))
        while self._waiting:
            value, axis = self._waiting.pop()
            maker = value.producer()
            if not maker or value.is_graph_output() or known_size(value, axis) != self._channels:
                return False
            axis %= len(value.shape or ())
            if value in self.axes:
                if self.axes[value] != axis:
                    return False
                continue
            self.axes[value] = axis
            for node, position in ((maker, None), *value.uses()):
                is_plain = node.graph is first.graph and not node.domain and len(node.outputs) == 1
                if not (is_plain and self._visit(node, position, value, axis)):
                    return False
        return True

    def _visit(self, node: ir.Node, position: int | None, value: ir.Value, axis: int) -> bool:
        """`value` is the node's input at `position`, or with None its result."""
        rank = len(value.shape or ())
        if is_op(node, *CONVOLUTIONS, "Gemm", "MatMul"):
            layer = None if position or attribute(node, "transA") else LinearLayer.of(node)
            is_on_axis = layer is not None and layer.channel_axis == axis - rank
            return layer is not None and is_on_axis and self._visit_layer(layer, position is None)
        if is_op(node, "Shape"):
            self._inner[node] = None
            return not node.attributes
        is_elementwise = is_tokenwise(node) and "Normalization" not in node.op_type
        if (is_elementwise and node.op_type not in _REDUCTIONS) or is_op(node, "PRelu", "Sum"):
            return self._visit_elementwise(node, axis - rank)
        pairs = [pair for pair in _kept_axes(node) if pair[position is None] == axis]
        if position or not pairs:
            return False
        self._waiting += zip((operand(node, 0), node.outputs[0]), pairs[0], strict=True)
        self._inner[node] = None
        vectors = range(1, len(node.inputs)) if is_op(node, *_NORMS) else ()
        self._weights.update({(node, at, 0): "edge" for at in vectors})
        return all(constant(node.inputs[at]) is not None for at in vectors)

    def _visit_layer(self, layer: LinearLayer, is_writer: bool) -> bool:
        node, groups = layer.node, attribute(layer.node, "group", 1)
        is_outputs_first = is_op(node, "Conv") or bool(attribute(node, "transB")) or groups > 1
        if groups > 1:
            if not groups == layer.channels == self._channels or layer.weight_shape[1] != 1:
                return False
            self._waiting += [(operand(node, 0), 1), (node.outputs[0], 1)]
            self._inner[node] = None
        elif not is_writer:
            self._weights[node, 1, int(is_outputs_first)] = "constant"
            return True
        self._weights[node, 1, int(not is_outputs_first)] = "edge"
        if layer.bias is not None:
            self._weights[node, 2, -1] = "edge"
        return True

    def _visit_elementwise(self, node: ir.Node, axis: int) -> bool:
        """`axis` counts from the last, as broadcasting does."""
        self._waiting.append((node.outputs[0], axis))
        for position, value in enumerate(node.inputs):
            if value is not None and value.shape is None:
                return False
            if value is None or len(value.shape or ()) < -axis or known_size(value, axis) == 1:
                continue
            if constant(value) is None:
                self._waiting.append((value, axis))
            else:
                self._weights[node, position, axis] = "edge"
        return True

    def widen(self) -> None:
        for value, axis in self.axes.items():
            sizes = list(value.shape or ())
            value.shape = ir.Shape(
                [*sizes[:axis], self._channels + self._extra, *sizes[axis + 1 :]]
            )
        for (node, position, axis), mode in self._weights.items():
            self._pad(node, position, axis, mode)
        for node in self._inner:
            self._restate_size(node)

    def _pad(self, node: ir.Node, position: int, axis: int, mode: _Mode) -> None:
        tensor = constant(node.inputs[position])
        assert tensor is not None
        shape, widths = list(tensor.shape.numpy()), [(0, 0)] * len(tensor.shape)
        shape[axis], widths[axis] = shape[axis] + self._extra, (0, self._extra)
        new = Replacement(node)
        padded = new.weight(lambda: np.pad(tensor.numpy(), widths, mode), tensor.dtype, shape)
        node.replace_input_with(position, padded)

    def _restate_size(self, node: ir.Node) -> None:
        """For the operators that name or report the number of channels."""
        new, source, result = Replacement(node), operand(node, 0), node.outputs[0]
        growth = [self._extra * (at == self.axes[source]) for at in range(len(source.shape or ()))]
        if is_op(node, *CONVOLUTIONS):
            node.attributes["group"] = ir.AttrInt64("group", self._channels + self._extra)
        elif is_op(node, "Reshape"):
            node.attributes.pop("allowzero", None)
            rest = [known_size(result, at) or 0 for at in range(1, len(result.shape or ()))]
            node.replace_input_with(1, new.integers([0, *rest]))
        elif is_op(node, "Resize") and any(node.inputs[3:]):
            node.replace_input_with(3, new.add("Add", node.inputs[3], new.integers(growth)))
        elif is_op(node, "Shape"):
            new.substitute(result, new.add("Sub", new.copy(node, source), new.integers(growth)))


def _kept_axes(node: ir.Node) -> list[tuple[int, int]]:
    """Each axis of the first input along which the node mixes nothing, with the result's."""
    before, after = sizes_of(next(iter(node.inputs), None)), sizes_of(node.outputs[0])
    if before is None or after is None:
        return []
    if order := order_of(node):
        return [(axis, at) for at, axis in enumerate(order)]
    if is_op(node, *_REDUCTIONS):
        listed = small_constant(node.inputs[1]) if any(node.inputs[1:]) else None
        reduced = attribute(node, "axes", []) if listed is None else listed.tolist()
        kept = [at for at in range(len(before)) if not {at, at - len(before)} & set(reduced)]
        places = kept if attribute(node, "keepdims", 1) else range(len(kept))
        return list(zip(kept, places, strict=True)) if reduced else []
    if is_op(node, *RESHAPES):
        is_kept = before[:2] == after[:2] and all(isinstance(size, int) for size in after[1:])
    elif is_op(node, "Pad"):
        listed = small_constant(node.inputs[1]) if len(node.inputs) in (2, 3) else None
        pads = attribute(node, "pads", []) if listed is None else listed.tolist()
        is_kept = list(pads[1 :: len(before)]) == [0, 0]
    elif is_op(node, "Resize"):
        is_cropped = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        is_kept = not is_cropped and "axes" not in node.attributes
    else:
        is_kept = is_op(node, *_POOLS, *_NORMS)
    return [(1, 1)] if is_kept else []
