"""Token pruning: compute the last layers only for the token that the model goes on to read.

A classifier reads its class token, and a decoder its last position. After the last attention, every
layer works on each token by itself, so the Gather or Slice that picks the token can go before them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.model.ir_model import opset_in
from tacticopt.rewrites.match.editing import Replacement
from tacticopt.rewrites.match.patterns import (
    attribute,
    is_tokenwise,
    nodes_of,
    operand,
    small_constant,
    token_operands,
)

_TO_THE_END = 1 << 30


@dataclass(frozen=True)
class _Pick:
    """A node that reads one token."""

    node: ir.Node
    # Counted from the last axis, which is how broadcasting lines operands up.
    axis: int
    index: int


def matches(model: ir.Model) -> bool:
    return any(_tokenwise_before(pick, model) for pick in _picks(model))


def apply(model: ir.Model, request: Request) -> None:
    for pick in _picks(model):
        nodes = _tokenwise_before(pick, model)
        if nodes and all(_is_understood(v, pick) for node in nodes for v in token_operands(node)):
            _prune(pick, nodes)


def _prune(pick: _Pick, nodes: list[ir.Node]) -> None:
    pruned: dict[ir.Value | None, ir.Value] = {}
    for node in nodes:
        new = Replacement(node)
        for value in token_operands(node):
            if value not in pruned and _token_count(value, pick) != 1:
                axis = len(value.shape or ()) + pick.axis
                end = pick.index + 1 or _TO_THE_END
                limits = (new.integers([each]) for each in (pick.index, end, axis))
                pruned[value] = new.add("Slice", value, *limits)
        operands = (pruned.get(v, v) if v in token_operands(node) else v for v in node.inputs)
        pruned[node.outputs[0]] = new.copy(node, *operands)
    new, token = Replacement(pick.node), pruned[pick.node.inputs[0]]
    if pick.node.op_type == "Gather":
        index = small_constant(pick.node.inputs[1])
        assert index is not None
        token = new.copy(pick.node, token, new.constant(index * 0))
    new.substitute(pick.node.outputs[0], token)


def _picks(model: ir.Model) -> Iterator[_Pick]:
    # From opset 10 on, Slice takes its limits as inputs.
    for node in nodes_of(model, "Gather", "Slice") if opset_in(model.graph) >= 10 else ():
        arrays = [small_constant(value) for value in node.inputs[1:]]
        numbers = [int(each.item()) for each in arrays if each is not None and each.size == 1]
        shape = operand(node, 0).shape
        if len(numbers) < len(arrays) or not shape:
            continue
        if node.op_type == "Gather":
            index, axis = numbers[0], attribute(node, "axis", 0)
        else:
            index, end, axis, step = (*numbers, *(0, 1)[len(numbers) - 2 :])
            if step != 1 or not (end == index + 1 != 0 or (index == -1 and end >= _TO_THE_END)):
                continue
        if (axis := axis % len(shape) - len(shape)) < -1 and shape[axis] != 1:
            yield _Pick(node, axis, index)


def _tokenwise_before(pick: _Pick, model: ir.Model) -> list[ir.Node]:
    """The nodes whose other tokens nothing reads, in order, if a MatMul is among them."""
    found, frontier = {pick.node}, [operand(pick.node, 0)]
    while frontier:
        value = frontier.pop()
        node = value.producer()
        is_private = found.issuperset(value.consumers()) and not value.is_graph_output()
        if node and node not in found and is_private and is_tokenwise(node):
            found.add(node)
            frontier += token_operands(node)
    found.remove(pick.node)
    has_product = any(node.op_type == "MatMul" for node in found)
    return [node for node in model.graph if node in found] if has_product else []


def _token_count(value: ir.Value, pick: _Pick) -> int | None:
    """1 for a value that is broadcast over the tokens, and None for a dynamic number."""
    shape = value.shape or ()
    count = shape[pick.axis] if len(shape) >= -pick.axis else 1
    return count if isinstance(count, int) else None


def _is_understood(value: ir.Value, pick: _Pick) -> bool:
    """A dynamic number of tokens may turn out to be 1, which only the first and last index suit."""
    if value.shape is None:
        return False
    return pick.index in (0, -1) or _token_count(value, pick) is not None
