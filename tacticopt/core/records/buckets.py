"""Shape buckets: the few sizes that a call is padded to, each of which keeps a CUDA graph."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tacticopt.core.records.tensors import Shape

# For each tensor, the axes that have a dimension.
Axes = dict[str, tuple[int, ...]]
# For each padded axis of a tensor, in order: the axis, and the entries added before and after.
Margins = tuple[tuple[int, int, int], ...]


@dataclass(frozen=True)
class Padding:
    """How one dynamic dimension is padded, in a way that the reference has shown to be harmless."""

    name: str
    # The inputs' axes that have the dimension's own size.
    places: Axes
    # All axes that grow with it, such as a mask's that is one longer than a cache.
    inputs: Axes
    outputs: Axes = field(default_factory=dict)
    # A decoder's cache is padded in front, so that it still ends where the new token begins.
    is_in_front: bool = False
    # The inputs that hide the padding, with the axis along which they do.
    masks: dict[str, int] = field(default_factory=dict)
    # Ascending. The last is the end of the range.
    sizes: tuple[int, ...] = ()

    def size_in(self, shapes: Mapping[str, Shape]) -> int | None:
        """None where the inputs disagree, as when one of them is broadcast."""
        sizes = {shapes[name][axis] for name, axes in self.places.items() for axis in axes}
        return sizes.pop() if len(sizes) == 1 else None

    def shortfall(self, shapes: Mapping[str, Shape]) -> int:
        """The number of entries that bring a call up to its bucket."""
        size = self.size_in(shapes)
        if size is None or size > self.sizes[-1]:
            return 0
        return self.sizes[bisect_left(self.sizes, size)] - size


class Placement(NamedTuple):
    """Where a call's tensors lie within those of its bucket. Unpadded ones are left out."""

    inputs: dict[str, Margins]
    outputs: dict[str, Margins]

    @classmethod
    def of(cls, amounts: Iterable[tuple[Padding, int]]) -> "Placement":
        padded = [(padding, amount) for padding, amount in amounts if amount]
        return cls(
            _margins((each.inputs, each.is_in_front, amount) for each, amount in padded),
            _margins((each.outputs, each.is_in_front, amount) for each, amount in padded),
        )

    def padded(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        return {name: grown(shape, self.inputs.get(name, ())) for name, shape in shapes.items()}


UNPADDED = Placement({}, {})


@dataclass(frozen=True)
class Buckets:
    """In the engine's layout. With no padded dimension, shapes that recur still keep graphs."""

    paddings: tuple[Padding, ...] = ()
    # The value in the padding of each input, where that is not zero.
    fills: dict[str, int] = field(default_factory=dict)
    # The end of the range, for each input that has one.
    largest: dict[str, Shape] = field(default_factory=dict)
    # The shapes whose graphs are captured when the engine is loaded.
    ready: tuple[dict[str, Shape], ...] = ()

    @property
    def sizes(self) -> dict[str, tuple[int, ...]]:
        return {each.name: each.sizes for each in self.paddings}

    def without(self, *inputs: str) -> "Buckets":
        """For padding the other inputs alone."""

        def others(tensors: dict[str, Shape]) -> dict[str, Shape]:
            return {name: each for name, each in tensors.items() if name not in inputs}

        kept = (replace(p, inputs=others(p.inputs)) for p in self.paddings if others(p.places))
        return Buckets(tuple(kept), self.fills, others(self.largest))

    def place(self, shapes: Mapping[str, Shape]) -> Placement:
        placement = Placement.of((each, each.shortfall(shapes)) for each in self.paddings)
        padded = placement.padded(shapes)
        ends = (zip(padded[name], self.largest[name], strict=True) for name in placement.inputs)
        return placement if all(size <= end for each in ends for size, end in each) else UNPADDED


def grown(shape: Shape, margins: Margins, sign: int = 1) -> Shape:
    """The shape with its margins, or for a `sign` of -1 without them."""
    if not margins:
        return shape
    sizes = list(shape)
    for axis, before, after in margins:
        sizes[axis] += sign * (before + after)
    return tuple(sizes)


def _margins(amounts: Iterable[tuple[Axes, bool, int]]) -> dict[str, Margins]:
    found: dict[str, dict[int, list[int]]] = {}
    for tensors, is_in_front, amount in amounts:
        for name, axes in tensors.items():
            for axis in axes:
                found.setdefault(name, {}).setdefault(axis, [0, 0])[not is_in_front] += amount
    return {
        name: tuple((axis, before, after) for axis, (before, after) in sorted(axes.items()))
        for name, axes in found.items()
    }
