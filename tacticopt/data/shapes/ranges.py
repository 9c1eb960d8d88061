"""A request's ranges as a few dimensions, each of which has one size in all of its places."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tacticopt.core.records.commands import Sizes
from tacticopt.core.records.tensors import Arrays, Shape, ShapeRange, TensorSpec
from tacticopt.data.resizing import Point, extent_of
from tacticopt.data.shapes.dimensions import Formula, formulas_of, symbols_of, with_results

# A size for each dimension, in their order.
Position = tuple[int, ...]


@dataclass
class DynamicDimension:
    name: str
    sizes: Sizes
    # Each input's name with an axis, or for a shape tensor with the index of a value.
    places: list[tuple[str, int]] = field(default_factory=list)


class DynamicDimensions:
    """Axes are one dimension if they have one range, and one name or one place in two inputs.

    Exporters often name each input's batch and sequence anew, or not at all.
    """

    def __init__(self, specs: Sequence[TensorSpec], ranges: Mapping[str, ShapeRange]) -> None:
        self._specs, self._ranges = [spec for spec in specs if spec.name in ranges], ranges
        self.all: list[DynamicDimension] = []
        # The axes whose range was worked out from their name, like `past + 1`.
        self._following: dict[tuple[str, int], Formula] = {}
        axes = [
            (symbol, (spec.name, axis), (low, best, high))
            for spec in self._specs
            for each in [ranges[spec.name]]
            for axis, (symbol, low, best, high) in enumerate(
                zip(symbols_of(spec), each.min, each.opt, each.max, strict=True)
            )
            if symbol is not None
        ]
        formulas = formulas_of(specs)
        plain = {symbol: sizes for symbol, _, sizes in axes if symbol not in formulas}
        results = with_results(formulas, plain)
        self._named: dict[object, int] = {}
        for symbol, place, sizes in axes:
            if isinstance(symbol, str) and symbol in formulas and results.get(symbol) == sizes:
                self._following[place] = formulas[symbol]
                continue
            label = symbol if isinstance(symbol, str) else f"axis {place[1]} of {place[0]!r}"
            index = self._index_for(DynamicDimension(label, sizes), place, self._named.get(symbol))
            self.all[index].places.append(place)
            self._named[symbol] = index
        self.low, self.best, self.high = (
            tuple(each.sizes[corner] for each in self.all) for corner in range(3)
        )

    def point(self, position: Position) -> dict[str, Shape]:
        shapes = {spec.name: list(self._ranges[spec.name].opt) for spec in self._specs}
        for dimension, size in zip(self.all, position, strict=True):
            for name, axis in dimension.places:
                shapes[name][axis] = size
        for (name, axis), formula in self._following.items():
            sizes = {each: position[self._named[each]] for each in formula.names}
            shapes[name][axis] = max(0, formula.size(sizes) or 0)
        return {name: tuple(shape) for name, shape in shapes.items()}

    def position(self, point: Point) -> Position:
        return tuple(point[name][axis] for name, axis in (each.places[0] for each in self.all))

    def position_of(self, arrays: Arrays) -> Position:
        return self.position({s.name: extent_of(s, arrays[s.name]) for s in self._specs})

    def ranges(self, *corners: Position) -> dict[str, ShapeRange]:
        low, best, high = map(self.point, corners)
        return {name: ShapeRange(low[name], best[name], high[name]) for name in best}

    def _index_for(self, new: DynamicDimension, place: tuple[str, int], named: int | None) -> int:
        alike = [index for index, each in enumerate(self.all) if each.sizes == new.sizes]
        if named in alike:
            return named
        for index in alike:
            axes = dict(self.all[index].places)
            if place[0] not in axes and place[1] in axes.values():
                return index
        self.all.append(new)
        return len(self.all) - 1


def moved(position: Position, indexes: Sequence[int], by: int) -> Position:
    return tuple(size + by * (index in indexes) for index, size in enumerate(position))
