"""A convolution as gathered windows and one batched product, with a matrix for each group.

A window holds all that N neighbouring outputs read, and the matrix is the kernel's Toeplitz form.
A larger N copies the input less often, and multiplies by more zeros.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tacticopt.rewrites.forms.parts.convolution import (
    ALIGNMENT,
    MOST_WEIGHTS,
    Convolution,
    Pattern,
    convolution,
)
from tacticopt.rewrites.forms.parts.layout import Layout, Size

_LONG = 16


def values(node: ir.Node) -> Sequence[int]:
    conv = Convolution.of(node)
    if not conv or not all(axis.size for axis in conv.axes[1:]):
        return ()
    is_long = conv.axes[-1].kernel >= _LONG and conv.axes[-1].stride == 1
    counts = (4, 8) if is_long else ()
    return [n for n in counts if _weights(conv, _patterns(conv, n)) <= MOST_WEIGHTS]


def apply(node: ir.Node, value: int) -> None:
    conv, new = convolution(node), Layout(node)
    new.substitute(node.outputs[0], product(new, conv, _patterns(conv, value)))


def product(new: Layout, conv: Convolution, patterns: Sequence[Pattern]) -> ir.Value:
    spans, spatial = _spans(conv, patterns), range(len(patterns))
    sizes: dict[str, Size] = {"group": conv.groups, "in": conv.inputs, "out": conv.outputs}
    sizes |= {"batch": new.size_of(conv.source, 0), "window": math.prod(map(len, spans))}
    before, after, bounds = [], [], {}
    for at, (pattern, span) in enumerate(zip(patterns, spans, strict=True)):
        size = new.size_of(conv.source, 2 + at)
        end = pattern.end(new, size)
        sizes[f"tiles{at}"] = tiles = new.blocks(end, pattern.period)
        sizes[f"phase{at}"] = pattern.period
        before.append(-span.start)
        if isinstance(size, int) and isinstance(tiles, int):
            after.append(max(0, (tiles - 1) * pattern.step + span[-1] + 1 - size))
        else:
            after.append(conv.axes[at].after + span[-1] - span.start + 1 - conv.axes[at].reach)
        sizes[f"padded{at}"] = new.compute("Add", size, before[-1] + after[-1])
        if pattern.period > 1 and not (isinstance(end, int) and end % pattern.period == 0):
            bounds[2 + at] = 0, end
    padded, tiles_, phases = ([f"{x}{at}" for at in spatial] for x in ("padded", "tiles", "phase"))
    source = new.rearrange(
        new.pad(conv.source, [0, 0, *before], [0, 0, *after]),
        [["batch"], ["group", "in"], *([label] for label in padded)],
        [["group"], ["batch"], padded, ["in"]],
        sizes,
    )
    rows = [["group"], ["batch", *tiles_]]
    windows = new.rearrange(
        new.add("Gather", source, _indexes(new, patterns, spans, sizes), axis=2),
        [["group"], ["batch"], tiles_, ["window"], ["in"]],
        [*rows, ["window", "in"]],
        sizes,
    )
    weight = conv.spread_weight(patterns, spans)
    weight = weight.transpose(0, *range(4, weight.ndim, 2), 2, *range(3, weight.ndim, 2), 1)
    outputs = conv.outputs * math.prod(pattern.period for pattern in patterns)
    matrices = new.constant(np.ascontiguousarray(weight).reshape(conv.groups, -1, outputs))
    result = new.rearrange(
        new.add("MatMul", windows, matrices, heir_of=conv.node),
        [*rows, [*phases, "out"]],
        [["batch"], ["group", "out"], *zip(tiles_, phases, strict=True)],
        sizes,
    )
    bias = conv.layer.read_bias().reshape(1, -1, *[1] * len(patterns))
    return new.add("Add", new.crop(result, bounds), new.constant(bias))


def _patterns(conv: Convolution, outputs: int) -> list[Pattern]:
    return [*(axis.in_blocks(1) for axis in conv.axes[:-1]), conv.axes[-1].in_blocks(outputs)]


def _spans(conv: Convolution, patterns: Sequence[Pattern]) -> list[range]:
    """The offsets in a window. The last axis grows until a row of the product is aligned."""
    spans = [
        range(pattern.first, pattern.last + 1, axis.dilation if pattern.period == 1 else 1)
        for axis, pattern in zip(conv.axes, patterns, strict=True)
    ]
    while conv.inputs * math.prod(map(len, spans)) % ALIGNMENT:
        spans[-1] = range(spans[-1].start, spans[-1].stop + spans[-1].step, spans[-1].step)
    return spans


def _weights(conv: Convolution, patterns: Sequence[Pattern]) -> int:
    spread = (len(s) * p.period for s, p in zip(_spans(conv, patterns), patterns, strict=True))
    return conv.groups * conv.inputs * conv.outputs * math.prod(spread)


def _indexes(
    new: Layout, patterns: Sequence[Pattern], spans: Sequence[range], sizes: dict[str, Size]
) -> ir.Value:
    """By window and offset, the places in the padded and flattened input.

    Only the first axis may be dynamic, so the table for one of its tiles is a constant.
    """
    table, stride = np.zeros((1, 1), np.int64), 1
    for at in reversed(range(len(patterns))):
        tiles = sizes[f"tiles{at}"]
        starts = np.arange(tiles if isinstance(tiles, int) else 1) * patterns[at].step
        own = np.add.outer(starts, np.arange(len(spans[at])) * spans[at].step) * stride
        table = (own[:, None, :, None] + table[None, :, None, :]).reshape(len(own) * len(table), -1)
        if at:
            padded = sizes[f"padded{at}"]
            assert isinstance(padded, int)
            stride *= padded
    if isinstance(sizes["tiles0"], int):
        return new.constant(table)
    moved = new.add("Mul", new.positions(sizes["tiles0"]), new.sizes([patterns[0].step * stride]))
    moved = new.add("Add", new.add("Reshape", moved, new.sizes([-1, 1, 1])), new.constant(table))
    return new.add("Reshape", moved, new.sizes([-1, table.shape[1]]))
