"""A model's open dimensions, and the sizes that follow from one another."""

from collections.abc import Mapping, Sequence
from itertools import product

from tacticopt.core.errors import InputError
from tacticopt.core.records.shape_text import Sizes
from tacticopt.core.records.tensors import ShapeRange, TensorSpec
from tacticopt.data.shapes.dim_formulas import Formula, parse_formula

# A dimension's key: its name, or its input and axis if it has no name.
Symbol = str | tuple[str, int]

_MOST_NAMES = 8


def value_count(spec: TensorSpec) -> int:
    return next((dim for dim in spec.dims if isinstance(dim, int)), 1)


def symbols_of(spec: TensorSpec) -> list[Symbol | None]:
    """A symbol for each open axis, or for each value of a shape tensor, with negative indexes."""
    if spec.holds_shape:
        return [(spec.name, place) for place in range(-value_count(spec), 0)]
    return [
        None if isinstance(dim, int) else dim or (spec.name, axis)
        for axis, dim in enumerate(spec.dims)
    ]


def range_from(spec: TensorSpec, sizes: Mapping[Symbol, Sizes]) -> ShapeRange:
    columns = [
        sizes[symbol] if symbol else (spec.dims[axis],) * 3
        for axis, symbol in enumerate(symbols_of(spec))
    ]
    return ShapeRange(*zip(*columns, strict=True))


def dimension_names(inputs: Sequence[TensorSpec]) -> list[str]:
    """The declared names, and those that occur only inside a formula, like `n` in `2*n`."""
    inner = [name for formula in formulas_of(inputs).values() for name in formula.names]
    return list(dict.fromkeys([*_declared_names(inputs), *inner]))


def formulas_of(inputs: Sequence[TensorSpec]) -> dict[str, Formula]:
    names = _declared_names(inputs)
    parsed = {name: parse_formula(name, names) for name in names}
    return {n: each for n, each in parsed.items() if each and len(each.names) <= _MOST_NAMES}


def with_results(
    formulas: Mapping[str, Formula], sizes: Mapping[Symbol, Sizes]
) -> dict[Symbol, Sizes]:
    """Add each formula whose names all have sizes. A size that is there already is kept."""
    found = dict(sizes)
    for text, formula in formulas.items():
        if text not in sizes and all(name in sizes for name in formula.names):
            found[text] = _result(text, formula, sizes)
    return found


def with_solutions(
    formulas: Mapping[str, Formula], sizes: Mapping[Symbol, Sizes]
) -> dict[Symbol, Sizes]:
    """Like `with_results`, and also backwards: a size for `past + 1` gives one for `past`."""
    found = with_results(formulas, sizes)
    for text, formula in formulas.items():
        unknown = [name for name in formula.names if name not in found]
        if text not in found or len(unknown) != 1:
            continue
        known = [name for name in formula.names if name in found]
        low, best, high = (
            formula.solve(unknown[0], result, {name: found[name][corner] for name in known})
            for corner, result in enumerate(found[text])
        )
        if low is not None and best is not None and high is not None and low <= best <= high:
            return with_solutions(formulas, found | {unknown[0]: (low, best, high)})
    return found


def _declared_names(inputs: Sequence[TensorSpec]) -> list[str]:
    return list(dict.fromkeys(dim for spec in inputs for dim in spec.dims if isinstance(dim, str)))


def _result(text: str, formula: Formula, sizes: Mapping[Symbol, Sizes]) -> Sizes:
    optimum = {name: sizes[name][1] for name in formula.names}
    if (best := formula.size(optimum)) is None or best < 0:
        where = ", ".join(f"{name}={size}" for name, size in optimum.items())
        raise InputError(
            f"The dimension {text!r} is {'undefined' if best is None else best} at {where}.",
            "Change those sizes, or give this dimension its own with --dim.",
        )
    # Every mix of corners, since a difference is smallest where one of its names is largest.
    mixes = product(*(set(sizes[name]) for name in formula.names))
    results = (formula.size(dict(zip(formula.names, mix, strict=True))) for mix in mixes)
    valid = [max(0, size) for size in results if size is not None]
    return min(valid), best, max(valid)
