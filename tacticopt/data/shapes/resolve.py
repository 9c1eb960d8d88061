"""A range for each dynamic dimension, from the options and the inputs, or the missing option."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from tacticopt.core.errors import InputError, suggest
from tacticopt.core.records.commands import Sizes, range_options, spell_sizes
from tacticopt.core.records.tensors import (
    Arrays,
    Shape,
    ShapeRange,
    TensorSpec,
    accepted_range,
    format_shape,
)
from tacticopt.data.shapes.dimensions import (
    Formula,
    Symbol,
    dimension_names,
    formulas_of,
    symbols_of,
    value_count,
    with_results,
    with_solutions,
)
from tacticopt.data.shapes.grammar import DimsOption, ShapesOption, parse_dims, parse_shapes
from tacticopt.data.shapes.missing import MissingSizes

# One set's shape for each input, and for each shape tensor its values.
_Outline = tuple[tuple[Shape, Shape], ...]

FROM_INPUTS = "Open dimensions take their sizes from --inputs."

_NOT_A_BATCH = re.compile(r"seq|len|time|token|frame|step|num_|point|voxel|node|edge|height|width")


class SampleShapes:
    """Reads the sets once, and only when a size is asked for."""

    def __init__(self, inputs: Sequence[TensorSpec], samples: Iterable[Arrays] = ()) -> None:
        self._inputs = [spec for spec in inputs if spec.is_dynamic or spec.holds_shape]
        self._samples = samples
        self._counts: Counter[_Outline] | None = None

    def sizes(self, specs: Sequence[TensorSpec], stated: Collection[Symbol]) -> dict[Symbol, Sizes]:
        """Each dynamic dimension's least, typical and greatest size. `stated` ones pick no set."""
        rows: list[tuple[list[tuple[Symbol, int]], int, int]] = []
        for outline, count in self._read().items() if specs else ():
            pairs, volume = [], 0
            for spec, (shape, values) in zip(self._inputs, outline, strict=True):
                if spec in specs:
                    axes = list(zip(symbols_of(spec), _extent(spec, shape, values), strict=False))
                    pairs += [(symbol, size) for symbol, size in axes if symbol is not None]
                    volume += math.prod(size for symbol, size in axes if symbol not in stated)
            rows.append((pairs, volume, count))
        if not rows:
            return {}
        # The optimum is one whole set's, so sizes that depend on one another stay consistent.
        optimum = dict(reversed(_typical(rows, stated)))
        seen: dict[Symbol, list[int]] = {}
        for symbol, size in (pair for pairs, _, _ in rows for pair in pairs):
            seen.setdefault(symbol, []).append(size)
        return {s: (min(all_), optimum.get(s, all_[0]), max(all_)) for s, all_ in seen.items()}

    def _read(self) -> Counter[_Outline]:
        if self._counts is None:
            self._counts = Counter(map(self._outline, self._samples))
        return self._counts

    def _outline(self, arrays: Arrays) -> _Outline:
        own = ((spec, arrays[spec.name]) for spec in self._inputs)
        return tuple((a.shape, tuple(a.ravel().tolist()) if s.holds_shape else ()) for s, a in own)


def _extent(spec: TensorSpec, shape: Shape, values: Shape) -> Shape:
    if spec.holds_shape:
        return values
    if len(shape) != len(spec.dims):
        raise InputError(
            f"Input {spec.name!r} is declared as {format_shape(spec.dims)}, "
            f"but --inputs has it as {format_shape(shape)}.",
            "Save it with every dimension, the batch too.",
        )
    return shape


