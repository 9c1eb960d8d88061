"""Shortcut fusion: the sum of two like convolutions becomes one convolution of both inputs.

Conv(a, W) + Conv(b, V) = Conv(Concat(a, b), Concat(W, V)). A residual block's projection shortcut
then writes no wide tensor, and the addition reads none. The Concat costs nothing, since TensorRT
lets its producers write into it.
"""

from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.rewrites.match.editing import Replacement
from tacticopt.rewrites.match.linear_layers import LinearLayer, linear_layers
from tacticopt.rewrites.match.patterns import attribute, nodes_of, only_reader, operand
from tacticopt.rewrites.passes.scale_folding import folded_result


def matches(model: ir.Model) -> bool:
    """BatchNorm is looked through, since scale folding comes first."""
    return any(_sums(model, folded_result))


def apply(model: ir.Model, request: Request) -> None:
    for add, layers in list(_sums(model, lambda layer: layer.node.outputs[0])):
        inputs = [operand(layer.node, 0) for layer in layers]
        if not _have_one_size(*inputs):
            continue
        new = Replacement(add, *(layer.node for layer in layers))
        weight = np.concatenate([layer.weight.numpy() for layer in layers], axis=1)
        bias = layers[0].read_bias() + layers[1].read_bias()
        operands = new.add("Concat", *inputs, axis=1), new.constant(weight), new.constant(bias)
        new.substitute(add.outputs[0], new.copy(layers[0].node, *operands))


def _sums(
    model: ir.Model, result_of: Callable[[LinearLayer], ir.Value]
) -> Iterator[tuple[ir.Node, list[LinearLayer]]]:
    """Each Add of two pointwise convolutions whose results nothing else reads."""
    pointwise = {
        result_of(layer): layer
        for layer in linear_layers(model, "Conv")
        if set(layer.weight_shape[2:]) == set(attribute(layer.node, "strides", [1])) == {1}
        and attribute(layer.node, "group", 1) == 1
        and not any(attribute(layer.node, "pads", ()))
        and only_reader(result_of(layer))
    }
    for add in nodes_of(model, "Add"):
        layers = [pointwise[value] for value in set(add.inputs) if value in pointwise]
        if len(layers) == 2 and layers[0].channels == layers[1].channels:
            yield add, [pointwise[operand(add, position)] for position in (0, 1)]


def _have_one_size(first: ir.Value, second: ir.Value) -> bool:
    """An Add may broadcast, and a Concat may not. Sizes that are both unknown count as equal."""
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return False
    pairs = (pair for at, pair in enumerate(zip(first.shape, second.shape, strict=True)) if at != 1)
    return all(one == other or 1 not in (one, other) for one, other in pairs)
