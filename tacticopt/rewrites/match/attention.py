"""Finding scaled dot-product attention that is decomposed, and the projections that feed it.

A projection is a MatMul by a weight, a bias, and a split into heads.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.tensors import Array
from tacticopt.rewrites.match.patterns import (
    attribute,
    constant,
    is_op,
    made_by,
    nodes_of,
    only_reader,
    operand,
    scalar,
    small_constant,
    unscaled,
)

# From batch, tokens, heads, size. It is its own inverse.
HEADS_FIRST = (0, 2, 1, 3)

_MOST_MASKS = 2


@dataclass(frozen=True)
class Projection:
    # From the MatMul to the Reshape and the Transpose, with any bias and constant scale between.
    nodes: tuple[ir.Node, ...]
    weight: ir.TensorProtocol
    bias: ir.TensorProtocol | None
    scale: float
    head_size: int

    @classmethod
    def ending_in(cls, value: ir.Value | None) -> "Projection | None":
        transpose = made_by(value, "Transpose")
        reshape = made_by(transpose.inputs[0], "Reshape") if transpose else None
        if not (transpose and reshape and len(reshape.inputs) == 2):
            return None
        flat, scale, scaling = unscaled(operand(reshape, 0))
        add = made_by(flat, "Add")
        for product, shift in (add.inputs, add.inputs[::-1]) if add else [(flat, None)]:
            matmul, bias = made_by(product, "MatMul"), constant(shift)
            weight = constant(matmul.inputs[1]) if matmul else None
            if matmul is None or weight is None or len(weight.shape) != 2:
                continue
            width = weight.shape.numpy()[1]
            size = _head_size(operand(reshape, 1), width)
            has_vector = add is None or (bias is not None and bias.shape.numpy() == (width,))
            if (
                has_vector
                and size > 0 == width % size
                and len(attribute(transpose, "perm", ())) == 4
            ):
                nodes = (matmul, *filter(None, [add]), *reversed(scaling), reshape, transpose)
                return cls(nodes, weight, bias, scale, size)
        return None

    @property
    def source(self) -> ir.Value:
        return operand(self.nodes[0], 0)

    @property
    def reshape(self) -> ir.Node:
        return self.nodes[-2]

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(attribute(self.nodes[-1], "perm"))

    @property
    def width(self) -> int:
        return self.weight.shape.numpy()[1]

    @property
    def heads(self) -> int:
        return self.width // self.head_size

    def read_weight(self) -> Array:
        return np.asarray(self.weight.numpy() * self.scale)

    def read_bias(self) -> Array:
        bias = np.zeros(self.width) if self.bias is None else self.bias.numpy() * self.scale
        return bias.astype(self.weight.dtype.numpy())


def _head_size(target: ir.Value, width: int) -> int:
    """The last size in a Reshape's target, which may be -1 after the heads. 0 if it is unknown."""
    concat = made_by(target, "Concat")
    sizes: list[int] = []
    for part in concat.inputs[-2:] if concat else [target]:
        unsqueeze = made_by(part, "Unsqueeze")
        values = small_constant(unsqueeze.inputs[0] if unsqueeze else part)
        sizes += [0] if values is None else values.ravel().tolist()
    heads, size = [0, 0, *sizes][-2:]
    return width // heads if size == -1 and heads > 0 else size


@dataclass(frozen=True)
class AttentionBlock:
    # The MatMul of query and key.
    scores: ir.Node
    # The Add of each mask or position bias.
    masks: tuple[ir.Node, ...]
    softmax: ir.Node
    # The IsNaN and the Where that turn the weights of a wholly masked row into zeros.
    nan_guard: tuple[ir.Node, ir.Node] | None
    # The MatMul of the weights and the value.
    context: ir.Node


def attention_blocks(model: ir.Model) -> Iterator[AttentionBlock]:
    for softmax in nodes_of(model, "Softmax"):
        guard = nan_guard(softmax.outputs[0])
        weights = (guard[1] if guard else softmax).outputs[0]
        context, found = only_reader(weights, "MatMul"), _scores(operand(softmax, 0), _MOST_MASKS)
        shape = operand(softmax, 0).shape
        is_over_keys = attribute(softmax, "axis") in (-1, (4 if shape is None else len(shape)) - 1)
        if found and context and context.inputs[0] is weights and is_over_keys:
            yield AttentionBlock(found[0], tuple(found[1:]), softmax, guard, context)


def _scores(value: ir.Value, masks: int) -> list[ir.Node] | None:
    """The MatMul, and then the additions between it and this value."""
    value = unscaled(value)[0]
    if product := made_by(value, "MatMul"):
        return [product] if constant(product.inputs[1]) is None else None
    if masks and (add := made_by(value, "Add")):
        for term in filter(None, add.inputs):
            if found := _scores(term, masks - 1):
                return [*found, add]
    return None


def nan_guard(weights: ir.Value) -> tuple[ir.Node, ir.Node] | None:
    readers = weights.consumers()
    for is_nan in (node for node in readers if is_op(node, "IsNaN")):
        where = only_reader(is_nan.outputs[0], "Where")
        if where and where.inputs[2] is weights and scalar(where.inputs[1]) == 0:
            return is_nan, where
    return None
