"""BatchNorm folding and scale folding: constant scales and shifts go into a layer's own weights.

(x * W + b) * s + t = x * (W * s) + (b * s + t), for s and t that are constant in each channel.
TensorRT may fold these too, but only after the precision pass has rounded each to FP16.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import Array
from tacticopt.rewrites.match.editing import Replacement
from tacticopt.rewrites.match.linear_layers import LinearLayer, linear_layers
from tacticopt.rewrites.match.patterns import attribute, constant, only_reader, other_operand

_AFFINE = ("Add", "BatchNormalization", "Div", "Mul", "Sub")


@dataclass(frozen=True)
class _Step:
    """A node that scales and shifts each channel."""

    node: ir.Node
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
    new.substitute(steps[-1].node.outputs[0], result)


def folded_result(layer: LinearLayer) -> ir.Value:
    """The value that becomes the layer's own output once its scales and shifts are folded."""
    return [layer.node, *(step.node for step in _steps(layer))][-1].outputs[0]


def _is_worth_folding(layer: LinearLayer, steps: list[_Step]) -> bool:
    is_only_the_bias = layer.node.op_type == "MatMul" and [s.node.op_type for s in steps] == ["Add"]
    return bool(steps) and not is_only_the_bias


def _steps(layer: LinearLayer) -> Iterator[_Step]:
    value = layer.node.outputs[0]
    while (node := only_reader(value, *_AFFINE)) and (step := _step(node, value, layer)):
        yield step
        value = node.outputs[0]


def _step(node: ir.Node, value: ir.Value, layer: LinearLayer) -> _Step | None:
    if node.op_type == "BatchNormalization":
        return _batch_norm(node, value, layer)
    tensor, is_first = constant(other_operand(node, value)), node.inputs[0] is value
    if (
        tensor is None
        or not layer.is_per_channel(tensor)
        or (node.op_type == "Div" and not is_first)
    ):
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

    return _Step(node, read)


def _batch_norm(node: ir.Node, value: ir.Value, layer: LinearLayer) -> _Step | None:
    tensors = [tensor for each in node.inputs[1:] if (tensor := constant(each)) is not None]
    is_inference = len(node.outputs) == 1 and not attribute(node, "training_mode")
    # After a MatMul, axis 1 is the channels' only at rank 2.
    if not is_inference or layer.node.op_type == "MatMul" or node.inputs[0] is not value:
        return None
    if [tensor.shape.numpy() for tensor in tensors] != [(layer.channels,)] * 4:
        return None

    def read() -> tuple[Array, Array]:
        gain, shift, mean, variance = (tensor.numpy().astype(np.float64) for tensor in tensors)
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return scale, shift - mean * scale

    return _Step(node, read)
