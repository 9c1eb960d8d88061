"""Fused QKV: compute Q, K and V with one MatMul, one bias and one transpose.

TensorRT-RTX merges the three multiplications itself, but then adds each bias and lays out each
result in a kernel of its own. Given one bias and one transpose, it needs two kernels fewer.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.rewrites.match.attention import HEADS_FIRST, Projection
from tacticopt.rewrites.match.editing import Replacement
from tacticopt.rewrites.match.patterns import nodes_of, operand, sizes_of, small_constant


def matches(model: ir.Model) -> bool:
    return bool(_groups(model))


def apply(model: ir.Model, request: Request) -> None:
    for group in _groups(model):
        _fuse(group)


def _fuse(group: Sequence[Projection]) -> None:
    first, heads = group[0], [each.heads for each in group]
    new = Replacement(*(node for each in group for node in each.nodes))
    shape = first.weight.shape.numpy()[0], sum(each.width for each in group)
    weight = new.weight(
        lambda: np.hstack([p.read_weight() for p in group]), first.weight.dtype, shape
    )
    projected = new.copy(first.nodes[0], first.source, weight)
    if any(each.bias for each in group):
        projected = new.add(
            "Add", projected, new.constant(np.hstack([p.read_bias() for p in group]))
        )
    old_target, sizes = operand(first.reshape, 1), [sum(heads), first.head_size]
    if (known := small_constant(old_target)) is not None:
        target = new.integers([*known[:2], *sizes])
    else:
        rows = new.add("Gather", old_target, new.integers([0, 1]))
        target = new.add("Concat", rows, new.integers(sizes), axis=0)
    by_head = new.add("Transpose", new.add("Reshape", projected, target), perm=HEADS_FIRST)
    for projection, part in zip(group, new.split(by_head, heads, axis=1), strict=True):
        if projection.order != HEADS_FIRST:
            part = new.add("Transpose", part, perm=[HEADS_FIRST[axis] for axis in projection.order])
        new.substitute(projection.result, part)


def _groups(model: ir.Model) -> list[list[Projection]]:
    """Projections that read one tensor, and give it the same batch and tokens."""
    groups: dict[object, list[Projection]] = defaultdict(list)
    for transpose in nodes_of(model, "Transpose"):
        if found := Projection.ending_in(transpose.outputs[0]):
            known = small_constant(found.reshape.inputs[1])
            sizes = sizes_of(found.reshape.outputs[0]) if known is None else known.tolist()
            # Grouped-query attention has fewer heads for its key and value.
            rows = tuple(sizes or ())[:2]
            groups[found.source, rows, found.head_size].append(found)
    return [group for group in groups.values() if len(group) > 1]
