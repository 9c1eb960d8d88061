"""Choosing the sizes that calls are padded to, from the traffic and the cost of a call."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from tacticopt.core.records.buckets import Buckets, Padding, Placement
from tacticopt.core.records.tensors import Array, Shape, ShapeRange
from tacticopt.core.records.traffic import Call
from tacticopt.data.resizing import Point
from tacticopt.data.traffic import key_of

# Each graph adds to the time that `load` takes, on RTX about 50 ms.
MOST_GRAPHS = 32
# What a graph is taken to need of `--max-memory`.
GRAPH_BYTES = 1 << 20
# Another graph must save this share of the mean latency.
_PRICE = 0.002
# Calls unlike the sample will come too, so the whole range has this weight.
_UNSEEN_SHARE = 0.3
# Kernels work on tiles, so in a long range only every so many sizes are candidates.
_TILE, _LONG = 8, 32
_MOST_CANDIDATES = 128

# The milliseconds of calls whose inputs have so many values.
Cost = Callable[[Array], Array]


def choose_buckets(
    unsized: Buckets,
    ranges: dict[str, ShapeRange],
    sample: Sequence[Call],
    unseen: Sequence[Call],
    recurring: Sequence[Point],
    cost: Cost,
    most: int,
    work: Mapping[str, float] | None = None,
) -> Buckets:
    """Rank each dimension's sizes by what they save, and share out the graphs among them.

    With `work`, only those inputs' values count towards the cost, each by its factor.
    """
    paddings, lowest = unsized.paddings, {name: each.min for name, each in ranges.items()}
    model = _Latency(paddings, sample, unseen, cost, work or dict.fromkeys(ranges, 1.0))
    fixed = [set(each.sizes) for each in paddings]
    # A shape that recurs may have a profile of its own, which padding would take it out of.
    for point in recurring:
        own = (each.size_in(point) or each.sizes[-1] for each in paddings)
        more = [sizes | {size} for sizes, size in zip(fixed, own, strict=True)]
        fixed = more if _count(more) <= most else fixed
    ladders = [
        list(model.ladders(index, fixed[index], _candidates(each, each.size_in(lowest) or 0), most))
        for index, each in enumerate(paddings)
    ]
    choices: list[tuple[set[int], ...]] = [()]
    for ladder in ladders:
        longer = ((*chosen, sizes) for chosen in choices for sizes in ladder)
        choices = [each for each in longer if _count(each) <= most]
    best = min(
        choices,
        key=lambda sizes: model.mean_ms(dict(enumerate(sizes))) * (1 + _PRICE * _count(sizes)),
    )
    sized = (replace(p, sizes=tuple(sorted(s))) for p, s in zip(paddings, best, strict=True))
    buckets = replace(unsized, paddings=tuple(sized))
    return replace(buckets, ready=_ready(buckets, lowest, recurring, most))


class _Latency:
    """The mean latency that the traffic would have with given sizes."""

    def __init__(
        self,
        paddings: Sequence[Padding],
        sample: Sequence[Call],
        unseen: Sequence[Call],
        cost: Cost,
        work: Mapping[str, float],
    ) -> None:
        self._paddings, self._cost, self._work = paddings, cost, work
        calls = [each.shapes for each in (*sample, *unseen)]
        self._sizes = [np.array([p.size_in(c) or p.sizes[-1] for c in calls]) for p in paddings]
        self._shapes = {name: np.array([call[name] for call in calls], int) for name in calls[0]}
        seen, others = (np.array([each.weight for each in part]) for part in (sample, unseen))
        seen_ms, others_ms = np.split(self._each_ms({}), [len(sample)])
        # Nobody knows how large the other calls are, so each counts by the share that it loses.
        others *= _UNSEEN_SHARE * np.dot(seen, seen_ms) / others_ms
        self._weights = np.concatenate([(1 - _UNSEEN_SHARE) * seen, others])

    def mean_ms(self, sizes: Mapping[int, set[int]]) -> float:
        """`sizes` goes by the index of a padding. Those that it lacks are not applied."""
        return float(np.dot(self._weights, self._each_ms(sizes)))

    def ladders(
        self, index: int, sizes: set[int], candidates: set[int], most: int
    ) -> Iterator[set[int]]:
        """These sizes, and then again and again with the one more that saves the most."""
        yield sizes
        while len(sizes) < most and (options := [sizes | {s} for s in sorted(candidates - sizes)]):
            best = min(options, key=lambda each: self.mean_ms({index: each}))
            if self.mean_ms({index: best}) * (1 + _PRICE) > self.mean_ms({index: sizes}):
                return
            yield (sizes := best)

    def _each_ms(self, sizes: Mapping[int, set[int]]) -> Array:
        whole = {name: array.copy() for name, array in self._shapes.items()}
        for index, chosen in sizes.items():
            ladder, given = np.array(sorted(chosen)), self._sizes[index]
            for name, axes in self._paddings[index].inputs.items():
                whole[name][:, axes] += (ladder[np.searchsorted(ladder, given)] - given)[:, None]
        values = [self._work.get(name, 0) * each.prod(axis=1) for name, each in whole.items()]
        return self._cost(np.sum(values, axis=0))


def _count(sizes: Sequence[set[int]]) -> int:
    return math.prod(map(len, sizes))


def _candidates(padding: Padding, low: int) -> set[int]:
    """Counted down from the end of the range, which for a cache is one short of a round number."""
    high = padding.sizes[-1]
    if high - low <= _LONG:
        return set(range(max(low, 1), high))
    step = _TILE * math.ceil((high - low) / _TILE / _MOST_CANDIDATES)
    return {size for size in (*range(high, low, -step), 1, 2, 4) if size >= low}


def _ready(
    buckets: Buckets, lowest: dict[str, Shape], recurring: Sequence[Point], most: int
) -> tuple[dict[str, Shape], ...]:
    """Every bucket if all calls land in one, and else those of the shapes that recur."""

    def at(sizes: Sequence[int]) -> dict[str, Shape]:
        pairs = zip(buckets.paddings, sizes, strict=True)
        amounts = [(each, size - (each.size_in(lowest) or 0)) for each, size in pairs]
        return Placement.of(amounts).padded(lowest)

    if at([each.sizes[-1] for each in buckets.paddings]) == buckets.largest:
        return tuple(map(at, product(*(each.sizes for each in buckets.paddings))))
    points = (buckets.place(point).padded(point) for point in recurring)
    return tuple({key_of(point): point for point in points}.values())[:most]