def _typical(
    rows: Sequence[tuple[list[tuple[Symbol, int]], int, int]], stated: Collection[Symbol]
) -> list[tuple[Symbol, int]]:
    """The set of median size. Among equals it is the commonest shape, and then the largest."""
    counts: Counter[tuple[int, Shape]] = Counter()
    examples = {}
    for pairs, volume, count in rows:
        key = volume, tuple(size for symbol, size in pairs if symbol not in stated)
        counts[key] += count
        examples[key] = pairs
    ordered = sorted(counts)
    totals = list(accumulate(counts[key] for key in ordered))
    middles = {
        next(key[0] for key, total in zip(ordered, totals, strict=True) if total > place)
        for place in ((totals[-1] - 1) // 2, totals[-1] // 2)
    }
    return examples[max((k for k in ordered if k[0] in middles), key=lambda k: (counts[k], k))]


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
    samples: Iterable[Arrays] | SampleShapes = (),
    served: Mapping[Symbol, Sizes] | None = None,
) -> tuple[dict[str, ShapeRange], list[str]]:
    """A range for each input that needs one, and notices about what had to be assumed.

    A dimension takes its sizes from the first of: a shape option that names its input, `--dim`,
    another input's option that shares its name, the `served` sizes, its name's arithmetic on any
    of those, the sample inputs, and 1 if it is the batch. The samples' optimum is the typical set.
    """
    given, formulas = given_ranges(inputs, options), formulas_of(inputs)
    stated = {**(served or {}), **given_sizes(inputs, options)}
    sizes = dict(stated)
    notices = []
    unsized = [spec for spec in inputs if spec.is_dynamic and spec.name not in given]
    seen = samples if isinstance(samples, SampleShapes) else SampleShapes(inputs, samples)
    sampled = seen.sizes([spec for spec in unsized if not spec.holds_shape], stated)
    # A formula that reads a stated size follows that size, unless the samples disprove its name.
    following = {
        text
        for text, formula in formulas.items()
        if stated.keys() & set(formula.names) and not _is_disproved(text, formula, sampled)
    }
    from_samples = {s: c for s, c in sampled.items() if s not in (*stated, *following)}
    sizes |= from_samples
    sizes = with_solutions(formulas, sampled | with_results(formulas, sizes))
    for spec in inputs:
        if spec.holds_shape and not sizes.keys() >= set(symbols_of(spec)):
            sizes = seen.sizes([spec], stated) | sizes
    known = MissingSizes(inputs, given, sizes)
    batches = [symbol for symbol in _batch_symbols(inputs) if symbol in known.missing]
    assumed = with_results(formulas, sizes | dict.fromkeys(batches, (1, 1, 1)))
    if (rest := MissingSizes(inputs, given, assumed)).missing:
        raise rest.error(rest.missing)

    ranges = rest.ranges({})
    _check_not_empty(inputs, ranges)
    if from_samples:
        notices.append(_sampled_notice(inputs, ranges, from_samples))
    for text in formulas:
        if text not in stated and text not in from_samples:
            notices.append(
                f"The dimension {text!r} is worked out as {spell_sizes(assumed[text])}. "
                "If its name is wrong, size it with --dim."
            )
    if batches:
        option = known.option(dict.fromkeys(batches, 8))
        notices.append(f"The batch size is open, so 1 is used. For another, add: {option}")
    return ranges, notices


def _sampled_notice(
    inputs: Sequence[TensorSpec], ranges: dict[str, ShapeRange], sampled: Mapping[Symbol, Sizes]
) -> str:
    has_range = any(low != high for low, _, high in sampled.values())
    typical = " The optimum, where engines are timed, is the typical set's." if has_range else ""
    return (
        f"{FROM_INPUTS}{typical} The engine will refuse other sizes. To widen the range, add "
        f"these options with your own minimum and maximum: {range_options(inputs, ranges)}"
    )


def point_within(
    inputs: Sequence[TensorSpec], options: ShapeOptions, ranges: Mapping[str, ShapeRange]
) -> dict[str, Shape]:
    """One shape for each input of an engine: as the options say, and otherwise its optimum."""
    stated, formulas = given_sizes(inputs, options), formulas_of(inputs)
    tuned = {
        symbol: (size, size, size)
        for spec in inputs
        if spec.name in ranges
        for symbol, size in zip(symbols_of(spec), ranges[spec.name].opt, strict=False)
        if symbol
    }
    # A formula follows the sizes that were given, unless it did not hold for the engine either.
    following = {
        text
        for text, formula in formulas.items()
        if not _is_disproved(text, formula, tuned) and stated.keys() & {text, *formula.names}
    }
    solved = with_solutions({text: formulas[text] for text in following}, stated)
    rest = {symbol: sizes for symbol, sizes in tuned.items() if symbol not in following}
    sizes = tuned | with_results(formulas, rest | solved)
    resolved = MissingSizes(inputs, given_ranges(inputs, options), sizes).ranges({})
    return {name: each.opt for name, each in resolved.items()}


def given_sizes(inputs: Sequence[TensorSpec], options: ShapeOptions) -> dict[Symbol, Sizes]:
    given = given_ranges(inputs, options)
    sizes: dict[Symbol, Sizes] = {}
    for spec in inputs:
        if spec.name in given:
            columns = zip(*_corners(given[spec.name]), strict=True)
            sizes |= {s: c for s, c in zip(symbols_of(spec), columns, strict=True) if s}
    return sizes | _given_dims(inputs, options, sizes)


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


