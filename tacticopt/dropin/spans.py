"""From the shapes of recorded calls to their dimensions, and the sizes that an engine takes."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from tacticopt.core.records.commands import Sizes
from tacticopt.core.records.tensors import Shape
from tacticopt.dropin.decoders import PROMPT, STEP, is_own_cache
from tacticopt.frontends.calls import unique
from tacticopt.store.bundles import Place, Span

BATCH, SEQUENCE, PAST = "batch", "sequence", "past"
# A text may be so many times as long as the longest that was seen, and at least so long.
_HEADROOM = {SEQUENCE: (1.25, 64), PAST: (1.5, 128)}

Shapes = tuple[Shape, ...]
Symbols = Mapping[tuple[int, int], str]


def typical(calls: Mapping[Shapes, int]) -> Shapes:
    """The call of median size."""
    ordered = sorted(calls, key=lambda shapes: (sum(map(math.prod, shapes)), shapes))
    half = sum(calls.values()) / 2
    return next(each for each in ordered if (half := half - calls[each]) < 0)


def spans_seen(
    names: Sequence[str],
    calls: Mapping[Shapes, int],
    stage: str,
    opened: Collection[str],
    symbols: Symbols | None = None,
) -> list[Span]:
    """Axes are one dimension if they grew together in every call.

    A dimension that never changed is left out, unless its name is among the `opened`. With
    `symbols`, those alone say which axes are dimensions.
    """
    usual = typical(calls)
    series = {
        (tensor, axis): tuple(shapes[tensor][axis] for shapes in calls)
        for tensor, shape in enumerate(usual)
        for axis in range(len(shape))
    }
    if stage == PROMPT and "input_ids" in names:
        opened = {*opened, SEQUENCE}
    families: dict[object, list[tuple[int, int]]] = {}
    leaders: dict[str, tuple[int, ...]] = {}
    for place, sizes in series.items():
        name = _name(names, usual, [place])
        is_leading = leaders.setdefault(name, sizes) == sizes
        if symbols is not None:
            if place in symbols:
                # Tokens and their mask may have symbols of their own, and yet only run together.
                first = next(each for each in symbols if symbols[each] == symbols[place])
                families.setdefault((first[1], series[first]), []).append(place)
        elif len(set(sizes)) > 1:
            # A decoder's mask is longer than its cache by the new tokens. Rows have no such offset.
            is_rows = sizes == leaders.get(BATCH)
            growth = tuple(size - sizes[0] for size in sizes)
            families.setdefault((is_rows, growth), []).append(place)
        elif is_leading and name in opened and (name == BATCH or stage != STEP):
            families.setdefault(name, []).append(place)
    spans: list[Span] = []
    for places in families.values():
        base = min(places, key=series.__getitem__)
        sizes, taken = series[base], {each.name for each in spans}
        own = tuple(Place(*place, series[place][0] - sizes[0]) for place in places)
        name = unique(_name(names, usual, places), taken.__contains__)
        spans.append(Span(name, min(sizes), usual[base[0]][base[1]], max(sizes), own))
    return spans


def _name(names: Sequence[str], shapes: Shapes, places: Sequence[tuple[int, int]]) -> str:
    for tensor, axis in places:
        if axis == 2 and is_own_cache(names[tensor]):
            return PAST
    tensor, axis = places[0]
    if len(shapes[tensor]) >= 4 and axis >= len(shapes[tensor]) - 2:
        return "width" if axis == len(shapes[tensor]) - 1 else "height"
    return (BATCH, SEQUENCE)[axis] if axis < 2 else f"{names[tensor]}_{axis}"


def widened(
    spans: Sequence[Span],
    stated: Mapping[str, Sizes],
    runs: Callable[[dict[str, int]], bool],
    is_sparse: bool,
) -> list[Span]:
    """With room for calls that were not seen, as far as the module `runs` at those sizes.

    The calls are sparse if each dimension is known to change, even where they do not show it.
    """
    found = []
    for span in spans:
        if span.name in stated:
            low, best, high = stated[span.name]
        else:
            lowest, highest = _wanted(span, is_sparse)
            low = _limit(span.name, span.low, lowest, runs)
            best, high = span.best, _limit(span.name, span.high, highest, runs)
        found.append(replace(span, low=low, best=best, high=high))
    return found


def _wanted(span: Span, is_sparse: bool) -> tuple[int, int]:
    if span.name == BATCH and not is_sparse:
        return min(1, span.low), _power_of_two(span.high) if span.low < span.high else span.high
    if span.name in _HEADROOM or is_sparse:
        factor, least = _HEADROOM.get(span.name, (2, 0))
        offset = max(place.offset for place in span.places)
        return min(2, span.low), _power_of_two(max(least, factor * (span.high + offset))) - offset
    return span.low, span.high


def _limit(name: str, good: int, wanted: int, runs: Callable[[dict[str, int]], bool]) -> int:
    """The wanted size, or by bisection the model's own limit on the way there."""
    if good == wanted or runs({name: wanted}):
        return wanted
    return furthest(good, wanted, lambda size: runs({name: size}))


def furthest(good: int, bad: int, holds: Callable[[int], bool]) -> int:
    while abs(bad - good) > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good


def _power_of_two(least: float) -> int:
    return 1 << math.ceil(math.log2(max(least, 1)))


def shapes_at(shapes: Shapes, spans: Sequence[Span], sizes: Mapping[str, int]) -> Shapes:
    """These shapes, with some of their dimensions at other sizes."""
    found = list(map(list, shapes))
    for span in spans:
        for place in span.places if span.name in sizes else ():
            found[place.tensor][place.axis] = sizes[span.name] + place.offset
    return tuple(map(tuple, found))


def sizes_in(shapes: Shapes, usual: Shapes, spans: Sequence[Span]) -> dict[str, int] | None:
    """Each dimension's size in a call. None if the call differs from `usual` in another way."""
    firsts = {span.name: span.places[0] for span in spans}
    sizes = {name: shapes[at.tensor][at.axis] - at.offset for name, at in firsts.items()}
    return sizes if shapes_at(usual, spans, sizes) == shapes else None
