"""Chains of Reshape and Transpose that keep each pixel's or token's channels together, by meaning.

Sizes are plain numbers here. A chain may have one dynamic size, for which a large prime stands.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tacticopt.rewrites.match.editing import Replacement
from tacticopt.rewrites.match.patterns import RESHAPES, made_by, operand, order_of, sizes_of

MOVES = ("Transpose", *RESHAPES)
_DYNAMIC = 2**61 - 1

Sizes = tuple[int, ...]
# Elements at even steps: their number, and the step in the tensor that the chain starts from.
_Run = tuple[int, int]


@dataclass(frozen=True)
class TokenMove:
    nodes: tuple[ir.Node, ...]
    # The shapes of the source and the result, both with the channels last.
    before: Sizes
    after: Sizes
    # Whether the channels are in fact on axis 1.
    from_picture: bool
    to_picture: bool
    # The tokens in their new order. One run or none means that they keep their order.
    runs: tuple[_Run, ...]

    @classmethod
    def of(
        cls, nodes: Sequence[ir.Node], from_picture: bool, to_picture: bool
    ) -> "TokenMove | None":
        shapes = _shapes([operand(nodes[0], 0), *(node.outputs[0] for node in nodes)])
        if shapes is None or min(len(shapes[0]), len(shapes[-1])) < 2:
            return None
        before = _channels_last(shapes[0]) if from_picture else shapes[0]
        after = _channels_last(shapes[-1]) if to_picture else shapes[-1]
        steps = [(before, _to_first(len(before)))] if from_picture else []
        steps += [(s, order) for s, n in zip(shapes, nodes, strict=False) if (order := order_of(n))]
        steps += [(shapes[-1], _to_last(len(after)))] if to_picture else []
        runs, channels = [(math.prod(before), 1)], before[-1]
        for shape, order in steps:
            if (axes := _by_axis(runs, shape)) is None:
                return None
            runs = _joined([run for axis in order for run in axes[axis]])
        axes = _by_axis(runs, (math.prod(after[:-1]), after[-1]))
        if axes is None or axes[1] != [(channels, 1)] or channels % _DYNAMIC == 0:
            return None
        return cls(tuple(nodes), before, after, from_picture, to_picture, tuple(axes[0]))

    @property
    def source(self) -> ir.Value:
        return operand(self.nodes[0], 0)

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def reorders(self) -> bool:
        return len(self.runs) > 1

    def on_tokens(self, new: Replacement, tokens: ir.Value) -> ir.Value:
        """The move with the channels last at both ends, in one Transpose at most."""
        sizes = self.before
        if self.reorders:
            stored = sorted(self.runs, key=lambda run: -run[1])
            tokens = reshaped(new, tokens, (*(count for count, _ in stored), sizes[-1]))
            tokens = new.add("Transpose", tokens, perm=[*map(stored.index, self.runs), len(stored)])
            sizes = (*(count for count, _ in self.runs), sizes[-1])
        return tokens if sizes == self.after else reshaped(new, tokens, self.after)


def chain_before(value: ir.Value) -> list[ir.Node]:
    """The moves that end in a value, in their order."""
    nodes: list[ir.Node] = []
    while node := made_by(value, *MOVES):
        nodes.insert(0, node)
        value = operand(node, 0)
    return nodes


def fixed_form(sizes: Sequence[int | str]) -> list[int]:
    """As Reshape takes a shape."""
    return [-1 if isinstance(size, str) or size % _DYNAMIC == 0 else size for size in sizes]


def reshaped(new: Replacement, value: ir.Value, sizes: Sequence[int | str]) -> ir.Value:
    return new.add("Reshape", value, new.integers(fixed_form(sizes)))


def as_tokens(new: Replacement, picture: ir.Value, rank: int) -> ir.Value:
    return new.add("Transpose", picture, perm=_to_last(rank))


def as_picture(new: Replacement, tokens: ir.Value, rank: int) -> ir.Value:
    return new.add("Transpose", tokens, perm=_to_first(rank))


def _to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _to_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def _channels_last(sizes: Sizes) -> Sizes:
    return tuple(sizes[axis] for axis in _to_last(len(sizes)))


def _shapes(values: Sequence[ir.Value]) -> list[Sizes] | None:
    """Of tensors with equally many elements, from which a single dynamic size follows."""
    shapes = [sizes_of(value) or () for value in values]
    known = [[size for size in shape if isinstance(size, int)] for shape in shapes]
    unknown = [len(shape) - len(each) for shape, each in zip(shapes, known, strict=True)]
    counts = [math.prod(each) for each in known]
    if not all(shapes) or not all(counts) or max(unknown) > 1:
        return None
    total = counts[unknown.index(0)] if 0 in unknown else math.lcm(*counts) * _DYNAMIC
    return [
        tuple(size if isinstance(size, int) else total // count for size in shape)
        for shape, count in zip(shapes, counts, strict=True)
    ]


def _by_axis(runs: Sequence[_Run], shape: Sizes) -> list[list[_Run]] | None:
    """The runs that make up each axis, if they can be cut there."""
    left, axes = list(runs), list[list[_Run]]()
    for size in shape:
        axes.append([])
        while size > 1 and left:
            count, step = left.pop(0)
            if max(count, size) % min(count, size):
                return None
            if count > size:
                left.insert(0, (count // size, step))
                count, step = size, step * (count // size)
            axes[-1].append((count, step))
            size //= count
    return axes


def _joined(runs: Sequence[_Run]) -> list[_Run]:
    result: list[_Run] = []
    for count, step in runs:
        follows = result and result[-1][1] == count * step
        result.append((count * result.pop()[0] if follows else count, step))
    return result
