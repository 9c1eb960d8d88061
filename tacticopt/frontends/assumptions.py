"""The conditions on sizes under which a trace was made. The conversion to ONNX drops them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from tacticopt.core.records.tensors import Shape

# An input's name, and an axis.
Place = tuple[str, int]


@dataclass(frozen=True)
class Assumption:
    """A SymPy condition on sizes that held in the trace, such as the side that a branch took."""

    condition: Any
    places: Mapping[Any, Place]

    @property
    def numbers(self) -> set[int]:
        return {abs(int(each)) for each in self.condition.atoms() if each.is_Integer}

    def holds(self, shapes: Mapping[str, Shape]) -> bool:
        sizes = {symbol: shapes[name][axis] for symbol, (name, axis) in self.places.items()}
        with suppress(ArithmeticError, AssertionError, TypeError):
            return bool(self.condition.xreplace(sizes))
        return False


def is_open(size: Any) -> bool:
    return isinstance(size, torch.SymInt)


def conditions_of(size: Any) -> list[Any]:
    """All that the trace of this size has noted, but for bounds on one symbol."""
    known = size.node.shape_env
    deferred = (each for some in known.deferred_runtime_asserts.values() for each in some)
    return [each.expr for each in (*known.guards, *deferred)]


def assumptions_of(program: Any, sizes: Mapping[Place, Any]) -> list[Assumption]:
    """`sizes` are those of the dynamic axes in the exported program."""
    places, conditions = {}, []
    with suppress(AttributeError):
        for place, size in sizes.items():
            # A condition may name a symbol that was later found to equal another, or a number.
            own = size.node._expr if is_open(size) and size.node._expr.is_Symbol else sympy.Dummy()
            now = size.node.expr if is_open(size) else size
            places[own] = place
            conditions += [sympy.Eq(own, now), *(conditions_of(size) if is_open(size) else ())]
            if held := program.range_constraints.get(now):
                ends = ((sympy.Ge, held.lower), (sympy.Le, held.upper))
                conditions += [relation(own, end) for relation, end in ends if end.is_Integer]
    return [
        Assumption(condition, {symbol: places[symbol] for symbol in condition.free_symbols})
        for condition in dict.fromkeys(conditions)
        if condition.free_symbols and condition.free_symbols <= places.keys()
    ]
