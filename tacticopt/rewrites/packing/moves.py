"""The nodes that move a tensor from the call's rows to the packed ones, and back.

Each move is one Gather. Its indexes are worked out in the graph from the two small inputs that the
host adds, which stay valid when a bucket pads them with zeros.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir

from tacticopt.rewrites.match.editing import Replacement
from tacticopt.rewrites.packing.layouts import ROWS, TOKENS, Axis, Factor, Layout, features_in

# A known size, or a tensor of one int64.
Count = int | ir.Value
# A factor's axis, and its place on that axis.
_Spot = tuple[int, int]

_INT32 = ir.DataType.INT32
_AXES_AS_INPUT = 13


class Mover:
    """Every node goes before `new`'s own, and the graph is sorted afterwards."""

    def __init__(
        self,
        new: Replacement,
        mask: ir.Value,
        fixed: Sequence[int | None],
        texts: ir.Value,
        spans: ir.Value,
    ) -> None:
        """`fixed` has the mask's sizes, with None for one that varies."""
        self._new, self._texts, self._spans = new, texts, spans
        self.call_rows, self._tokens = (n or self._size(mask, axis) for axis, n in enumerate(fixed))
        self.packed_rows = self._size(texts, 0)

    def packed(self, value: ir.Value, own: Layout, frame: Layout) -> ir.Value:
        """A tensor that is broadcast to `frame`, as it must be for the packed rows."""
        rows, tokens = _spots(own, ROWS), _spots(own, TOKENS)
        if len(tokens) == 2:
            index = self._pairs(self._token if rows else self._position, self._position)
        elif tokens:
            index = self._token if rows else self._position
        else:
            index = self._text
        spots = [*_spots(frame, ROWS), *(tokens or _spots(frame, TOKENS)[:1])]
        gathered, features = self._gathered(value, own, self.call_rows, index)
        return self._arranged(gathered, [*spots, *features], frame, self.packed_rows)

    def unpacked(self, value: ir.Value, layout: Layout) -> ir.Value:
        """A padded position gets the value of its text's first token."""
        index, tokens = self._place, _spots(layout, TOKENS)
        index = self._pairs(index, self._column) if len(tokens) == 2 else index
        gathered, features = self._gathered(value, layout, self.packed_rows, index)
        spots = [*_spots(layout, ROWS), *tokens, *features]
        return self._arranged(gathered, spots, layout, self.call_rows)

    def is_token(self, layout: Layout) -> ir.Value:
        """For each of the call's positions, whether it was packed."""
        spots = [*_spots(layout, ROWS), *_spots(layout, TOKENS)]
        return self._arranged(self._is_token, spots, layout, self.call_rows)

    def of_one_text(self, frame: Layout, keys: int) -> ir.Value:
        """The block-diagonal mask: whether a query and a key belong together.

        An empty place repeats its row's first token. So it stays finite, and nothing attends to it.
        """
        queries = self._reshaped(self._owner, [0, 0, 1])
        is_alike = self._new.add("Equal", queries, self._reshaped(self._texts, [0, 1, -1]))
        tokens = sorted(_spots(frame, TOKENS), key=lambda spot: spot[0] == keys)
        return self._arranged(is_alike, [*_spots(frame, ROWS), *tokens], frame, self.packed_rows)

    def shape(self, layout: Layout, rows: Count, may_infer: bool = False) -> ir.Value:
        """For a Reshape, which `may_infer` one size, that is mostly a constant."""
        counts = {ROWS: rows, TOKENS: self._tokens}
        axes = [[counts[f] if isinstance(f, str) else f for f in axis] for axis in layout]
        known = [math.prod(n for n in axis if isinstance(n, int)) for axis in axes]
        varying = [[n for n in axis if not isinstance(n, int)] for axis in axes]
        if sum(map(bool, varying)) <= may_infer:
            return self._new.integers([-1 if v else n for n, v in zip(known, varying, strict=True)])
        sizes = []
        for number, factors in zip(known, varying, strict=True):
            size, *others = [
                *factors,
                *([self._new.integers([number])] * (number > 1 or not factors)),
            ]
            for other in others:
                size = self._new.add("Mul", size, other)
            sizes.append(size)
        return self._new.add("Concat", *sizes, axis=0)

    def _gathered(
        self, value: ir.Value, layout: Layout, rows: Count, index: ir.Value
    ) -> tuple[ir.Value, list[_Spot]]:
        """It has the axes of the index, and then one for each of the features that are returned."""
        factors = _factors(layout)
        moving = [*_spots(layout, ROWS), *_spots(layout, TOKENS)]
        features = [spot for spot in factors if spot not in moving]
        order = [list(factors).index(spot) for spot in (*moving, *features)]
        if order != sorted(order):
            apart = tuple((factor,) for factor in factors.values())
            value = self._new.add("Reshape", value, self.shape(apart, rows, may_infer=True))
            value = self._new.add("Transpose", value, perm=order)
        table = self._reshaped(value, [-1, *(features_in((factors[spot],)) for spot in features)])
        return self._new.add("Gather", table, index), features

    def _arranged(
        self, value: ir.Value, spots: Sequence[_Spot], frame: Layout, rows: Count
    ) -> ir.Value:
        """A tensor with an axis for each of these factors of `frame`, so that it broadcasts."""
        new, used = self._new, {axis for axis, _ in spots}
        if (order := sorted(range(len(spots)), key=spots.__getitem__)) != sorted(order):
            value = new.add("Transpose", value, perm=order)
        target = tuple(each if axis in used else () for axis, each in enumerate(frame))
        if len(factors := _factors(target)) > len(spots):
            # It must be repeated for what shares an axis with the rows, as the heads may.
            had: list[Axis] = [(f,) if spot in spots else () for spot, f in factors.items()]
            lacking: list[Axis] = [() if spot in spots else (f,) for spot, f in factors.items()]
            value = new.add("Reshape", value, self.shape(tuple(had), rows, may_infer=True))
            value = new.add("Expand", value, self.shape(tuple(lacking), rows))
        if all(len(axis) == 1 for axis in target):
            return value
        return new.add("Reshape", value, self.shape(target, rows, may_infer=True))

    # For each place in the packed rows.

    @cached_property
    def _is_filled(self) -> ir.Value:
        return self._new.add("Greater", self._texts, self._number(0))

    @cached_property
    def _owner(self) -> ir.Value:
        return self._new.add("Where", self._is_filled, self._texts, self._field(self._texts, [0]))

    @cached_property
    def _text(self) -> ir.Value:
        new = self._new
        is_owned = new.add("Cast", new.add("Greater", self._owner, self._number(0)), to=_INT32)
        return new.add("Sub", self._owner, is_owned)

    @cached_property
    def _position(self) -> ir.Value:
        new = self._new
        start = new.add("Gather", self._field(self._spans, 1), self._text)
        offset = new.add("Sub", self._steps, start)
        return self._stored(new.add("Where", self._is_filled, offset, self._number(0)))

    @cached_property
    def _token(self) -> ir.Value:
        return self._stored(self._flat(self._text, self._position))

    # For each position of the call.

    @cached_property
    def _is_token(self) -> ir.Value:
        return self._new.add("Less", self._steps, self._field(self._spans, [2]))

    @cached_property
    def _column(self) -> ir.Value:
        new = self._new
        offset = new.add("Where", self._is_token, self._steps, self._number(0))
        return new.add("Add", self._field(self._spans, [1]), offset)

    @cached_property
    def _place(self) -> ir.Value:
        return self._flat(self._field(self._spans, [0]), self._column)

    @cached_property
    def _width(self) -> ir.Value:
        if isinstance(self._tokens, int):
            return self._number(self._tokens)
        return self._new.add("Cast", self._new.add("Squeeze", self._tokens), to=_INT32)

    @cached_property
    def _steps(self) -> ir.Value:
        if isinstance(self._tokens, int):
            return self._new.constant(np.arange(self._tokens, dtype=np.int32))
        return self._new.add("Range", self._number(0), self._width, self._number(1))

    def _stored(self, index: ir.Value) -> ir.Value:
        """The same numbers, through a running sum of one term, which TensorRT does not fuse.

        It would else compute the whole mask inside the embedding's normalization, at far more cost.
        """
        new, first = self._new, [0]
        total = new.add("CumSum", self._with_axes("Unsqueeze", index, first), self._number(0))
        return self._with_axes("Squeeze", total, first)

    def _with_axes(self, operator: str, value: ir.Value, axes: Sequence[int]) -> ir.Value:
        if self._new.opset < _AXES_AS_INPUT:
            return self._new.add(operator, value, axes=axes)
        return self._new.add(operator, value, self._new.integers(axes))

    def _flat(self, row: ir.Value, column: ir.Value) -> ir.Value:
        return self._new.add("Add", self._new.add("Mul", row, self._width), column)

    def _pairs(self, first: ir.Value, second: ir.Value) -> ir.Value:
        return self._flat(self._reshaped(first, [0, 0, 1]), self._reshaped(second, [0, 1, -1]))

    def _field(self, table: ir.Value, column: int | list[int]) -> ir.Value:
        return self._new.add("Gather", table, self._number(column), axis=1)

    def _size(self, value: ir.Value, axis: int) -> ir.Value:
        return self._new.add("Gather", self._new.add("Shape", value), self._new.integers([axis]))

    def _reshaped(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self._new.add("Reshape", value, self._new.integers(shape))

    def _number(self, value: object) -> ir.Value:
        return self._new.number(value, _INT32)


def _factors(layout: Layout) -> dict[_Spot, Factor]:
    return {(at, place): f for at, axis in enumerate(layout) for place, f in enumerate(axis)}


def _spots(layout: Layout, factor: str) -> list[_Spot]:
    return [spot for spot, each in _factors(layout).items() if each == factor]
