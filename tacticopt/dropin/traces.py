"""What the export's trace tells of batches that are too large for an engine.

The search tries no size beyond the range. But a module may branch on a larger one, or keep only its
first rows, and then its pieces would not give what the whole does.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from tacticopt.dropin.spans import furthest
from tacticopt.frontends.assumptions import conditions_of
from tacticopt.store.bundles import Span

_MOST_ROWS = 1 << 24
# So many sizes beyond the range are tried in turn, for a condition like `size % 5`.
_NEAR = 64


class Trace:
    def __init__(self, given: Sequence[Any]) -> None:
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        self._shapes, self._mode = [each.shape for each in given], get_proxy_mode()

    def most_rows(self, rows: Span, spans: Sequence[Span]) -> int:
        """The largest batch up to which the module treats all sizes as it did the traced one."""
        own = self._symbols(rows)
        if not (own and self._mode):
            return rows.high
        first = rows.places[0]
        size = self._shapes[first.tensor][first.axis]
        known, conditions = size.node.shape_env, {*conditions_of(size), *self._bends()}
        # A plain bound only narrows a symbol's range.
        most = int(min(_MOST_ROWS, *(known.var_to_range[s].upper - by for s, by in own.items())))
        for end in ("low", "high"):
            others = {
                symbol: max(2, getattr(span, end)) + offset
                for span in spans
                if span is not rows
                for symbol, offset in self._symbols(span).items()
            }
            for condition in conditions:
                if condition.free_symbols & own.keys():
                    most = _last_held(condition, others, own, rows.high, most)
        return most

    def _symbols(self, span: Span) -> dict[Any, int]:
        """Each with its offset."""
        sizes = ((self._shapes[at.tensor][at.axis], at.offset) for at in span.places)
        return {size.node._expr: offset for size, offset in sizes if isinstance(size, torch.SymInt)}

    def _bends(self) -> Iterator[Any]:
        """A slice or a `max` makes no condition, but a formula in which two sizes change places."""
        values = (node.meta.get("val") for node in self._mode.tracer.graph.nodes)
        sizes = (size for value in values for size in getattr(value, "shape", [value]))
        formulas = {size.node.expr for size in sizes if isinstance(size, torch.SymInt)}
        for bend in {each for formula in formulas for each in _extremes(formula)}:
            numbers = [each for each in bend.args if each.is_number and each > 2]
            yield from (each <= n for n in numbers for each in bend.args if not each.is_number)


def _extremes(formula: Any) -> Iterator[Any]:
    if type(formula).__name__ in ("Min", "Max"):
        yield formula
    for each in formula.args:
        yield from _extremes(each)


def _last_held(
    condition: Any, others: dict[Any, int], own: dict[Any, int], good: int, most: int
) -> int:
    def holds(size: int) -> bool:
        try:
            return bool(condition.xreplace(others | {s: size + by for s, by in own.items()}))
        except (ArithmeticError, AssertionError, TypeError):
            return False

    numbers = (abs(int(each)) for each in condition.atoms() if each.is_Integer)
    sizes = {*numbers, *range(good, good + _NEAR), most}
    bad = next((n for n in sorted(sizes) if good < n <= most and not holds(n)), None)
    return most if bad is None else furthest(good, bad, holds)


_traces: ContextVar[list[Trace]] = ContextVar("traces")


@contextmanager
def tracing() -> Iterator[list[Trace]]:
    """Collects the traces of a search, which spares one of our own."""
    token = _traces.set(found := list[Trace]())
    try:
        yield found
    finally:
        _traces.reset(token)


def note_trace(given: Sequence[Any]) -> None:
    _traces.get([]).append(Trace(given))
