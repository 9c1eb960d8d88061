"""Horizontal fusion: convolutions that read one tensor become one convolution and a Split.

The Split is a copy, which costs more than merging 1x1 or grouped convolutions saves.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.rewrites.match.editing import Replacement
from tacticopt.rewrites.match.linear_layers import LinearLayer, linear_layers
from tacticopt.rewrites.match.patterns import attribute, is_op, only_reader
from tacticopt.rewrites.passes.scale_folding import folded_result

# These fuse with their convolution, as a residual addition does, and would not with a Split.
_FUSING = ("Add", "BatchNormalization", "Clip", "LeakyRelu", "Mul")
_SIMPLE_ACTIVATIONS = ("HardSwish", "Relu", "Sigmoid", "Tanh")


def matches(model: ir.Model) -> bool:
    """BatchNorm is looked through, since scale folding comes first."""
    return bool(_siblings(model, folded_result))


def apply(model: ir.Model, request: Request) -> None:
    for layers in _siblings(model, lambda layer: layer.node.outputs[0]):
        first, activations = (
            layers[0].node,
            [_activation(layer.node.outputs[0]) for layer in layers],
        )
        new = Replacement(*(layer.node for layer in layers), *(n for a in activations for n in a))
        weight = np.concatenate([layer.weight.numpy() for layer in layers])
        bias = np.concatenate([layer.read_bias() for layer in layers])
        merged = result = new.copy(first, first.inputs[0], new.constant(weight), new.constant(bias))
        for node in activations[0]:
            result = new.copy(node, *([merged, result] if node.op_type == "Mul" else [merged]))
        parts = new.split(result, [layer.channels for layer in layers], axis=1)
        for layer, activation, part in zip(layers, activations, parts, strict=True):
            new.substitute([layer.node, *activation][-1].outputs[0], part)


def _siblings(
    model: ir.Model, result_of: Callable[[LinearLayer], ir.Value]
) -> list[list[LinearLayer]]:
    """With the same activation too, since one that follows a Split would be a kernel of its own."""
    groups: dict[object, list[LinearLayer]] = defaultdict(list)
    for layer in linear_layers(model, "Conv"):
        node, axes = layer.node, len(layer.weight_shape) - 2
        is_light = attribute(node, "group", 1) > 1 or set(layer.weight_shape[2:]) == {1}
        if is_light or only_reader(result_of(layer), *_FUSING):
            continue
        geometry = (
            layer.weight_shape[1:],
            attribute(node, "auto_pad", "NOTSET"),
            tuple(attribute(node, "pads", [0] * 2 * axes)),
            *(tuple(attribute(node, name, [1] * axes)) for name in ("strides", "dilations")),
        )
        activation = tuple(each.op_type for each in _activation(result_of(layer)))
        groups[node.inputs[0], geometry, activation].append(layer)
    return [group for group in groups.values() if len(group) > 1]


def _activation(result: ir.Value) -> list[ir.Node]:
    """One operator, the Sigmoid and Mul of SiLU, or nothing."""
    if simple := only_reader(result, *_SIMPLE_ACTIVATIONS):
        return [simple]
    readers = result.consumers()
    for gate in (node for node in readers if is_op(node, "Sigmoid")):
        product = only_reader(gate.outputs[0], "Mul")
        if product and set(readers) == {gate, product} and not result.is_graph_output():
            return [gate, product]
    return []
