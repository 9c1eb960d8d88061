"""BatchNorm folding and scale folding: constant scales and shifts go into a layer's own weights.

(x * W + b) * s + t = x * (W * s) + (b * s + t), for s and t that are constant in each channel.
TensorRT may fold these too, but only after the precision pass has rounded each to FP16.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import Array
from tacticopt.rewrites.match.editing import Replacement, bypass
from tacticopt.rewrites.match.linear_layers import LinearLayer, linear_layers
from tacticopt.rewrites.match.patterns import (
    RESHAPES,
    Size,
    attribute,
    constant,
    only_reader,
    order_of,
    other_operand,
    sizes_of,
)

_AFFINE = ("Add", "BatchNormalization", "Div", "Mul", "Sub")


@dataclass(frozen=True)
class _Step:
    """A node that scales and shifts each channel."""

    node: ir.Node
    source: ir.Value
    # Reads the scale and the shift.
    read: Callable[[], tuple[Array | float, Array | float]]


def matches(model: ir.Model) -> bool:
    return any(_is_worth_folding(layer, list(_steps(layer))) for layer in linear_layers(model))


def apply(model: ir.Model, request: Request) -> None:
    for layer in linear_layers(model):
        if _is_worth_folding(layer, steps := list(_steps(layer))):
            _fold(layer, steps)


def _fold(layer: LinearLayer, steps: list[_Step]) -> None:
    scale, shift = np.ones(layer.channels), layer.read_bias().astype(np.float64)
    for step in steps:
        with np.errstate(all="ignore"):
            factor, offset = step.read()
            scale, shift = scale * factor, shift * factor + offset
    # A mask's infinite bias, or a division by zero, would turn whole channels into NaN.
    if not np.isfinite([scale, shift]).all():
        return
    new = Replacement(layer.node, *(step.node for step in steps))
    weight = new.weight(lambda: layer.scaled_weight(scale), layer.weight.dtype, layer.weight_shape)
    bias = new.constant(shift.astype(layer.weight.dtype.numpy())) if shift.any() else None
    if layer.node.op_type == "MatMul":
        result = new.copy(layer.node, layer.node.inputs[0], weight)
        result = result if bias is None else new.add("Add", result, bias)
    else:
        bias = bias or new.constant(np.zeros(layer.channels, layer.weight.dtype.numpy()))
        result = new.copy(layer.node, layer.node.inputs[0], weight, bias)
    for step in reversed(steps):
        bypass(step.node, step.source)
    new.substitute(layer.node.outputs[0], result)


def folded_result(layer: LinearLayer) -> ir.Value:
    """The value that becomes the layer's own output once its scales and shifts are folded."""
    value = layer.node.outputs[0]
    for step in _steps(layer):
        value = step.node.outputs[0] if step.source is value else value
    return value


def _is_worth_folding(layer: LinearLayer, steps: list[_Step]) -> bool:
    is_only_the_bias = layer.node.op_type == "MatMul" and [s.node.op_type for s in steps] == ["Add"]
    return bool(steps) and not is_only_the_bias


def _steps(layer: LinearLayer) -> Iterator[_Step]:
    """Also behind moves that keep the channels on an axis of their own, counted from the last."""
    value, axis = layer.node.outputs[0], layer.channel_axis
    while node := only_reader(value, *_AFFINE, "Transpose", *RESHAPES, but_for_shape=True):
        if node.op_type not in _AFFINE:
            if (moved := _moved_axis(node, axis)) is None:
                return
            axis = moved
        elif step := _step(node, value, layer, axis):
            yield step
        else:
            return
        value = node.outputs[0]


def _moved_axis(node: ir.Node, axis: int) -> int | None:
    before, after = sizes_of(node.inputs[0]), sizes_of(node.outputs[0])
    if before is None or after is None:
        return None
    if order := order_of(node):
        return order.index(axis % len(order)) - len(order)

    def inner(sizes: Sequence[Size], at: int) -> object:
        rest = sizes[at:][1:]
        names = [size for size in rest if isinstance(size, str)]
        return sizes[at], sorted(names), math.prod(s for s in rest if isinstance(s, int))

    found = (at for at in range(-len(after), 0) if inner(after, at) == inner(before, axis))
    return next(found, None)


def _step(node: ir.Node, value: ir.Value, layer: LinearLayer, axis: int) -> _Step | None:
    is_first, channels = node.inputs[0] is value, layer.channels
    least_rank = 1 if layer.node.op_type == "MatMul" else len(layer.weight_shape)
    rank = len(sizes_of(value) or ()) or least_rank
    if node.op_type == "BatchNormalization":
        return _batch_norm(node, value, channels) if is_first and rank + axis == 1 else None
    tensor = constant(other_operand(node, value))
    if tensor is None or (node.op_type == "Div" and not is_first):
        return None
    shape = tensor.shape.numpy()
    is_on_channels = len(shape) >= -axis and shape[axis] == tensor.size == channels
    if len(shape) > rank or not (tensor.size == 1 or is_on_channels):
        return None

    def read() -> tuple[Array | float, Array | float]:
        values = tensor.numpy().astype(np.float64).ravel()
        match node.op_type:
            case "Add":
                return 1.0, values
            case "Sub":
                return (1.0, -values) if is_first else (-1.0, values)
            case "Mul":
                return values, 0.0
        return 1 / values, 0.0

    return _Step(node, value, read)


def _batch_norm(node: ir.Node, value: ir.Value, channels: int) -> _Step | None:
    tensors = [tensor for each in node.inputs[1:] if (tensor := constant(each)) is not None]
    is_inference = len(node.outputs) == 1 and not attribute(node, "training_mode")
    if not is_inference or [each.shape.numpy() for each in tensors] != [(channels,)] * 4:
        return None

    def read() -> tuple[Array, Array]:
        gain, shift, mean, variance = (tensor.numpy().astype(np.float64) for tensor in tensors)
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return scale, shift - mean * scale

    return _Step(node, value, read)
