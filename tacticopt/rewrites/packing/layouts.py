"""Where a tensor has its rows and its tokens, however reshapes have split and merged its axes.

An axis is a product of factors, the slowest first. Attention's scores are, for example,
`((ROWS, 12), (TOKENS,), (TOKENS,))` once the batch has been merged with 12 heads.
"""

import math
from collections.abc import Iterable, Mapping

from tacticopt.core.records.tensors import Shape

ROWS, TOKENS = "rows", "tokens"

Factor = int | str
# No factor is 1, and no two numbers are neighbours, so that equal axes compare equal.
Axis = tuple[Factor, ...]
Layout = tuple[Axis, ...]


def of_features(shape: Iterable[int]) -> Layout:
    return tuple(() if size == 1 else (size,) for size in shape)


def are_features(axes: Iterable[Axis]) -> bool:
    """Whether these axes have neither rows nor tokens."""
    return all(isinstance(factor, int) for axis in axes for factor in axis)


def has_rows(layout: Layout) -> bool:
    """Once, since a value for each pair of texts has no place in packed rows."""
    return sum(axis.count(ROWS) for axis in layout) == 1


def token_count(layout: Layout) -> int:
    """2 for a tensor with a value for each pair of tokens."""
    return sum(axis.count(TOKENS) for axis in layout)


def with_rank(layout: Layout, rank: int) -> Layout:
    """As broadcasting lines it up."""
    return ((),) * (rank - len(layout)) + layout


def broadcast_in(frame: Layout, shape: Shape) -> Layout:
    """The layout of an operand that is broadcast to `frame`."""
    sizes = (1,) * (len(frame) - len(shape)) + shape
    return tuple(() if size == 1 else axis for axis, size in zip(frame, sizes, strict=True))


def reshaped(layout: Layout, shape: Shape, counts: Mapping[str, int]) -> Layout | None:
    """None if the new shape cuts through the rows or the tokens."""
    left: list[Factor] = []
    for factor in (factor for axis in layout for factor in axis):
        if left and isinstance(factor, int) and isinstance(left[-1], int):
            left[-1] *= factor
        else:
            left.append(factor)
    axes = []
    for size in shape:
        axis: list[Factor] = []
        while size > 1 and left:
            factor = left.pop(0)
            count = factor if isinstance(factor, int) else counts[factor]
            if isinstance(factor, int) and factor > size and factor % size == 0:
                left.insert(0, factor // size)
                factor = count = size
            if size % count:
                return None
            axis.append(factor)
            size //= count
        if size != 1:
            return None
        axes.append(tuple(axis))
    return None if left else tuple(axes)


def features_in(axis: Axis) -> int:
    return math.prod(factor for factor in axis if isinstance(factor, int))
