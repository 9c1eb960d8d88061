"""A sample of the calls that an engine will get: their shapes, and values to make them with."""

import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from tacticopt.core.arrays.packing import with_lengths
from tacticopt.core.records.packing import SPANS, TEXTS
from tacticopt.core.records.request import Workload
from tacticopt.core.records.tensors import Arrays, Shape, TensorSpec, TokenMask
from tacticopt.core.records.traffic import Call, Replay
from tacticopt.data.resizing import Point, extent_of, set_at
from tacticopt.data.shapes.ranges import DynamicDimensions

_SPREAD = 64
# Input sets are read until so many bytes have gone by, in search of those with a call's shapes.
_MOST_SEARCHED_BYTES = 64 << 20
# From so many values on, the calls share one array.
_LARGE = 1 << 16

Key = tuple[tuple[str, Shape], ...]


def key_of(point: Point) -> Key:
    return tuple(sorted(point.items()))


def volume(point: Point) -> int:
    return sum(map(math.prod, point.values()))


def tally(points: Sequence[Point]) -> list[Call]:
    """Each distinct point, with its share."""
    counts = Counter(map(key_of, points))
    return [Call(dict(key), count / len(points)) for key, count in counts.items()]


def spread(space: DynamicDimensions, steps: Sequence[int], together: bool = False) -> list[Point]:
    """In each dimension, half of the sizes lie evenly below the optimum, and half above it.

    `together` moves all dimensions in step, for those that are tied without a name that says so.
    """
    chance, columns = random.Random(0), []
    shares = (np.arange(_SPREAD) + 0.5) / _SPREAD
    for dimension, step in zip(space.all, steps, strict=True):
        low, best, high = dimension.sizes
        # An optimum at an end says nothing about the middle, and would get half of all calls.
        middle = best if low < best < high and not together else (low + high) / 2
        sizes = np.interp(shares, (0, 0.5, 1), (low - step / 2, middle, high + step / 2))
        column = [low + step * round((size - low) / step) for size in sizes.clip(low, high)]
        columns.append(column if together else chance.sample(column, _SPREAD))
    return [space.point(position) for position in zip(*columns, strict=True)]


def thinned(sample: Sequence[Call], count: int, keeps_all: bool = False) -> tuple[Call, ...]:
    """About so many calls in mixed order, which have the sample's spread of sizes."""
    if keeps_all:
        repeats = [(each, max(1, round(each.weight * count))) for each in sample]
        calls = [Call(each.shapes, each.weight / n) for each, n in repeats for _ in range(n)]
    else:
        ordered = sorted(sample, key=lambda each: volume(each.shapes))
        reached = np.cumsum([each.weight for each in ordered])
        places = np.searchsorted(reached, (np.arange(count) + 0.5) / count * reached[-1])
        calls = [Call(ordered[place].shapes, 1 / count) for place in places]
    return tuple(random.Random(0).sample(calls, len(calls)))


def call_in_bucket(bucket: Point) -> Call:
    """A call of these very shapes. For a packed engine, its texts fill about so many rows."""
    shapes = {name: shape for name, shape in bucket.items() if name not in (TEXTS, SPANS)}
    if TEXTS not in bucket:
        return Call(shapes, 0)
    (rows, width), texts = bucket[TEXTS], bucket[SPANS][0]
    return Call(shapes, 0, tuple(width if text < rows - 1 else 1 for text in range(texts)))


def replay_of(
    calls: Sequence[Call],
    specs: Sequence[TensorSpec],
    timed: Workload,
    others: Iterable[Arrays],
    mask: TokenMask | None = None,
) -> Replay:
    """A call gets an input set that has its shapes, or else the first timed set, resized.

    The `mask` in that set is then given the lengths of the call's texts.
    """
    points = {key_of(each.shapes): each.shapes for each in calls}
    ranged = [spec for spec in specs if spec.name in calls[0].shapes]
    found: dict[Key, Arrays] = {}
    for arrays in chain((arrays for arrays, _ in timed), _first(others)):
        key = key_of({spec.name: extent_of(spec, arrays[spec.name]) for spec in ranged})
        if key in points:
            found.setdefault(key, arrays)
    missing = {key: point for key, point in points.items() if key not in found}
    found |= zip(missing, _resized(timed[0][0], list(missing.values()), specs), strict=True)

    def inputs_of(call: Call) -> Arrays:
        arrays = found[key_of(call.shapes)]
        if not (mask and call.lengths):
            return arrays
        return arrays | {mask.name: with_lengths(arrays[mask.name], mask, call.lengths)}

    return Replay([(inputs_of(each), each.weight) for each in calls])


def _first(sets: Iterable[Arrays]) -> Iterator[Arrays]:
    size = 0
    for arrays in sets:
        yield arrays
        if (size := size + sum(array.nbytes for array in arrays.values())) > _MOST_SEARCHED_BYTES:
            return


def _resized(
    like: Arrays, points: Sequence[Point], specs: Sequence[TensorSpec]
) -> Iterator[Arrays]:
    pools: Arrays = {}
    for spec in specs:
        shapes = [point[spec.name] for point in points if spec.name in point]
        is_signal = np.dtype(spec.dtype).kind in "fu" and not spec.holds_shape
        if is_signal and math.prod(largest := max(shapes, key=math.prod, default=())) >= _LARGE:
            pools[spec.name] = set_at({spec.name: largest}, specs, like)[spec.name].ravel()
    lengths = [spec.name for spec in specs if _describes_others(spec)]
    for point in points:
        arrays = set_at({name: s for name, s in point.items() if name not in pools}, specs, like)
        for name, pool in pools.items():
            arrays[name] = pool[: math.prod(point[name])].reshape(point[name])
        made_up = set_at(point, specs, None) if lengths else {}
        yield arrays | {name: made_up[name] for name in lengths}


def _describes_others(spec: TensorSpec) -> bool:
    """A length that was valid for one shape may not be for another."""
    is_count = spec.dtype in ("int32", "int64") and not (spec.table_rows or spec.holds_shape)
    if spec.role and spec.role.kind == "length":
        return True
    return is_count and spec.is_one_per_sample and "len" in spec.name.lower()
