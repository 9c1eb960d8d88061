"""Dimension names that are arithmetic on other names, such as `past + 1` or `s0//2`.

A name is parsed into a tree and the tree is walked. It is never run as code.
"""

import ast
import math
import operator
import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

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
