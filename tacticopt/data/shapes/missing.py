"""The dynamic dimensions that a request leaves unsized, and the option that would size them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tacticopt.core.errors import InputError
from tacticopt.core.records.commands import Sizes, dim_options, shape_options
from tacticopt.core.records.tensors import ShapeRange, TensorSpec, format_shape
from tacticopt.data.shapes.dimensions import (
    Formula,
    Symbol,
    formulas_of,
    range_from,
    symbols_of,
    with_results,
)

# A size for each missing dimension, or a range where it must follow one that was given.
Guess = Mapping[Symbol, int | Sizes]

_USUAL_LENGTH = 128
_USUAL_SHAPE_VALUE = 8
_COLOURS = 3
_MOST_LISTED = 4
# By the number of spatial axes: a signal, a picture and a volume.
USUAL_EXTENTS = {1: 1024, 2: 224, 3: 32}


@dataclass(frozen=True)
class MissingSizes:
    inputs: Sequence[TensorSpec]
    # The inputs that a shape option names.
    given: Mapping[str, ShapeRange]
    sizes: Mapping[Symbol, Sizes]

    @cached_property
    def formulas(self) -> dict[str, Formula]:
        return formulas_of(self.inputs)

    @cached_property
    def unsized(self) -> list[TensorSpec]:
        return [s for s in self.inputs if set(filter(None, symbols_of(s))) - self.sizes.keys()]

    @cached_property
    def missing(self) -> dict[Symbol, int]:
        """Each dimension to ask for, with the size that its input's declaration suggests."""
        usual: dict[Symbol, int] = {}
        for spec in self.unsized:
            for axis, symbol in enumerate(symbols_of(spec)):
                if symbol is not None and symbol not in self.sizes:
                    formula = self.formulas.get(symbol) if isinstance(symbol, str) else None
                    for each in formula.names if formula else (symbol,):
                        usual.setdefault(each, _usual_size(spec, axis))
        return {symbol: size for symbol, size in usual.items() if symbol not in self.sizes}

    def completed(self, guess: Guess) -> dict[Symbol, Sizes]:
        guessed = {s: (n, n, n) if isinstance(n, int) else n for s, n in guess.items()}
        return with_results(self.formulas, {**self.sizes, **guessed})

    def ranges(self, guess: Guess) -> dict[str, ShapeRange]:
        sizes = self.completed(guess)
        return {
            spec.name: self.given.get(spec.name) or range_from(spec, sizes)
            for spec in self.inputs
            if spec.is_dynamic or spec.holds_shape
        }

    def option(self, guess: Guess) -> str:
        if all(isinstance(symbol, str) for symbol in guess):
            sizes = self.completed(guess)
            return dim_options({str(symbol): sizes[symbol] for symbol in guess})
        return shape_options(self.ranges(guess))

    def error(self, guess: Guess, remark: str = "") -> "MissingSizesError":
        if each := [f"{s.name!r} is {format_shape(s.dims)}" for s in self.unsized if s.is_dynamic]:
            rest = len(each) - _MOST_LISTED
            declared = ", ".join(each[:_MOST_LISTED]) + (f", and {rest} more" if rest > 0 else "")
            cause = f"The model leaves sizes open that only you can know: {declared}."
            cure = "Add this, with the sizes that you will run: "
        else:
            name = self.unsized[0].name
            cause = f"The values of input {name!r} decide a shape, so they cannot be made up."
            cure = "Give --inputs, or add this option, with the values that you will pass: "
        error = MissingSizesError(f"{cause} {remark}".strip(), cure + self.option(guess))
        error.missing_sizes = self
        return error


class MissingSizesError(InputError):
    """Its advice comes from the declarations alone. A caller that has the graph can improve it."""

    missing_sizes: MissingSizes


def _usual_size(spec: TensorSpec, axis: int) -> int:
    if spec.holds_shape:
        return _USUAL_SHAPE_VALUE
    if len(spec.dims) not in (4, 5):
        return _USUAL_LENGTH
    has_channels_last = isinstance(spec.dims[-1], int) and not isinstance(spec.dims[1], int)
    return _COLOURS if axis == 1 and not has_channels_last else USUAL_EXTENTS[len(spec.dims) - 2]
