"""Finding scaled dot-product attention that is spelled out in simple operators."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from tacticopt.rewrites.match.patterns import (
    attribute,
    constant,
    is_op,
    made_by,
    nodes_of,
    only_reader,
    operand,
    scalar,
    unscaled,
)

_MOST_MASKS = 2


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

    @property
    def key(self) -> ir.Value:
        return operand(self.scores, 1)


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