def matching_inputs(pattern: str, inputs: Sequence[TensorSpec]) -> list[str]:
    expression = ".*".join(map(re.escape, pattern.split("*")))
    return [spec.name for spec in inputs if re.fullmatch(expression, spec.name)]


def _by_input(shapes: dict[str, Shape], inputs: Sequence[TensorSpec]) -> dict[str, Shape]:
    """Expand each `*`; an exact name wins."""
    names = [spec.name for spec in inputs]
    expanded: dict[str, Shape] = {}
    for pattern, shape in shapes.items():
        if not (matches := matching_inputs(pattern, inputs)):
            raise InputError(f"The model has no input {pattern!r}.", suggest(pattern, names))
        expanded |= {name: shapes.get(name, shape) for name in matches}
    return expanded


def _check_range(spec: TensorSpec, shapes: ShapeRange) -> None:
    for shape in _corners(shapes):
        if spec.holds_shape:
            fits = len(shape) == value_count(spec)
            declared = f"holds a shape of {value_count(spec)} numbers"
        else:
            fits = len(shape) == len(spec.dims) and all(
                size == dim if isinstance(dim, int) else size >= 0
                for size, dim in zip(shape, spec.dims, strict=True)
            )
            declared = f"is declared as {format_shape(spec.dims)}"
        if not fits:
            raise InputError(
                f"Input {spec.name!r} {declared}, which {format_shape(shape)} does not fit.",
                "Keep the rank and the fixed sizes, and give open dimensions a size of 0 or more. "
                "To change a fixed size, export the model with that dimension open.",
            )
    if not shapes.contains(shapes.opt):
        low, best, high = map(format_shape, _corners(shapes))
        raise InputError(
            f"The shapes of {spec.name!r} are out of order: min {low}, opt {best}, max {high}.",
            "Every dimension needs min <= opt <= max.",
        )


def _check_not_empty(inputs: Sequence[TensorSpec], ranges: dict[str, ShapeRange]) -> None:
    if all(0 in accepted_range(spec, ranges).opt for spec in inputs):
        raise InputError(
            "Every input is empty at the optimum shapes, so there is nothing to time.",
            "Keep 0 as a minimum, and give an optimum of 1 or more, like --dim batch=0:8:32.",
        )


def _given_dims(
    inputs: Sequence[TensorSpec], options: ShapeOptions, from_shapes: dict[Symbol, Sizes]
) -> dict[Symbol, Sizes]:
    names = dimension_names(inputs)
    dims: dict[Symbol, Sizes] = {}
    for name, sizes in parse_dims(options.dims).items():
        if name not in names:
            cure = suggest(name, names) if names else "The model names no dimension; use --shapes."
            raise InputError(f"The model has no dimension {name!r}.", cure)
        if from_shapes.get(name, sizes) != sizes:
            raise InputError(f"--dim {name} contradicts a shape option.", "Drop one of the two.")
        dims[name] = sizes
    return dims


def _is_disproved(text: str, formula: Formula, sampled: Mapping[Symbol, Sizes]) -> bool:
    """Whether the typical sample breaks the formula, as several new tokens break `past + 1`."""
    if not sampled.keys() >= {text, *formula.names}:
        return False
    return formula.size({name: sampled[name][1] for name in formula.names}) != sampled[text][1]


def _batch_symbols(inputs: Sequence[TensorSpec]) -> list[Symbol]:
    """Return the dimensions named batch, and the plausible ones that occur only on axis 0."""
    axes: dict[Symbol, set[int]] = {}
    in_multi_axis_input = set()
    formulas = formulas_of(inputs)
    for spec in (each for each in inputs if each.is_dynamic):
        for axis, symbol in enumerate(symbols_of(spec)):
            if symbol is not None:
                axes.setdefault(symbol, set()).add(axis)
                if len(spec.dims) > 1:
                    in_multi_axis_input.add(symbol)
    # A name that occurs only in formulas, like `batch` in `2*batch`, lies on their axes.
    for text, formula in formulas.items():
        for name in formula.names:
            axes.setdefault(name, axes[text])
            if text in in_multi_axis_input and len(formula.names) == 1:
                in_multi_axis_input.add(name)
    names = {symbol: symbol.lower() if isinstance(symbol, str) else "" for symbol in axes}
    return [
        symbol
        for symbol, name in names.items()
        if "batch" in name
        or (axes[symbol] == {0} and symbol in in_multi_axis_input and not _NOT_A_BATCH.search(name))
    ]
