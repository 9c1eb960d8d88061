"""How attention's heads are cut out of a projection and joined again, by what the moves do.

Packed or separate projections, windows as further batch axes and heads merged with the batch all
give one answer, since each element's place is followed through the nodes. That needs fixed shapes.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.tensors import Array, Shape
from tacticopt.rewrites.match.linear_layers import Linear
from tacticopt.rewrites.match.patterns import (
    RESHAPES,
    attribute,
    made_by,
    only_reader,
    operand,
    order_of,
    small_constant,
    unscaled,
)

_MOVES = ("Transpose", *RESHAPES)
_PICKS = ("Gather", "Slice", "Split")
# Following a tensor takes a few times its size in memory.
_MOST_ELEMENTS = 1 << 27


@dataclass(frozen=True)
class Route:
    """From a projection to an operand of attention."""

    linear: Linear
    # The result of each move and pick, in order.
    values: tuple[ir.Value, ...]
    scale: float
    nodes: tuple[ir.Node, ...]

    @classmethod
    def to(cls, value: ir.Value) -> "Route | None":
        values: list[ir.Value] = []
        value, scale, nodes = unscaled(value)
        while node := made_by(value, *_MOVES, *_PICKS):
            values.insert(0, value)
            value, factor, scaling = unscaled(operand(node, 0))
            scale, nodes = scale * factor, [*nodes, node, *scaling]
        linear = Linear.ending_in(value)
        return cls(linear, tuple(values), scale, (*linear.nodes, *nodes[::-1])) if linear else None


@dataclass(frozen=True)
class Heads:
    """A projection of tokens that lie batch by batch, and the columns that each head takes."""

    route: Route
    # Batch, heads, tokens and size.
    shape: Shape
    columns: Array

    @classmethod
    def of(cls, value: ir.Value, is_key: bool = False) -> "Heads | None":
        if not (route := Route.to(value)) or not (whole := static_shape(route.linear.result)):
            return None
        places: Array | None = _places(whole)
        for each in route.values:
            places = None if places is None else _moved(places, each)
        if places is None or places.ndim < 3:
            return None
        places = places.swapaxes(-1, -2) if is_key else places
        (tokens, size), rows = places.shape[-2:], math.prod(whole[:-1])
        if rows % tokens or places.size % (rows * size):
            return None
        places = places.reshape(rows // tokens, -1, tokens, size)
        columns, starts = places[0, :, 0], whole[-1] * _places((rows // tokens, 1, tokens, 1))
        is_regular = columns.max() < whole[-1] and np.array_equal(places, starts + columns[:, None])
        return cls(route, places.shape, columns.copy()) if is_regular else None

    def read_weight(self, size: int) -> Array:
        """With each head filled up to `size` with zeros."""
        return self._picked(self.route.linear.weight.numpy(), size)

    def read_bias(self, size: int) -> Array:
        return self._picked(self.route.linear.read_bias(), size)

    def _picked(self, array: Array, size: int) -> Array:
        picked = np.zeros((*array.shape[:-1], len(self.columns), size), array.dtype)
        picked[..., : self.columns.shape[1]] = array[..., self.columns]
        picked *= self.route.scale
        return picked.reshape(*array.shape[:-1], -1)


@dataclass(frozen=True)
class Joining:
    """From attention's result to the projection that reads it."""

    # These give each token its heads side by side.
    nodes: tuple[ir.Node, ...]
    # These then only reorder the tokens, as when windows are put together again.
    reordering: tuple[ir.Node, ...]
    linear: Linear

    @classmethod
    def of(cls, value: ir.Value, shape: Shape) -> "Joining | None":
        """`shape` is the result's batch, heads, tokens and size."""
        if not (given := static_shape(value)) or math.prod(given) != math.prod(shape):
            return None
        nodes = []
        while node := only_reader(value, *_MOVES):
            nodes.append(node)
            value = node.outputs[0]
        reader = only_reader(value, "MatMul")
        if not (linear := reader and Linear.starting_at(reader)):
            return None
        wanted, width = _places(shape).transpose(0, 2, 1, 3).ravel(), shape[1] * shape[3]
        for count in range(len(nodes), 0, -1):
            if count < len(nodes) and not _keeps_last_axis(nodes[count]):
                return None
            places: Array | None = _places(given)
            for node in nodes[:count]:
                places = None if places is None else _moved(places, node.outputs[0])
            if (
                places is not None
                and places.shape[-1] == width
                and np.array_equal(places.ravel(), wanted)
            ):
                return cls(tuple(nodes[:count]), tuple(nodes[count:]), linear)
        return None


def static_shape(value: ir.Value | None) -> Shape | None:
    shape = value.shape if value else None
    sizes = tuple(shape.numpy()) if shape is not None and shape.is_static() else (0,)
    return sizes if 0 < math.prod(sizes) <= _MOST_ELEMENTS else None


def _places(shape: Shape) -> Array:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def _keeps_last_axis(node: ir.Node) -> bool:
    before, after = static_shape(node.inputs[0]), static_shape(node.outputs[0])
    order = order_of(node) or [0]
    return bool(before and after and before[-1] == after[-1]) and order[-1] == len(order) - 1


def _moved(places: Array, result: ir.Value) -> Array | None:
    """What the node that makes `result` would make of `places`."""
    node, shape = result.producer(), static_shape(result)
    if node is None or shape is None:
        return None
    if node.op_type in _MOVES:
        return places.transpose(order) if (order := order_of(node)) else places.reshape(shape)
    axis, given = attribute(node, "axis", 0), [small_constant(each) for each in node.inputs[1:]]
    numbers = [each for each in given if each is not None]
    if node.op_type == "Split":
        sizes = [(static_shape(each) or [0] * len(shape))[axis] for each in node.outputs]
        return np.split(places, np.cumsum(sizes), axis)[node.outputs.index(result)]
    if not numbers or len(numbers) < len(given):
        return None
    if node.op_type == "Gather":
        return np.asarray(places.take(numbers[0], axis))
    defaults = range(len(numbers[0])), [1] * len(numbers[0])
    index = [slice(None)] * places.ndim
    for start, end, along, step in zip(*numbers, *defaults[len(numbers) - 2 :], strict=True):
        index[along] = slice(start, end, step)
    return places[tuple(index)]
