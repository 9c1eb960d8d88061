"""The error of inner tensors, and where along a graph it jumps."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tacticopt.core.records.tensors import Array, Arrays

# An additive mask puts a value below this, and a narrow type clamps it to another such value.
_MASKED = -9000.0
_JUMP = 3.0


def tensor_error(reference: Array, found: Array) -> float:
    """Relative L2, without what the reference has masked or not finite. A new NaN is infinite."""
    if reference.shape != found.shape:
        return math.inf
    if reference.dtype.kind != "f":
        return float(np.mean(reference != found)) if reference.size else 0.0
    with np.errstate(all="ignore"):
        if not (reference.min(initial=0) > _MASKED and reference.max(initial=0) < math.inf):
            counts = np.isfinite(reference) & ~((reference <= _MASKED) & (found <= _MASKED))
            reference, found = reference[counts], found[counts]
        noise, energy = _norm(np.subtract(found, reference, dtype=np.float32)), _norm(reference)
        error = noise / (energy or 1.0)
    return error if math.isfinite(error) else math.inf


def tensor_errors(reference: Iterable[Arrays], found: Iterable[Arrays]) -> dict[str, float]:
    """For each tensor that both sides have, its error on the set where that is largest."""
    errors: dict[str, float] = {}
    for expected, own in zip(reference, found, strict=True):
        for name in (each for each in expected if each in own):
            errors[name] = max(errors.get(name, 0.0), tensor_error(expected[name], own[name]))
    return errors


def outputs_error(reference: Arrays, found: Arrays) -> float:
    """That of the worst tensor."""
    return max(tensor_errors([reference], [found]).values(), default=0.0)


def _norm(array: Array) -> float:
    flat = array.reshape(-1)
    return math.sqrt(np.einsum("i,i->", flat, flat, dtype=np.float64, casting="same_kind"))


class ErrorFlow:
    def __init__(self, errors: Mapping[str, float], sources: Mapping[str, Sequence[str]]) -> None:
        """`sources` has the tensors in the graph's order, each with those that it is made from."""
        self.errors = errors
        self.incoming = {
            name: max((errors[each] for each in own), default=0.0) for name, own in sources.items()
        }
        # The error that lasts all the way to an end. A tensor near zero has a large relative
        # error, which is gone in the next sum.
        self._lasting: dict[str, float] = {}
        onward: dict[str, float] = {}
        for name in reversed(list(sources)):
            self._lasting[name] = lasting = min(errors[name], onward.get(name, math.inf))
            for source in sources[name]:
                onward[source] = max(onward.get(source, 0.0), lasting)

    def jumps(self, tolerance: float, rounding: float) -> list[str]:
        """The tensors far worse than their sources and than `rounding`, that spoil what follows."""
        least = min(tolerance, max(self._lasting.values(), default=0.0)) / 2
        return [
            name
            for name, before in self.incoming.items()
            if self.errors[name] > _JUMP * max(before, rounding)
            and self._lasting[name] > max(least, before)
        ]

    def largest_steps(self, share: float) -> list[str]:
        """The fewest tensors that add this share of an error that creeps up."""
        # Independent errors add up as squares.
        steps = {
            name: min(self._lasting[name], 1.0) ** 2 - min(before, 1.0) ** 2
            for name, before in self.incoming.items()
        }
        rest, chosen = share * sum(step for step in steps.values() if step > 0), []
        for name in sorted(steps, key=lambda each: -steps[each]):
            if rest > 0 and steps[name] > 0:
                rest -= steps[name]
                chosen.append(name)
        return chosen
