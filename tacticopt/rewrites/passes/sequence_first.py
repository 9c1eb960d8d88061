"""Sequence-first layout: keep an encoder's activations as [tokens, batch, features].

TensorRT-RTX's fused attention reads Q, K and V as dense [tokens, batch x heads, size] tensors, and
copies them there after every projection. In this layout, one batched MatMul writes them in place,
provided that it has no bias. The key's bias cancels in the Softmax, the value's moves into the
output projection since the weights sum to 1, and only the query's is left to add.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.rewrites.match.attention import (
    HEADS_FIRST,
    AttentionBlock,
    Projection,
    attention_blocks,
    nan_guard,
)
from tacticopt.rewrites.match.editing import Replacement
from tacticopt.rewrites.match.linear_layers import LinearLayer
from tacticopt.rewrites.match.patterns import (
    attribute,
    constant,
    is_tokenwise,
    only_reader,
    operand,
    other_operand,
    token_operands,
    unscaled,
)

_SWAP = (1, 0, 2)
_KEY_ORDER = (0, 2, 3, 1)


@dataclass(frozen=True)
class _SelfAttention:
    projections: tuple[Projection, Projection, Projection]
    # The attention's result by head, after any guard against NaN.
    context: ir.Value
    guard: ir.Node | None
    # The Transpose and the Reshape that join the heads.
    joining: tuple[ir.Node, ir.Node]
    output: LinearLayer


def matches(model: ir.Model) -> bool:
    """Scales and the guard are looked through, since attention simplification comes first."""
    for block in attention_blocks(model):
        query = Projection.ending_in(unscaled(operand(block.scores, 0))[0])
        value = Projection.ending_in(block.context.inputs[1])
        if query and value and query.source is value.source:
            return True
    return False


def apply(model: ir.Model, request: Request) -> None:
    blocks = {each.output.node: each for each in _self_attentions(model)}
    inner = {node for each in blocks.values() for p in each.projections for node in p.nodes}
    layout = _Layout()
    for node in list(model.graph):
        if node in blocks:
            _rewrite(blocks[node], layout)
        elif node not in inner and (node.outputs[0].uses() or node.outputs[0].is_graph_output()):
            layout.follow(node)


class _Layout:
    """The sequence-first twin of each value. The value itself becomes a Transpose of its twin."""

    def __init__(self) -> None:
        self._twins: dict[ir.Value, ir.Value] = {}
        self._converted: set[ir.Value] = set()

    def twin_of(self, value: ir.Value, new: Replacement) -> ir.Value:
        if value not in self._twins:
            self._twins[value] = new.add("Transpose", value, perm=_SWAP)
        return self._twins[value]

    def replace(self, value: ir.Value, twin: ir.Value, new: Replacement) -> None:
        new.substitute(value, restored := new.add("Transpose", twin, perm=_SWAP))
        self._twins[restored] = twin
        self._converted.add(restored)

    def follow(self, node: ir.Node) -> None:
        """Convert a node that reads converted values, so that no Transpose is left between them."""
        if not is_tokenwise(node) or self._converted.isdisjoint(operands := token_operands(node)):
            return
        if any(value.shape is None or len(value.shape) not in (0, 1, 3) for value in operands):
            return
        new, full = Replacement(node), [value for value in operands if len(value.shape or ()) == 3]
        inputs = [self.twin_of(value, new) if value in full else value for value in node.inputs]
        self.replace(node.outputs[0], new.copy(node, *inputs), new)


def _rewrite(block: _SelfAttention, layout: _Layout) -> None:
    query, _, value = projections = block.projections
    assert query.source.shape is not None
    batch, tokens, features = query.source.shape.numpy()
    heads, size, dtype = query.heads, query.head_size, query.weight.dtype
    new = Replacement(*(node for each in projections for node in each.nodes))
    rows = new.add("Reshape", layout.twin_of(query.source, new), new.integers([1, -1, features]))
    weights = new.weight(
        lambda: np.stack([each.read_weight() for each in projections]),
        dtype,
        (3, features, query.width),
    )
    parts = list(new.split(new.copy(query.nodes[0], rows, weights), [1, 1, 1], axis=0))
    if query.bias:
        parts[0] = new.add("Add", parts[0], new.constant(query.read_bias()))
    for projection, part in zip(projections, parts, strict=True):
        is_key = projection.order == _KEY_ORDER
        # With batch and heads as one axis. TensorRT copies the tensor if they are two.
        part = new.add("Reshape", part, new.integers([tokens, batch * heads, size]))
        part = new.add("Transpose", part, perm=(1, 2, 0) if is_key else _SWAP)
        shape = [batch, heads, size, tokens] if is_key else [batch, heads, tokens, size]
        new.substitute(projection.result, new.add("Reshape", part, new.integers(shape)))

    output, shift = block.output, value.read_bias()
    add = only_reader(output.node.outputs[0], "Add")
    bias = constant(other_operand(add, output.node.outputs[0])) if add else None
    add = add if bias is not None and bias.shape.numpy() == (output.channels,) else None
    new = Replacement(output.node, *block.joining, *filter(None, [add]))
    if block.guard:
        # A wholly masked row must still end as zeros, once the value's bias has been added.
        block.guard.replace_input_with(1, new.constant(-shift.reshape(heads, 1, size)))
    joined = new.add("Transpose", block.context, perm=(2, 0, 1, 3))
    joined = new.add("Reshape", joined, new.integers([tokens, batch, query.width]))
    total = shift.astype(np.float64) @ output.weight.numpy() + (bias.numpy() if add and bias else 0)
    result = new.copy(output.node, joined, output.node.inputs[1])
    result = new.add("Add", result, new.constant(total.astype(dtype.numpy())))
    layout.replace((add or output.node).outputs[0], result, new)


def _self_attentions(model: ir.Model) -> Iterator[_SelfAttention]:
    for block in attention_blocks(model):
        projections = _projections(block)
        guard = nan_guard(block.context.outputs[0])
        context = (guard[1] if guard else block.context).outputs[0]
        is_private = len(block.context.outputs[0].consumers()) == (2 if guard else 1)
        # The key's bias shows in the scores, and only the Softmax may be blind to it.
        inner = (node.outputs[0] for node in (block.scores, *block.steps))
        is_private &= all(only_reader(each, but_for_shape=True) for each in inner)
        transpose = only_reader(context, "Transpose")
        reshape = only_reader(transpose.outputs[0], "Reshape") if transpose else None
        matmul = only_reader(reshape.outputs[0], "MatMul") if reshape else None
        output = LinearLayer.of(matmul) if matmul else None
        if not (projections and is_private and transpose and reshape and output) or block.nan_guard:
            continue
        rows = projections[0].source.shape
        is_joined = tuple(attribute(transpose, "perm", ())) == HEADS_FIRST
        if is_joined and rows and reshape.outputs[0].shape == [*rows[:2], projections[0].width]:
            guarding = guard[1] if guard else None
            yield _SelfAttention(projections, context, guarding, (transpose, reshape), output)


def _projections(block: AttentionBlock) -> tuple[Projection, Projection, Projection] | None:
    """Three of one size, from one tensor of a fixed shape, which only this block reads."""
    query, key, value = map(Projection.ending_in, (*block.scores.inputs, block.context.inputs[1]))
    if not (query and key and value) or (shape := query.source.shape) is None:
        return None
    if len(shape) != 3 or not shape.is_static():
        return None
    by_head = [*shape[:2], query.heads, query.head_size]
    for each, order in ((query, HEADS_FIRST), (key, _KEY_ORDER), (value, HEADS_FIRST)):
        is_private = all(only_reader(node.outputs[0]) for node in each.nodes)
        is_alike = each.source is query.source and each.reshape.outputs[0].shape == by_head
        if not (is_private and is_alike and each.order == order):
            return None
    return query, key, value
