"""Finding scaled dot-product attention that is decomposed, and the projections that feed it.

A projection is a MatMul by a weight, a bias, and a split into heads.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.tensors import Array
from tacticopt.model.ir_model import opset_in, top_graph
from tacticopt.rewrites.match.patterns import (
    attribute,
    constant,
    is_op,
    known_size,
    made_by,
    nodes_of,
    only_reader,
    operand,
    scalar,
    sizes_of,
    unscaled,
)

# From batch, tokens, heads, size. It is its own inverse.
HEADS_FIRST = (0, 2, 1, 3)

# Between the scores and the Softmax.
_MOST_STEPS = 10
# A score that is replaced by this or less is hidden.
_HIDDEN = -1e4
_LAST_AXIS_BY_DEFAULT = 13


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
            size = _head_size(reshape.outputs[0], width)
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


def _head_size(by_head: ir.Value, width: int) -> int:
    """0 if it is unknown."""
    heads = known_size(by_head, -2)
    return known_size(by_head, -1) or (width // heads if heads else 0)


@dataclass(frozen=True)
class AttentionBlock:
    # The MatMul of query and key.
    scores: ir.Node
    # The scales, masks, position biases and reshapes from there to the Softmax.
    steps: tuple[ir.Node, ...]
    softmax: ir.Node
    # The IsNaN and the Where that turn the weights of a wholly masked row into zeros.
    nan_guard: tuple[ir.Node, ir.Node] | None
    # The MatMul of the weights and the value.
    context: ir.Node

    @property
    def masks(self) -> list[ir.Node]:
        return [node for node in self.steps if node.op_type in ("Add", "Sub", "Where")]

    @property
    def nodes(self) -> list[ir.Node]:
        return [self.scores, *self.steps, self.softmax, *(self.nan_guard or ()), self.context]


def attention_blocks(model: ir.Model) -> Iterator[AttentionBlock]:
    return filter(None, map(attention_at, nodes_of(model, "Softmax")))


def attention_at(softmax: ir.Node) -> AttentionBlock | None:
    guard = nan_guard(softmax.outputs[0])
    weights = (guard[1] if guard else softmax).outputs[0]
    context, found = only_reader(weights, "MatMul"), _scores(softmax.inputs[0], _MOST_STEPS)
    axis = attribute(
        softmax, "axis", -1 if opset_in(top_graph(softmax)) >= _LAST_AXIS_BY_DEFAULT else 1
    )
    is_over_keys = axis in (-1, (len(sizes_of(softmax.inputs[0]) or ()) or 4) - 1)
    if not (found and context and context.inputs[0] is weights and is_over_keys):
        return None
    return AttentionBlock(found[0], tuple(found[1:]), softmax, guard, context)


def _scores(value: ir.Value | None, steps: int) -> list[ir.Node] | None:
    """The MatMul, and then the nodes from it to this value, by the shortest way."""
    if product := made_by(value, "MatMul"):
        return [product] if constant(product.inputs[1]) is None else None
    node = made_by(value, "Add", "Cast", "Div", "Mul", "Reshape", "Sub", "Where") if steps else None
    ways = (_scores(each, steps - 1) for each in (_score_operands(node) if node else ()))
    found = min(filter(None, ways), key=len, default=None)
    return [*found, node] if found and node else None


def _score_operands(node: ir.Node) -> Sequence[ir.Value | None]:
    """Those of which a shift of a whole row stays one, and so is lost in the Softmax."""
    first, last = node.inputs[0], node.inputs[-1]

    def is_by_row(factor: ir.Value | None) -> bool:
        return (sizes := sizes_of(factor)) is not None and sizes[-1:] in ((), (1,))

    match node.op_type:
        case "Add":
            return node.inputs
        case "Mul":
            return [each for each, factor in ((first, last), (last, first)) if is_by_row(factor)]
        case "Div":
            return [first] * is_by_row(last)
        case "Reshape":
            before, after = sizes_of(first), sizes_of(node.outputs[0])
            return [first] if before and after and before[-1] == after[-1] else []
        case "Where":
            pairs = (node.inputs[1:], node.inputs[:0:-1])
            return [each for each, fill in pairs if (scalar(fill) or 0) <= _HIDDEN]
        case "Cast":
            return [first] * ir.DataType(attribute(node, "to")).is_floating_point()
    return [first]


def nan_guard(weights: ir.Value) -> tuple[ir.Node, ir.Node] | None:
    readers = weights.consumers()
    for is_nan in (node for node in readers if is_op(node, "IsNaN")):
        where = only_reader(is_nan.outputs[0], "Where")
        if where and where.inputs[2] is weights and scalar(where.inputs[1]) == 0:
            return is_nan, where
    return None
