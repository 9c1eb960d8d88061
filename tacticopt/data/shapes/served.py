"""`--serve`: the shapes that an application runs, and how often."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from tacticopt.core.errors import InputError
from tacticopt.core.records.commands import Sizes
from tacticopt.core.records.request import Served
from tacticopt.core.records.tensors import Shape, ShapeRange, TensorSpec, format_shape
from tacticopt.data.shapes.dimensions import Symbol, formulas_of, symbols_of, with_solutions
from tacticopt.data.shapes.grammar import ShapeSyntaxError
from tacticopt.data.shapes.resolve import ShapeOptions, given_sizes

ServeOption = Iterable[str] | Mapping[str, float]

_EXAMPLE = "Write it like batch=8@30, or image:8x3x224x224@30, once for each shape."


class ShapeMix:
    def __init__(self, option: ServeOption, inputs: Sequence[TensorSpec]) -> None:
        self._inputs = inputs
        if isinstance(option, Mapping):
            option = [f"{spec}@{weight}" for spec, weight in option.items()]
        self._points = [self._read(t) for t in ([option] if isinstance(option, str) else option)]

    @property
    def span(self) -> dict[Symbol, Sizes]:
        """Each dimension's minimum, weighted median and maximum size."""
        seen: dict[Symbol, list[tuple[int, float]]] = defaultdict(list)
        for sizes, weight in self._points:
            for symbol, size in sizes.items():
                seen[symbol].append((size, weight))
        return {
            symbol: (min(pairs)[0], _median(sorted(pairs)), max(pairs)[0])
            for symbol, pairs in seen.items()
        }

    def within(self, ranges: dict[str, ShapeRange]) -> tuple[Served, ...]:
        """Return the served shapes in canonical form. Unspecified dimensions get the optimum."""
        specs = [spec for spec in self._inputs if spec.name in ranges]
        weights: dict[tuple[Shape, ...], float] = defaultdict(float)
        for stated, weight in self._points:
            sizes = self._following(stated, ranges) | stated
            weights[tuple(_shape(spec, sizes, ranges[spec.name]) for spec in specs)] += weight
        total = sum(weights.values())
        return tuple(
            Served(
                {spec.name: shape for spec, shape in zip(specs, shapes, strict=True)},
                float(f"{weights[shapes] / total:.4g}"),
            )
            for shapes in sorted(weights, key=lambda shapes: (sum(map(math.prod, shapes)), shapes))
        )

    def _following(
        self, stated: Mapping[Symbol, int], ranges: dict[str, ShapeRange]
    ) -> dict[Symbol, int]:
        """The sizes that formulas tie to one served shape's, like `past + 1` to `past`."""
        formulas = formulas_of(self._inputs)
        whole = {
            symbol: sizes
            for spec in self._inputs
            if (each := ranges.get(spec.name))
            for symbol, *sizes in zip(symbols_of(spec), each.min, each.opt, each.max, strict=True)
            if symbol
        }
        point = {symbol: (size, size, size) for symbol, size in stated.items()}
        # A dimension of one size stays at it, whatever its name says.
        single = {s: (low, low, low) for s, (low, _, high) in whole.items() if low == high}
        point = with_solutions(formulas, single | point)
        optimum = {s: (best,) * 3 for s, (_, best, _) in whole.items() if s not in formulas}
        results = with_solutions(formulas, optimum | point)
        return {
            symbol: size
            for symbol, (size, _, _) in results.items()
            if symbol in whole and whole[symbol][0] <= size <= whole[symbol][2]
        }

    def _read(self, text: str) -> tuple[dict[Symbol, int], float]:
        if not any(each.is_dynamic or each.holds_shape for each in self._inputs):
            raise InputError(
                "--serve has nothing to choose: every shape of this model is fixed.",
                "Leave it out, or export the model with open dimensions.",
            )
        spec, weight = text, 1.0
        # A name may contain `@` too, but then a shape follows it.
        if "@" in text and not {":", "="} & set(tail := text.rpartition("@")[2]):
            spec, weight = text.rpartition("@")[0], math.nan
            with suppress(ValueError):
                weight = float(tail.strip().removesuffix("%"))
        if not 0 < weight < math.inf:
            raise InputError(f"The weight in --serve {text!r} is not above zero.", _EXAMPLE)
        are_dims = "=" in spec and not any(f"{each.name}:" in spec for each in self._inputs)
        try:
            options = ShapeOptions(dims=[spec]) if are_dims else ShapeOptions(spec)
            sizes = given_sizes(self._inputs, options)
        except InputError as error:
            cure = _EXAMPLE if isinstance(error, ShapeSyntaxError) else error.cure
            raise InputError(f"--serve: {error.cause.removeprefix('--dim ')}", cure) from error
        if not sizes:
            raise InputError(
                f"--serve {text!r} sizes no open dimension.",
                _EXAMPLE,
            )
        if any(low != high for low, _, high in sizes.values()):
            raise InputError(f"--serve {text!r} gives a range, not one size.", _EXAMPLE)
        return {symbol: size for symbol, (size, _, _) in sizes.items()}, weight


def _median(pairs: Sequence[tuple[int, float]]) -> int:
    left = sum(weight for _, weight in pairs) / 2
    for size, weight in pairs[:-1]:
        if (left := left - weight) <= 0:
            return size
    return pairs[-1][0]


def _shape(spec: TensorSpec, sizes: Mapping[Symbol, int], accepted: ShapeRange) -> Shape:
    shape = tuple(
        size if symbol is None else sizes.get(symbol, size)
        for symbol, size in zip(symbols_of(spec), accepted.opt, strict=True)
    )
    if not accepted.contains(shape):
        raise InputError(
            f"--serve has {spec.name!r} at {format_shape(shape)}, "
            f"but the other shape options allow only {accepted}.",
            "Widen them, or leave them out: the range then spans the served shapes.",
        )
    return shape
