"""Fused QKV: compute Q, K and V with one MatMul, one bias and one transpose.

TensorRT-RTX merges the three multiplications itself, but then adds each bias and lays out each
result in a kernel of its own. Given one bias and one transpose, it needs two kernels fewer.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tacticopt.core.request import Request
from tacticopt.rewrites.editing import Replacement
from tacticopt.rewrites.patterns import (
    attribute,
    constant,
    made_by,
    nodes_of,
    operand,
    opset_of,
    small_constant,
)

# From batch, tokens, heads, size. It is its own inverse.
_HEADS_FIRST = (0, 2, 1, 3)
_SPLIT_TAKES_AN_INPUT = 13
_SHAPE_ARITHMETIC = ("Concat", "Gather", "Shape", "Slice", "Squeeze", "Unsqueeze")
_DEEPEST_SHAPE = 6


@dataclass(frozen=True)
class _Projection:
    matmul: ir.Node
    add: ir.Node
    reshape: ir.Node
    transpose: ir.Node
    weight: ir.TensorProtocol
    bias: ir.TensorProtocol
    head_size: int

    @property
    def heads(self) -> int:
        return self.weight.shape.numpy()[1] // self.head_size


def matches(model: ir.Model) -> bool:
    return bool(_groups(model))


def apply(model: ir.Model, request: Request) -> None:
    for group in _groups(model):
        first, heads = group[0], [each.heads for each in group]
        new = Replacement(*(n for p in group for n in (p.matmul, p.add, p.reshape, p.transpose)))
        weight = _concatenated(new, [each.weight for each in group])
        bias = _concatenated(new, [each.bias for each in group])
        product = new.add("MatMul", first.matmul.inputs[0], weight, heir_of=first.matmul)
        projected = new.add("Add", product, bias)
        rows = new.add("Gather", first.reshape.inputs[1], new.integers([0, 1]))
        target = new.add("Concat", rows, new.integers([sum(heads), first.head_size]), axis=0)
        by_head = new.add("Transpose", new.add("Reshape", projected, target), perm=_HEADS_FIRST)
        if opset_of(model) >= _SPLIT_TAKES_AN_INPUT:
            split = new.node("Split", by_head, new.integers(heads), outputs=len(group), axis=1)
        else:
            split = new.node("Split", by_head, outputs=len(group), axis=1, split=heads)
        for projection, part in zip(group, split.outputs, strict=True):
            order = tuple(attribute(projection.transpose, "perm"))
            if order != _HEADS_FIRST:
                part = new.add("Transpose", part, perm=[_HEADS_FIRST[axis] for axis in order])
            new.substitute(projection.transpose.outputs[0], part)


def _concatenated(new: Replacement, tensors: Sequence[ir.TensorProtocol]) -> ir.Value:
    *rows, _ = tensors[0].shape.numpy()
    shape = (*rows, sum(each.shape.numpy()[-1] for each in tensors))
    return new.weight(
        lambda: np.concatenate([each.numpy() for each in tensors], axis=-1), tensors[0].dtype, shape
    )


def _groups(model: ir.Model) -> list[list[_Projection]]:
    """Projections that read one tensor, and work out their new shape in the same way."""
    groups: dict[object, list[_Projection]] = defaultdict(list)
    for transpose in nodes_of(model, "Transpose"):
        if found := _projection_ending_in(transpose):
            target = _derivation(found.reshape.inputs[1], found.add.outputs[0], _DEEPEST_SHAPE)
            groups[found.matmul.inputs[0], target].append(found)
    return [group for group in groups.values() if len(group) > 1]


def _projection_ending_in(transpose: ir.Node) -> _Projection | None:
    """MatMul by a weight, Add of a bias, Reshape into heads, Transpose."""
    reshape = made_by(transpose.inputs[0], "Reshape")
    add = made_by(reshape.inputs[0], "Add") if reshape and len(reshape.inputs) == 2 else None
    if reshape is None or add is None or len(attribute(transpose, "perm", ())) != 4:
        return None
    for product, shift in (add.inputs, add.inputs[::-1]):
        matmul, bias = made_by(product, "MatMul"), constant(shift)
        weight = constant(matmul.inputs[1]) if matmul else None
        if matmul is None or weight is None or bias is None:
            continue
        dims, size = weight.shape.numpy(), _last_size(operand(reshape, 1))
        if len(dims) == 2 and bias.shape.numpy() == dims[1:] and size > 0 == dims[1] % size:
            return _Projection(matmul, add, reshape, transpose, weight, bias, size)
    return None


def _last_size(target: ir.Value) -> int:
    """0 if it is not a constant."""
    if node := made_by(target, "Concat"):
        target = operand(node, -1)
    if node := made_by(target, "Unsqueeze"):
        target = operand(node, 0)
    values = small_constant(target)
    return int(values.ravel()[-1]) if values is not None and values.size else 0


def _derivation(value: ir.Value | None, own: ir.Value, depth: int) -> object:
    """How a shape is computed. Exporters repeat that arithmetic for each projection."""
    if (values := small_constant(value)) is not None:
        return tuple(values.ravel().tolist())
    if not depth or not (node := made_by(value, *_SHAPE_ARITHMETIC)):
        return None if value is own else value
    inputs = tuple(_derivation(each, own, depth - 1) for each in node.inputs)
    return node.op_type, tuple(map(repr, node.attributes.values())), inputs
