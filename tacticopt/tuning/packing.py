"""What packing makes of a search's traffic: its texts' lengths, their rows, and the buckets."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice

import numpy as np

from tacticopt.core.arrays.packing import places, text_lengths
from tacticopt.core.records.buckets import Buckets, Padding
from tacticopt.core.records.packing import PACKED_ROWS, SPANS, TEXTS, Packing
from tacticopt.core.records.tensors import Shape, TokenMask, accepted_range
from tacticopt.core.records.traffic import Call, Traffic
from tacticopt.data.resizing import Point, points_to_time
from tacticopt.tuning.buckets import choose_buckets
from tacticopt.tuning.traffic import Measure, TrafficChoice, calls_in_replay, fitted

_MOST_SETS = 256
# The work that stays on the call's own rows, such as pooling, beside that on a packed row.
_UNPACKED_WORK = 0.03
# An engine of one shape cannot show it: the share of its time that fewer rows do not save.
_FIXED_COST = 0.2
# Other texts are a little longer or shorter than the sample's: factors on its rows, with weights.
_DRIFT = {0.75: 0.1, 0.87: 0.2, 1.0: 0.4, 1.15: 0.2, 1.3: 0.1}
# Calls unlike the sample may need any share of their rows.
_UNSEEN_SHARES = (0.15, 0.3, 0.45, 0.6, 0.8, 1.0)
_BUCKETS_OF_ROWS_ALONE = 8

_Texts = tuple[Shape, list[int]]


class PackedTraffic:
    def __init__(self, choice: TrafficChoice, mask: TokenMask) -> None:
        self._choice, self._mask = choice, mask
        self._source = source = choice.source
        spec = next(spec for spec in source.model.inputs if spec.name == mask.name)
        self._range = accepted_range(spec, source.request.shapes)

    @cached_property
    def rows_share(self) -> float:
        """Of the input sets: the packed rows, as a share of the texts."""
        rows = sum(_rows(*each) for each in self._texts)
        return rows / max(1, sum(len(lengths) for _, lengths in self._texts))

    def settle(
        self, traffic: Traffic | None, measure: Measure, pads: bool, has_graphs: bool, most: int
    ) -> Traffic:
        """The traffic with its texts' lengths. With `pads`, a call's own sizes get buckets too."""
        priced, times_ms = self._choice.priced(measure)
        if traffic is None:
            count = min(calls_in_replay(times_ms[0]), len(self._texts))
            (point,) = points_to_time(self._source.request)[:1]
            traffic = Traffic("inputs", (Call(dict(point), 1 / count),) * count)
        calls = tuple(self._with_lengths(traffic.calls))
        packing = Packing(self._mask, None, self.rows_share)
        if pads or has_graphs:
            tokens = [math.prod(self._mask_in(each.shapes)) for each in priced]
            if len(set(tokens)) == 1:
                tokens, times_ms = [0, tokens[0]], [_FIXED_COST * times_ms[0], times_ms[0]]
            unsized = self._unsized(traffic.buckets if pads else None, packing)
            buckets = None
            # Twice, since the rows that a call needs depend on how wide its bucket is.
            for _ in range(2):
                buckets = choose_buckets(
                    unsized,
                    self._source.interface.shapes | packing.ranges(self._range),
                    list(self.drifting(calls, buckets)),
                    list(self._unseen()),
                    (),
                    fitted(tokens, times_ms),
                    most if len(unsized.paddings) > 1 else min(most, _BUCKETS_OF_ROWS_ALONE),
                    {TEXTS: 1.0, self._mask.name: _UNPACKED_WORK},
                )
            packing = replace(packing, buckets=buckets and _reachable(buckets))
        return replace(traffic, calls=calls, packing=packing)

    def drifting(self, calls: Sequence[Call], buckets: Buckets | None) -> Iterator[Call]:
        """The packed engine's calls for texts like these, padded in all but the number of rows."""
        for call in calls:
            shapes = call.shapes
            if buckets:
                shapes = buckets.without(TEXTS, SPANS).place(shapes).padded(shapes)
            needed = _rows(self._mask_in(shapes), call.lengths)
            for factor, weight in _DRIFT.items():
                rows = min(round(factor * needed), len(call.lengths))
                yield Call(self._with_rows(shapes, rows), weight * call.weight)

    @cached_property
    def _texts(self) -> list[_Texts]:
        """Of input sets from all over the user's, the fullest last."""
        sets, name = self._choice.sets, self._mask.name
        indexes = np.unique(np.linspace(0, sets.own_count - 1, _MOST_SETS).astype(int))
        masks = (arrays[name] for arrays in sets.all.select(indexes.tolist()))
        texts = [
            (values.shape, text_lengths(values, self._mask, values.shape[1])) for values in masks
        ]
        return sorted(texts, key=lambda each: sum(each[1]))

    def _with_lengths(self, calls: Sequence[Call]) -> Iterator[Call]:
        """Those of the sets with a call's shape, from empty to full, or else others' to scale."""
        shapes = [self._mask_in(each.shapes) for each in calls]
        totals, seen = Counter(shapes), Counter[Shape]()
        shares = [n / shape[1] for shape, lengths in self._texts for n in lengths if shape[1]]
        drawn = cycle(np.random.default_rng(0).permutation(shares or [1.0]).tolist())
        for call, shape in zip(calls, shapes, strict=True):
            if alike := [lengths for own, lengths in self._texts if own == shape]:
                lengths = alike[int((seen[shape] + 0.5) / totals[shape] * len(alike))]
            else:
                lengths = [math.ceil(share * shape[1]) for share in islice(drawn, shape[0])]
            seen[shape] += 1
            yield replace(call, lengths=tuple(lengths))

    def _unsized(self, plain: Buckets | None, packing: Packing) -> Buckets:
        """The paddings that were proved, carried over to the two inputs, and that of the rows."""
        own_axes = {(0,): {SPANS: (0,)}, (1,): {TEXTS: (1,)}, None: {}}
        paddings = [
            replace(each, inputs=each.inputs | own_axes[axes], sizes=each.sizes[-1:])
            for each in (plain.paddings if plain else ())
            # Padding in front would move the tokens from the places that the host gave them.
            if (axes := each.inputs.get(self._mask.name)) in own_axes
            and not (axes and each.is_in_front)
        ]
        rows = {TEXTS: (0,)}
        paddings.append(Padding(PACKED_ROWS, {**rows}, {**rows}, sizes=self._range.max[:1]))
        ranges = self._source.interface.shapes | packing.ranges(self._range)
        largest = {name: each.max for name, each in ranges.items()}
        return Buckets(tuple(paddings), plain.fills if plain else {}, largest)

    def _unseen(self) -> Iterator[Call]:
        for call in self._choice.whole_range():
            for share in _UNSEEN_SHARES:
                rows = math.ceil(share * self._mask_in(call.shapes)[0])
                yield Call(self._with_rows(call.shapes, rows), call.weight / len(_UNSEEN_SHARES))

    def _with_rows(self, shapes: Point, rows: int) -> dict[str, Shape]:
        texts, width = self._mask_in(shapes)
        return {**shapes, TEXTS: (rows, width), SPANS: (texts, 3)}

    def _mask_in(self, shapes: Point) -> Shape:
        return shapes.get(self._mask.name, self._range.opt)


def _reachable(buckets: Buckets) -> Buckets:
    """Less the graphs with more rows than their texts could need."""
    sizes = buckets.sizes[PACKED_ROWS]
    most = {point[SPANS]: sizes[bisect_left(sizes, point[SPANS][0])] for point in buckets.ready}
    return replace(buckets, ready=tuple(p for p in buckets.ready if p[TEXTS][0] <= most[p[SPANS]]))


def _rows(shape: Shape, lengths: Sequence[int]) -> int:
    return len(places(lengths, shape[1])[TEXTS])
