"""Resolving a range for each dynamic dimension, or naming the option that is missing."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tacticopt.core.errors import InputError, suggest
from tacticopt.core.tensors import Arrays, Shape, ShapeRange, TensorSpec, format_shape
from tacticopt.data.shape_grammar import DimsOption, ShapesOption, parse_dims, parse_shapes

# Minimum, optimum and maximum of one dimension.
Sizes = tuple[int, int, int]
# A dimension's key: its name, or its input and axis if it has no name.
Symbol = str | tuple[str, int]

_NOT_A_BATCH = re.compile(r"seq|len|time|token|frame|step|num_|point|voxel|node|edge|height|width")


@dataclass(frozen=True)
class ShapeOptions:
    shapes: ShapesOption = None
    min_shapes: ShapesOption = None
    opt_shapes: ShapesOption = None
    max_shapes: ShapesOption = None
    dims: DimsOption = ()


def resolve_shapes(
    inputs: Sequence[TensorSpec],
    options: ShapeOptions,
    samples: Iterable[Arrays] = (),
    served: Mapping[Symbol, Sizes] | None = None,
) -> tuple[dict[str, ShapeRange], list[str]]:
    """A range for each input that needs one, and notices about what had to be assumed.

    A dimension takes its sizes from the first of: a shape option that names its input, `--dim`,
    another input's option that shares its name, the `served` sizes, the sample inputs, and 1 if it
    is the batch.
    """
    given = given_ranges(inputs, options)
    sizes = {**(served or {}), **given_sizes(inputs, options)}
    notices = []
    unsized = [spec for spec in inputs if spec.is_open and spec.name not in given]
    if from_samples := {s: c for s, c in _sample_sizes(unsized, samples).items() if s not in sizes}:
        notices.append("Open dimensions take their sizes from --inputs.")
        sizes |= from_samples
    if batches := [symbol for symbol in _batch_symbols(inputs) if symbol not in sizes]:
        sizes |= dict.fromkeys(batches, (1, 1, 1))
    if missing := [
        spec for spec in unsized if not sizes.keys() >= set(filter(None, symbols_of(spec)))
    ]:
        raise _open_dimension_error(missing, sizes)

    ranges = {}
    for spec in inputs:
        if spec.holds_shape and sizes.keys() >= set(value_symbols(spec)):
            ranges[spec.name] = ShapeRange(*zip(*map(sizes.get, value_symbols(spec)), strict=True))
        elif spec.holds_shape:
            ranges[spec.name] = _sample_values(spec, samples)
        elif spec.is_open:
            ranges[spec.name] = given.get(spec.name) or _range_from(spec, sizes)
    if batches:
        option = _option_for(unsized, sizes | dict.fromkeys(batches, (8, 8, 8)), batches)
        notices.append(f"The batch size is open, so 1 is used. For another, add: {option}")
    return ranges, notices


def given_sizes(inputs: Sequence[TensorSpec], options: ShapeOptions) -> dict[Symbol, Sizes]:
    given = given_ranges(inputs, options)
    sizes: dict[Symbol, Sizes] = {}
    for spec in inputs:
        if spec.name in given:
            columns = zip(*_corners(given[spec.name]), strict=True)
            own = value_symbols(spec) if spec.holds_shape else symbols_of(spec)
            sizes |= {s: c for s, c in zip(own, columns, strict=True) if s is not None}
    return sizes | _given_dims(inputs, options, sizes)


def value_symbols(spec: TensorSpec) -> list[Symbol]:
    """Return a symbol for each value of a shape tensor, with negative indexes unlike its axes."""
    return [(spec.name, place) for place in range(-_value_count(spec), 0)]


def symbols_of(spec: TensorSpec) -> list[Symbol | None]:
    return [
        None if isinstance(dim, int) else dim or (spec.name, axis)
        for axis, dim in enumerate(spec.dims)
    ]


def _corners(shapes: ShapeRange) -> tuple[Shape, Shape, Shape]:
    return shapes.min, shapes.opt, shapes.max


def given_ranges(inputs: Sequence[TensorSpec], options: ShapeOptions) -> dict[str, ShapeRange]:
    plain, lows, bests, highs = (
        _by_input(parse_shapes(option), inputs)
        for option in (options.shapes, options.min_shapes, options.opt_shapes, options.max_shapes)
    )
    ranges = {}
    for spec in inputs:
        name = spec.name
        if name in plain and bests.setdefault(name, plain[name]) != plain[name]:
            raise InputError(
                f"--shapes and --opt-shapes disagree about {name!r}.",
                "Engines are timed at their optimum shape, so give only one of the two.",
            )
        # An omitted corner copies another, in trtexec's order of preference.
        preferences = (lows, bests, highs), (bests, highs, lows), (highs, bests, lows)
        if any(name in table for table in preferences[0]):
            corners = (next(t[name] for t in tables if name in t) for tables in preferences)
            ranges[name] = ShapeRange(*corners)
            _check_range(spec, ranges[name])
    return ranges


def _by_input(shapes: dict[str, Shape], inputs: Sequence[TensorSpec]) -> dict[str, Shape]:
    """Expand each `*`; an exact name wins."""
    names = [spec.name for spec in inputs]
    expanded: dict[str, Shape] = {}
    for pattern, shape in shapes.items():
        expression = ".*".join(map(re.escape, pattern.split("*")))
        matches = [name for name in names if re.fullmatch(expression, name)]
        if not matches:
            raise InputError(f"The model has no input {pattern!r}.", suggest(pattern, names))
        expanded |= {name: shapes.get(name, shape) for name in matches}
    return expanded


def _check_range(spec: TensorSpec, shapes: ShapeRange) -> None:
    for shape in _corners(shapes):
        if spec.holds_shape:
            fits = len(shape) == _value_count(spec)
            declared = f"holds a shape of {_value_count(spec)} numbers"
        else:
            fits = len(shape) == len(spec.dims) and all(
                size == dim if isinstance(dim, int) else size > 0
                for size, dim in zip(shape, spec.dims, strict=True)
            )
            declared = f"is declared as {format_shape(spec.dims)}"
        if not fits:
            raise InputError(
                f"Input {spec.name!r} {declared}, which {format_shape(shape)} does not fit.",
                "Keep the rank and the fixed sizes, and give open dimensions a size of 1 or more. "
                "To change a fixed size, export the model with that dimension open.",
            )
    if not shapes.contains(shapes.opt):
        low, best, high = map(format_shape, _corners(shapes))
        raise InputError(
            f"The shapes of {spec.name!r} are out of order: min {low}, opt {best}, max {high}.",
            "Every dimension needs min <= opt <= max.",
        )


def _given_dims(
    inputs: Sequence[TensorSpec], options: ShapeOptions, from_shapes: dict[Symbol, Sizes]
) -> dict[Symbol, Sizes]:
    names = list(dict.fromkeys(d for spec in inputs for d in spec.dims if isinstance(d, str)))
    dims: dict[Symbol, Sizes] = {}
    for name, sizes in parse_dims(options.dims).items():
        if name not in names:
            cure = suggest(name, names) if names else "The model names no dimension; use --shapes."
            raise InputError(f"The model has no dimension {name!r}.", cure)
        if from_shapes.get(name, sizes) != sizes:
            raise InputError(f"--dim {name} contradicts a shape option.", "Drop one of the two.")
        dims[name] = sizes
    return dims


def _sample_sizes(specs: Sequence[TensorSpec], samples: Iterable[Arrays]) -> dict[Symbol, Sizes]:
    seen: dict[Symbol, list[int]] = {}
    for arrays in samples if specs else ():
        for spec in specs:
            shape = arrays[spec.name].shape
            if len(shape) != len(spec.dims):
                raise InputError(
                    f"Input {spec.name!r} is declared as {format_shape(spec.dims)}, "
                    f"but --inputs has it as {format_shape(shape)}.",
                    "Save it with every dimension, the batch too.",
                )
            for symbol, size in zip(symbols_of(spec), shape, strict=True):
                if symbol is not None:
                    seen.setdefault(symbol, []).append(size)
    return {symbol: (min(sizes), sizes[0], max(sizes)) for symbol, sizes in seen.items()}


def _sample_values(spec: TensorSpec, samples: Iterable[Arrays]) -> ShapeRange:
    values = [tuple(arrays[spec.name].ravel().tolist()) for arrays in samples]
    if not values:
        example = shlex.quote(f"{spec.name}:{format_shape((8,) * _value_count(spec))}")
        raise InputError(
            f"The values of input {spec.name!r} decide a shape, so they cannot be made up.",
            f"Add this option, with the values that you will pass: --shapes {example}",
        )
    columns = list(zip(*values, strict=False))
    return ShapeRange(tuple(map(min, columns)), values[0], tuple(map(max, columns)))


def _value_count(spec: TensorSpec) -> int:
    return next((dim for dim in spec.dims if isinstance(dim, int)), 1)


def _batch_symbols(inputs: Sequence[TensorSpec]) -> list[Symbol]:
    """Return the dimensions named batch, and the plausible ones that occur only on axis 0."""
    axes: dict[Symbol, set[int]] = {}
    in_multi_axis_input = set()
    for spec in inputs:
        for axis, symbol in enumerate(symbols_of(spec)):
            if symbol is not None:
                axes.setdefault(symbol, set()).add(axis)
                if len(spec.dims) > 1:
                    in_multi_axis_input.add(symbol)
    names = {symbol: symbol.lower() if isinstance(symbol, str) else "" for symbol in axes}
    return [
        symbol
        for symbol, name in names.items()
        if "batch" in name
        or (axes[symbol] == {0} and symbol in in_multi_axis_input and not _NOT_A_BATCH.search(name))
    ]


def _range_from(spec: TensorSpec, sizes: dict[Symbol, Sizes]) -> ShapeRange:
    columns = [
        (dim, dim, dim) if isinstance(dim, int) else sizes[dim or (spec.name, axis)]
        for axis, dim in enumerate(spec.dims)
    ]
    return ShapeRange(*zip(*columns, strict=True))


def _open_dimension_error(specs: Sequence[TensorSpec], sizes: dict[Symbol, Sizes]) -> InputError:
    examples: dict[Symbol, Sizes] = {}
    for spec in specs:
        for axis, symbol in enumerate(symbols_of(spec)):
            if symbol is not None and symbol not in sizes:
                size = 128 if len(spec.dims) != 4 else 3 if axis == 1 else 224
                examples[symbol] = size, size, size
    declared = ", ".join(f"{spec.name!r} is {format_shape(spec.dims)}" for spec in specs)
    return InputError(
        f"The model leaves sizes open that only you can know: {declared}.",
        "Add this, with the sizes that you will run: "
        + _option_for(specs, sizes | examples, list(examples)),
    )


def _option_for(
    specs: Sequence[TensorSpec], sizes: dict[Symbol, Sizes], symbols: Sequence[Symbol]
) -> str:
    """The option that would give these symbols their sizes."""
    if all(isinstance(symbol, str) for symbol in symbols):
        return " ".join("--dim " + shlex.quote(f"{s}={sizes[s][1]}") for s in symbols)
    shapes = (f"{spec.name}:{format_shape(_range_from(spec, sizes).opt)}" for spec in specs)
    return "--shapes " + shlex.quote(",".join(shapes))
