"""Sizes to advise for open dimensions, the likeliest to run first."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import chain

from tacticopt.data.shapes.dimensions import Symbol, symbols_of
from tacticopt.data.shapes.missing import USUAL_EXTENTS, Guess, OpenSizes
from tacticopt.data.shapes.size_hints import SizeHints

_CACHE_LENGTH = 64
_CACHE_NAME = re.compile(r"(?i)past|cache")
_TOTAL_NAME = re.compile(r"(?i)mask|total")
_COMMON_SIZES = (128, 64, 32, 16, 8, 4, 3, 2, 1, 28, 96, 224, 256, 299, 384, 512, 640, 1024, 16000)
_LARGEST_SCANNED = 1024
_MOST_SCANNED_ALONE = 4


def guesses(open_sizes: OpenSizes, hints: SizeHints) -> Iterator[Guess]:
    """The graph's own suggestion, and then that with some dimensions at every other size."""
    missing = open_sizes.missing
    free = [symbol for symbol in missing if symbol not in hints.fixed]
    spatial = [symbol for symbol in free if symbol in hints.spatial]
    every = [*dict.fromkeys([*missing, *open_sizes.sizes, *open_sizes.formulas])]
    named = _named_like(_CACHE_NAME, open_sizes, every)
    caches = [
        symbol
        for symbol in dict.fromkeys([*hints.caches, *named])
        if symbol not in (*hints.fixed, *hints.spatial, *open_sizes.formulas)
    ]
    others = [symbol for symbol in free if symbol not in (*spatial, *caches)]
    # A decoder's mask covers the cache and the new tokens, whatever its length is named.
    masks = _named_like(_TOTAL_NAME, open_sizes, every) if caches else []
    totals = [symbol for symbol in others if symbol in masks]
    misnamed = [text for text in open_sizes.formulas if text in masks]
    steps = [symbol for symbol in others if symbol not in totals]
    open_caches = [symbol for symbol in caches if symbol in missing]

    first = {symbol: hints.fixed.get(symbol, size) for symbol, size in missing.items()}
    for symbol in spatial:
        usual = USUAL_EXTENTS.get(hints.spatial[symbol], min(USUAL_EXTENTS.values()))
        first[symbol] = math.ceil(usual / hints.stride) * hints.stride
    if caches:
        first |= dict.fromkeys(open_caches, _CACHE_LENGTH) | dict.fromkeys(steps, 1)

    def with_totals(guess: dict[Symbol, int], symbols: Sequence[Symbol]) -> Guess:
        if not symbols:
            return guess
        sizes = {**open_sizes.sizes, **{symbol: (n, n, n) for symbol, n in guess.items()}}
        step = hints.caches.get(caches[0]) or 1
        added = (step,) * 3 if isinstance(step, int) else sizes.get(step, (1, 1, 1))
        low, best, high = map(sum, zip(sizes.get(caches[0], (0, 0, 0)), added, strict=True))
        return {**guess, **dict.fromkeys(symbols, (low, best, high))}

    yield with_totals(first, totals)
    if misnamed:
        yield with_totals(first, [*totals, *misnamed])
    alone = [[symbol] for symbol in missing] if len(missing) <= _MOST_SCANNED_ALONE else []
    groups = [spatial, open_caches, others, free, *alone]
    distinct = [*dict.fromkeys(map(tuple, filter(None, groups)))]
    # A model that was traced on its first step may take only an empty cache.
    for size in dict.fromkeys(chain(_COMMON_SIZES, [0], range(1, _LARGEST_SCANNED))):
        for group in distinct if size else filter(None, [tuple(open_caches)]):
            guess = first | dict.fromkeys(group, size)
            yield with_totals(guess, totals)
            if set(totals) & set(group):
                yield guess


def _named_like(
    pattern: re.Pattern[str], open_sizes: OpenSizes, symbols: Sequence[Symbol]
) -> list[Symbol]:
    """The symbols whose name matches, or that occur only in inputs whose names do."""

    def matches(symbol: Symbol) -> bool:
        owners = [spec.name for spec in open_sizes.inputs if symbol in symbols_of(spec)]
        is_named = isinstance(symbol, str) and pattern.search(symbol)
        return bool(is_named or (owners and all(map(pattern.search, owners))))

    return list(filter(matches, symbols))
