"""Moving a tensor's axes about, whether their sizes are fixed or known only at run time."""

import math
import operator
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from tacticopt.rewrites.match.editing import Replacement
from tacticopt.rewrites.precision.guards import mark

# A dynamic size is a tensor with one element.
Size = int | ir.Value
# Each axis of a tensor, as the labels of the factors that it is made of, the outermost first.
Axes = Sequence[Sequence[str]]

# As the end of a slice, the end of any axis.
END = 1 << 30

# The first opsets in which these take their axes as an input.
_AXES_AS_INPUT = {"ReduceMean": 18, "ReduceSum": 13}
_ARITHMETIC = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.floordiv,
}


def fixed_shape(value: ir.Value) -> list[int | None]:
    """None for each dynamic size. The list is empty if not even the rank is known."""
    return [size if isinstance(size, int) else None for size in value.shape or ()]


def fixed_size(value: ir.Value) -> int:
    """The number of elements, with each dynamic size taken as 1."""
    return math.prod(size or 1 for size in fixed_shape(value))


class Layout(Replacement):
    """A replacement that can also reshape, pad and crop."""

    # Whether the nodes that are added now stay in FP32 at every precision.
    needs_fp32 = False

    def add(self, operator: str, *inputs: ir.Value | None, **options: Any) -> ir.Value:
        node = self.node(operator, *inputs, **options)
        if self.needs_fp32:
            mark(node)
        return node.outputs[0]

    def reduce(self, operation: str, value: ir.Value, axes: Sequence[int]) -> ir.Value:
        """The axes stay, with a size of 1."""
        if self.opset < _AXES_AS_INPUT[operation]:
            return self.add(operation, value, axes=axes)
        return self.add(operation, value, self.integers(axes))

    def size_of(self, value: ir.Value, axis: int) -> Size:
        if (size := fixed_shape(value)[axis]) is not None:
            return size
        return self.add("Gather", self.add("Shape", value), self.integers([axis]))

    def compute(self, operation: str, first: Size, second: Size) -> Size:
        """Add, Sub, Mul or Div. A division rounds down, and must have no negative operand."""
        if isinstance(first, int) and isinstance(second, int):
            return int(_ARITHMETIC[operation](first, second))
        if second == (1 if operation in ("Mul", "Div") else 0):
            return first
        if first == 1 and operation == "Mul":
            return second
        return self.add(operation, self.sizes([first]), self.sizes([second]))

    def blocks(self, size: Size, block: int) -> Size:
        """The number of blocks that cover `size`."""
        return self.compute("Div", self.compute("Add", size, block - 1), block)

    def sizes(self, sizes: Sequence[Size]) -> ir.Value:
        fixed = [size for size in sizes if isinstance(size, int)]
        if len(fixed) == len(sizes):
            return self.integers(fixed)
        parts = [self.integers([size]) if isinstance(size, int) else size for size in sizes]
        return parts[0] if len(parts) == 1 else self.add("Concat", *parts, axis=0)

    def positions(self, count: Size) -> ir.Value:
        """The numbers from 0 up to `count`."""
        if isinstance(count, int):
            return self.integers(range(count))
        zero, one = (self.constant(np.array(number, np.int64)) for number in (0, 1))
        return self.add("Range", zero, self.add("Gather", count, zero), one)

    def rearrange(
        self, value: ir.Value, given: Axes, wanted: Axes, sizes: Mapping[str, Size]
    ) -> ir.Value:
        """As in einops. Factors of size 1 get no axis, since TensorRT allows only eight."""
        before, after = (
            [label for axis in axes for label in axis if sizes[label] != 1]
            for axes in (given, wanted)
        )
        if before != after:
            value = self._reshape(value, given, [[label] for label in before], sizes)
            value = self.add("Transpose", value, perm=[before.index(label) for label in after])
            given = [[label] for label in after]
        return self._reshape(value, given, wanted, sizes)

    def rearrange_map(
        self, value: ir.Value, given: Axes, wanted: Axes, sizes: Mapping[str, Size]
    ) -> ir.Value:
        """Of feature maps. Spelled with channels last, as TensorRT keeps them, or it transposes."""
        if _factors(given, sizes) == _factors(wanted, sizes):
            return value
        value = self.add("Transpose", value, perm=[0, *range(2, len(given)), 1])
        given, wanted = ([axes[0], *axes[2:], axes[1]] for axes in (given, wanted))
        value = self.rearrange(value, given, wanted, sizes)
        return self.add("Transpose", value, perm=[0, len(wanted) - 1, *range(1, len(wanted) - 1)])

    def pad(self, value: ir.Value, before: Sequence[Size], after: Sequence[Size]) -> ir.Value:
        """With zeros. Both lists cover every axis."""
        pads = [*before, *after]
        return self.add("Pad", value, self.sizes(pads)) if any(p != 0 for p in pads) else value

    def crop(self, value: ir.Value, bounds: Mapping[int, tuple[Size, Size]]) -> ir.Value:
        """Keep the part from a start to an end, on each given axis."""
        if not bounds:
            return value
        starts, ends = zip(*bounds.values(), strict=True)
        return self.add("Slice", value, *map(self.sizes, (starts, ends, list(bounds))))

    def _reshape(
        self, value: ir.Value, given: Axes, wanted: Axes, sizes: Mapping[str, Size]
    ) -> ir.Value:
        if _factors(given, sizes) == _factors(wanted, sizes):
            return value
        one: Size = 1
        multiply = partial(self.compute, "Mul")
        target = [reduce(multiply, (sizes[label] for label in axis), one) for axis in wanted]
        return self.add("Reshape", value, self.sizes(target))


def _factors(axes: Axes, sizes: Mapping[str, Size]) -> list[list[str]]:
    return [[label for label in axis if sizes[label] != 1] for axis in axes]
