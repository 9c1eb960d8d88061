"""Finding scaled dot-product attention that is decomposed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tacticopt.model.ir_model import opset_in, top_graph
from tacticopt.rewrites.match.patterns import (
    attribute,
    constant,
    is_op,
    made_by,
    nodes_of,
    only_reader,
    operand,
    scalar,
    sizes_of,
)

# From batch, tokens, heads, size. It is its own inverse.
HEADS_FIRST = (0, 2, 1, 3)

# Between the scores and the Softmax.
_MOST_STEPS = 10
# A score that is replaced by this or less is hidden.
_HIDDEN = -1e4
_LAST_AXIS_BY_DEFAULT = 13
_SMALLEST_HEAD, _LARGEST_HEAD, _ALIGNMENT = 16, 256, 8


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
    def operands(self) -> tuple[ir.Value, ir.Value, ir.Value]:
        """The query, the transposed key and the value."""
        return operand(self.scores, 0), operand(self.scores, 1), operand(self.context, 1)

    @property
    def masks(self) -> list[ir.Node]:
        return [node for node in self.steps if node.op_type in ("Add", "Sub", "Where")]

    @property
    def nodes(self) -> list[ir.Node]:
        return [self.scores, *self.steps, self.softmax, *(self.nan_guard or ()), self.context]


def fused_size(*head_sizes: int) -> int | None:
    """The least size that holds these heads and that TensorRT-RTX's fused kernel takes as it is."""
    size = max(_SMALLEST_HEAD, -(-max(head_sizes) // _ALIGNMENT) * _ALIGNMENT)
    return size if size <= _LARGEST_HEAD else None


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
