"""A model's dynamic dimensions, and the sizes that follow from others, such as `past + 1`."""

import ast
import math
import operator
import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import product
from typing import Any

from tacticopt.core.errors import InputError
from tacticopt.core.records.commands import Sizes
from tacticopt.core.records.tensors import ShapeRange, TensorSpec

# Paddle's names hold dots, and a name may be one of Python's keywords.
_NAME = re.compile(r"(?<![\w.])[^\W\d][\w.]*(?![\w.(])")
# `batch-size` and `n/a` are more often labels than arithmetic.
_LABEL = re.compile(r"[\w.]+(?:[-/][\w.]+)+")
_LONGEST_NAME = 200
_LARGEST_SIZE = 1 << 31
_LARGEST_EXPONENT = 8
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
# As SymPy and PyTorch print them, in lower case.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("floor", "floortoint"), math.floor),
    **dict.fromkeys(("ceil", "ceiling", "ceiltoint"), math.ceil),
    **dict.fromkeys(("int", "trunctoint"), math.trunc),
    **dict.fromkeys(("mod", "pythonmod"), operator.mod),
    **dict.fromkeys(("inttruediv", "floattruediv"), operator.truediv),
    "tofloat": operator.pos,
    "floordiv": operator.floordiv,
    "ceildiv": lambda top, bottom: math.ceil(top / bottom),
    "abs": abs,
    "max": max,
    "min": min,
}

# A dimension's key: its name, or its input and axis if it has no name.
Symbol = str | tuple[str, int]

_MOST_NAMES = 8


# Dimension names that are arithmetic on other names, such as `past + 1` or `s0//2`. A name is
# parsed into a tree and the tree is walked. It is never run as code.


@dataclass(frozen=True)
class Formula:
    names: tuple[str, ...]
    _tree: ast.expr

    def size(self, sizes: Mapping[str, int]) -> int | None:
        """The result, rounded down, or None where there is none, as on dividing by zero."""
        try:
            values = {f"_{at}": Fraction(sizes[name]) for at, name in enumerate(self.names)}
            return math.floor(_value(self._tree, values))
        except (ArithmeticError, TypeError):
            return None

    def solve(self, name: str, result: int, others: Mapping[str, int]) -> int | None:
        """The size of `name` that gives `result`, if the formula rises and only one size does."""

        def result_at(size: int) -> int:
            return -1 if (found := self.size({**others, name: size})) is None else found

        size = bisect_left(range(_LARGEST_SIZE), result, key=result_at)
        return size if result_at(size) == result != result_at(size + 1) else None


def parse_formula(text: str, declared: Collection[str]) -> Formula | None:
    """Return None for a plain name. `declared` holds the names of the model's dimensions."""
    names = tuple(dict.fromkeys(_NAME.findall(text)))
    is_label = _LABEL.fullmatch(text) and not set(names) <= set(declared)
    if not names or names == (text,) or is_label or len(text) > _LONGEST_NAME:
        return None
    if not text.isprintable() or "#" in text or re.search(r"\d[^\W\d]", _NAME.sub("", text)):
        return None
    try:
        spelled = _NAME.sub(lambda match: f"_{names.index(match[0])}", text.strip())
        tree = ast.parse(spelled, mode="eval").body
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return None
    return Formula(names, tree) if _is_arithmetic(tree) else None


def _is_arithmetic(node: ast.expr) -> bool:
    match node:
        case ast.Name() | ast.Constant(int() | float()):
            return True
        case ast.UnaryOp(sign, operand):
            return type(sign) in _OPERATORS and _is_arithmetic(operand)
        case ast.BinOp(left, sign, right):
            return type(sign) in _OPERATORS and _is_arithmetic(left) and _is_arithmetic(right)
        case ast.Call(ast.Name(function), arguments, []):
            return function.lower() in _FUNCTIONS and all(map(_is_arithmetic, arguments))
    return False


def _value(node: ast.expr, values: Mapping[str, Fraction]) -> Fraction:
    match node:
        case ast.Name(name):
            return values[name]
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(sign, operand):
            return Fraction(_OPERATORS[type(sign)](_value(operand, values)))
        case ast.BinOp(left, sign, right):
            first, second = _value(left, values), _value(right, values)
            if isinstance(sign, ast.Pow) and (
                abs(second) > _LARGEST_EXPONENT
                or max(map(abs, first.as_integer_ratio())) > _LARGEST_SIZE
            ):
                raise OverflowError
            return Fraction(_OPERATORS[type(sign)](first, second))
        case ast.Call(ast.Name(function), arguments):
            return Fraction(_FUNCTIONS[function.lower()](*(_value(a, values) for a in arguments)))
    raise TypeError(node)


def value_count(spec: TensorSpec) -> int:
    return next((dim for dim in spec.dims if isinstance(dim, int)), 1)


def symbols_of(spec: TensorSpec) -> list[Symbol | None]:
    """A symbol for each dynamic axis, or each value of a shape tensor, with negative indexes."""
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
