"""Sequence-first layout: keep an encoder's activations as [tokens, batch, features].

TensorRT-RTX's fused attention reads Q, K and V as dense [tokens, batch x heads, size] tensors, and
copies them there after every projection. In this layout, one batched MatMul writes them in place,
provided that it has no bias. The key's bias cancels in the Softmax, the value's moves into the
output projection since the weights sum to 1, and only the query's is left to add. The kernel
also needs aligned heads, which are padded in the weights here, and not by further copies.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import Array, Shape
from tacticopt.rewrites.match.attention import (
    AttentionBlock,
    attention_blocks,
    fused_size,
    nan_guard,
)
from tacticopt.rewrites.match.editing import Replacement
from tacticopt.rewrites.match.heads import Heads, Joining, Route, static_shape
from tacticopt.rewrites.match.patterns import (
    is_tokenwise,
    only_reader,
    order_of,
    token_operands,
)

_SWAP = (1, 0, 2)


@dataclass(frozen=True)
class _Attention:
    block: AttentionBlock
    # The query's, the key's and the value's.
    heads: tuple[Heads, ...]
    # Of a head, once it is padded.
    size: int
    # The IsNaN and the Where that follow the second product.
    guard: tuple[ir.Node, ...]
    joining: Joining


def matches(model: ir.Model) -> bool:
    """What the moves do is not looked at, since the request may fix their shapes."""
    return any(all(map(Route.to, block.operands)) for block in attention_blocks(model))


def apply(model: ir.Model, request: Request) -> None:
    found = filter(None, map(_attention, attention_blocks(model)))
    blocks = {each.joining.linear.nodes[0]: each for each in found}
    inner = {node for each in blocks.values() for h in each.heads for node in h.route.nodes}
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


def _rewrite(attention: _Attention, layout: _Layout) -> None:
    block, size = attention.block, attention.size
    new = Replacement(*(node for each in attention.heads for node in each.route.nodes))
    parts = _projected(attention.heads, size, layout, new)
    if (first := attention.heads[0]).route.linear.bias:
        parts[0] = new.add("Add", parts[0], new.constant(first.read_bias(size)))
    for at, (each, old) in enumerate(zip(attention.heads, block.operands, strict=True)):
        (batch, heads, tokens, _), is_key = each.shape, at == 1
        # With batch and heads as one axis. TensorRT copies the tensor if they are two.
        part = new.add("Reshape", parts[at], new.integers([tokens, batch * heads, size]))
        part = new.add("Transpose", part, perm=(1, 2, 0) if is_key else _SWAP)
        shape = *_shape(old)[:-2], *((size, tokens) if is_key else (tokens, size))
        parts[at] = new.add("Reshape", part, new.integers(shape))
    for position in (0, 1):
        block.scores.replace_input_with(position, parts[position])
    new = Replacement(block.context, *attention.guard)
    context = new.copy(block.context, block.context.inputs[0], parts[2])
    if _shape(block.context.outputs[0])[:-1] != first.shape[:-1]:
        context = new.add("Reshape", context, new.integers([*first.shape[:-1], size]))
    if attention.guard:
        # A wholly masked row must still end as zeros, once the value's bias has been added.
        shift = new.constant(-attention.heads[2].read_bias(size).reshape(-1, 1, size))
        context = new.add("Where", new.add("IsNaN", context), shift, context)
    _join(attention, context, layout)


def _projected(
    operands: Sequence[Heads], size: int, layout: _Layout, new: Replacement
) -> list[ir.Value]:
    """With one batched MatMul for those that read one tensor."""
    groups: dict[object, list[int]] = defaultdict(list)
    for at, each in enumerate(operands):
        groups[each.route.linear.source, each.shape[:3]].append(at)
    parts: dict[int, ir.Value] = {}
    for members in groups.values():
        group = [operands[at] for at in members]
        linear, (batch, heads, tokens, _) = group[0].route.linear, group[0].shape
        source, features = linear.source, _shape(linear.source)[-1]
        if _shape(source) != (batch, tokens, features):
            source = new.add("Reshape", source, new.integers([batch, tokens, features]))
        rows = new.add("Reshape", layout.twin_of(source, new), new.integers([1, -1, features]))
        shape = len(group), features, heads * size
        weights = new.weight(partial(_stacked, group, size), linear.weight.dtype, shape)
        product = new.copy(linear.nodes[0], rows, weights)
        split = new.split(product, [1] * len(group), axis=0) if len(group) > 1 else [product]
        parts.update(zip(members, split, strict=True))
    return [parts[at] for at in range(len(operands))]


def _stacked(group: Sequence[Heads], size: int) -> Array:
    return np.stack([each.read_weight(size) for each in group])


def _join(attention: _Attention, context: ir.Value, layout: _Layout) -> None:
    joining, size, value = attention.joining, attention.size, attention.heads[2]
    (batch, heads, tokens, _), own, output = (
        attention.heads[0].shape,
        value.shape[3],
        joining.linear,
    )
    new = Replacement(*output.nodes, *joining.nodes, *joining.reordering)
    joined = new.add("Transpose", context, perm=(2, 0, 1, 3))
    joined = new.add("Reshape", joined, new.integers([tokens, batch, heads * size]))
    stays = not joining.reordering and _shape(output.result)[:-1] == (batch, tokens)
    if not stays:
        joined = new.add("Transpose", joined, perm=_SWAP)
        for node in (joining.nodes[-1], *joining.reordering):
            if node in joining.reordering and (order := order_of(node)):
                joined = new.add("Transpose", joined, perm=order)
            else:
                shape = *_shape(node.outputs[0])[:-1], heads * size
                joined = new.add("Reshape", joined, new.integers(shape))

    def padded() -> Array:
        by_head = output.weight.numpy().reshape(heads, own, -1)
        return np.pad(by_head, [(0, 0), (0, size - own), (0, 0)])

    dtype, weight = output.weight.dtype, output.nodes[0].inputs[1]
    weight = weight if size == own else new.weight(padded, dtype, (heads * size, output.width))
    total = value.read_bias(own).astype(np.float64) @ output.weight.numpy() + output.read_bias()
    result = new.copy(output.nodes[0], joined, weight)
    result = new.add("Add", result, new.constant(total.astype(dtype.numpy())))
    if stays:
        layout.replace(output.result, result, new)
    else:
        new.substitute(output.result, result)


def _shape(value: ir.Value) -> Shape:
    return static_shape(value) or ()


def _attention(block: AttentionBlock) -> _Attention | None:
    query, key, value = (Heads.of(each, at == 1) for at, each in enumerate(block.operands))
    if not (query and key and value) or block.nan_guard:
        return None
    guard = nan_guard(block.context.outputs[0]) or ()
    joining = Joining.of((block.context, *guard)[-1].outputs[0], (*query.shape[:3], value.shape[3]))
    size = fused_size(query.shape[3], value.shape[3]) or query.shape[3]
    is_alike = query.shape[:2] == key.shape[:2] and key.shape[:3] == value.shape[:3]
    if not (joining and is_alike and size >= max(query.shape[3], value.shape[3])):
        return None
    # Nothing else may need the old projections, nor the scores, which lose the key's bias.
    routes = [node for each in (query, key, value) for node in each.route.nodes]
    own = {*routes, *block.nodes, *guard, *joining.nodes}
    results = (each for node in (*routes, block.context) for each in node.outputs)
    is_private = all(own.issuperset(v.consumers()) and not v.is_graph_output() for v in results)
    inner = block.scores, *block.steps
    is_private &= all(only_reader(node.outputs[0], but_for_shape=True) for node in inner)
    return _Attention(block, (query, key, value), size, guard, joining) if is_private else None
