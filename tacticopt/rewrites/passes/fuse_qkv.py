"""Fused QKV: compute Q, K and V with one MatMul, one bias and one transpose.

TensorRT-RTX merges the three multiplications itself, but then adds each bias and lays out each
result in a kernel of its own. Given one bias and one transpose, it needs two kernels fewer.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.rewrites.match.attention import HEADS_FIRST
from tacticopt.rewrites.match.editing import Replacement
from tacticopt.rewrites.match.heads import Route
from tacticopt.rewrites.match.patterns import (
    known_size,
    made_by,
    nodes_of,
    operand,
    order_of,
    sizes_of,
    small_constant,
)


@dataclass(frozen=True)
class _Projection:
    """One that a Reshape splits into heads, and a Transpose then orders."""

    route: Route
    order: tuple[int, ...]
    head_size: int

    @classmethod
    def ending_in(cls, transpose: ir.Node) -> "_Projection | None":
        route, order = Route.to(transpose.outputs[0]), tuple(order_of(transpose) or ())
        if not route or len(route.values) != 2 or len(order) != 4:
            return None
        split, width = route.values[0], route.linear.width
        if not (reshape := made_by(split, "Reshape")) or len(reshape.inputs) != 2:
            return None
        size = known_size(split, -1) or width // (known_size(split, -2) or 2 * width)
        return cls(route, order, size) if size > 0 == width % size else None

    @property
    def target(self) -> ir.Value:
        reshape = self.route.values[0].producer()
        assert reshape is not None
        return operand(reshape, 1)


def matches(model: ir.Model) -> bool:
    return bool(_groups(model))


def apply(model: ir.Model, request: Request) -> None:
    for group in _groups(model):
        _fuse(group)


def _fuse(group: Sequence[_Projection]) -> None:
    first, routes = group[0], [each.route for each in group]
    linear, heads = first.route.linear, [each.linear.width // first.head_size for each in routes]
    new = Replacement(*(node for each in routes for node in each.nodes))
    weight = new.weight(
        lambda: np.hstack([each.linear.weight.numpy() * each.scale for each in routes]),
        linear.weight.dtype,
        (linear.weight.shape.numpy()[0], sum(heads) * first.head_size),
    )
    projected = new.copy(linear.nodes[0], linear.source, weight)
    if any(each.linear.bias for each in routes):
        bias = np.hstack([each.linear.read_bias() * each.scale for each in routes])
        projected = new.add(
            "Add", projected, new.constant(bias.astype(linear.weight.dtype.numpy()))
        )
    old_target, sizes = first.target, [sum(heads), first.head_size]
    if (known := small_constant(old_target)) is not None:
        target = new.integers([*known[:2], *sizes])
    else:
        rows = new.add("Gather", old_target, new.integers([0, 1]))
        target = new.add("Concat", rows, new.integers(sizes), axis=0)
    by_head = new.add("Transpose", new.add("Reshape", projected, target), perm=HEADS_FIRST)
    for projection, part in zip(group, new.split(by_head, heads, axis=1), strict=True):
        if projection.order != HEADS_FIRST:
            part = new.add("Transpose", part, perm=[HEADS_FIRST[axis] for axis in projection.order])
        new.substitute(projection.route.values[-1], part)


def _groups(model: ir.Model) -> list[list[_Projection]]:
    """Projections that read one tensor, and give it the same batch and tokens."""
    groups: dict[object, list[_Projection]] = defaultdict(list)
    for transpose in nodes_of(model, "Transpose"):
        if found := _Projection.ending_in(transpose):
            known = small_constant(found.target)
            sizes = sizes_of(found.route.values[0]) if known is None else known.tolist()
            # Grouped-query attention has fewer heads for its key and value.
            rows = tuple(sizes or ())[:2]
            groups[found.route.linear.source, rows, found.head_size].append(found)
    return [group for group in groups.values() if len(group) > 1]
