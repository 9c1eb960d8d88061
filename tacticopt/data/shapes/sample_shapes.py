"""The sizes that the user's input sets have, and which set is the typical one."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate

from tacticopt.core.errors import InputError
from tacticopt.core.records.shape_text import Sizes
from tacticopt.core.records.tensors import Arrays, Shape, TensorSpec, format_shape
from tacticopt.data.shapes.dimensions import Symbol, symbols_of

# One set's shape for each input, and for each shape tensor its values.
_Outline = tuple[tuple[Shape, Shape], ...]


class SampleShapes:
    """Reads the sets once, and only when a size is asked for."""

    def __init__(self, inputs: Sequence[TensorSpec], samples: Iterable[Arrays] = ()) -> None:
        self._inputs = [spec for spec in inputs if spec.is_open or spec.holds_shape]
        self._samples = samples
        self._counts: Counter[_Outline] | None = None

    def sizes(self, specs: Sequence[TensorSpec], stated: Collection[Symbol]) -> dict[Symbol, Sizes]:
        """Each open dimension's least, typical and greatest size. `stated` ones pick no set."""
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
