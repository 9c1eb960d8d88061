"""Settling a search's traffic and buckets, once its first engine can say what a call costs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tacticopt.core.errors import BackendError
from tacticopt.core.records.buckets import Axes, Buckets
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.interface import channels_last
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import Array, Shape
from tacticopt.core.records.traffic import MOST_CALLS, Call, Origin, Traffic
from tacticopt.data.resizing import Point, extent_of, points_to_time
from tacticopt.data.shapes.ranges import DynamicDimensions
from tacticopt.data.traffic import spread, tally, thinned, volume
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.tuning.buckets import GRAPH_BYTES, MOST_GRAPHS, Cost, choose_buckets
from tacticopt.tuning.validation.padding_proof import Proof
from tacticopt.tuning.validation.reference import ReferenceOutputs

# A replay takes about this long, with no fewer calls than the first number.
_REPLAY_MS = 150.0
_FEWEST_CALLS = 4
# A shape of the user's sets recurs if it comes twice, and in this share of them.
_RECURRING_SHARE = 0.1
_FEWEST_GRAPHS = 4

# Runs each call on the first engine, and returns their milliseconds. It raises if one fails.
Measure = Callable[[Sequence[Call]], Sequence[float]]


@dataclass(frozen=True)
class TrafficChoice:
    source: BuildInput
    sets: ValidationSets
    reference: ReferenceOutputs

    def settle(self, measure: Measure, with_buckets: bool, memory_bytes: int | None) -> Traffic:
        """`memory_bytes` is what the engine needs without buckets."""
        # Only the timed sets are sure to run: an entry does not keep all others, and resized values
        # may not be valid.
        origin: Origin = "optimum"
        sample = calls = self._sample(points_to_time(self.source.request))
        priced, times_ms = self.priced(measure)
        cost = fitted([volume(each.shapes) for each in priced], times_ms)
        for source, offered in self._samples():
            each_ms = cost(np.array([volume(each.shapes) for each in offered]))
            mean_ms = np.dot([each.weight for each in offered], each_ms)
            chosen = thinned(offered, calls_in_replay(mean_ms), keeps_all=source == "served")
            # Inside a range only a few sizes are known to run, and no trial may fail for that.
            with suppress(BackendError):
                if source != "served":
                    measure(tally([each.shapes for each in chosen]))
                origin, sample, calls = source, offered, list(chosen)
                break
        if not with_buckets:
            return Traffic(origin, tuple(calls))
        proof = self.reference.padding_proof()
        buckets = choose_buckets(
            self._unsized(proof),
            self.source.interface.shapes,
            sample,
            self.whole_range(),
            self._recurring(origin, sample),
            cost,
            most_graphs(self.source.request, memory_bytes),
        )
        return Traffic(origin, tuple(calls), buckets, proof.unpadded)

    def priced(self, measure: Measure) -> tuple[list[Call], Sequence[float]]:
        """A few calls, from small to large, and their milliseconds."""
        with suppress(BackendError):
            return (calls := self._sample(self._checked_points())), measure(calls)
        return (calls := self._sample(points_to_time(self.source.request))), measure(calls)

    def whole_range(self) -> list[Call]:
        request = self.source.request
        return self._sample(self._spread() if request.has_ranges else points_to_time(request))

    def _samples(self) -> Iterator[tuple[Origin, list[Call]]]:
        """The likeliest first. Input sets of one shape are examples, and no sample of calls."""
        if served := self.source.request.served:
            yield "served", [Call(self._moved(each.shapes), each.weight) for each in served]
        if len(own := self._sample(self.sets.own_points)) > 1:
            yield "inputs", own
        yield "range", self.whole_range()
        yield "range", self._sample(self._spread(together=True))

    def _recurring(self, origin: Origin, sample: Sequence[Call]) -> list[Point]:
        count = len(self.sets.own_points) if origin == "inputs" else len(self._spread())
        least = 0 if origin == "served" else max(_RECURRING_SHARE, 1.5 / count)
        heaviest = sorted(sample, key=lambda each: -each.weight)
        return [each.shapes for each in heaviest if each.weight >= least]

    def _spread(self, together: bool = False) -> list[Point]:
        space = DynamicDimensions(self.source.model.inputs, self.source.request.shapes)
        return spread(space, [each.step for each in self.reference.dimensions], together)

    def _checked_points(self) -> list[Point]:
        """The timed shapes and the ends of the range, which the engine has run."""
        sets, ranges = self.sets, self.source.request.shapes
        specs = [spec for spec in self.source.model.inputs if spec.name in ranges]
        own = [pick(sets.own_points, key=volume) for pick in (min, max) if sets.own_points]
        resized = sets.all.select(dict.fromkeys([*sets.timed, *sets.resized]))
        return [*own, *({s.name: extent_of(s, a[s.name]) for s in specs} for a in resized)]

    def _sample(self, points: Sequence[Point]) -> list[Call]:
        return tally([self._moved(point) for point in points])

    def _moved(self, point: Point) -> dict[str, Shape]:
        """In the engine's layout."""
        return {
            name: channels_last(s) if self._is_transposed(name) else s for name, s in point.items()
        }

    def _unsized(self, proof: Proof) -> Buckets:
        shapes = self.source.interface.shapes

        def moved(tensors: Axes) -> Axes:
            orders = {
                name: self._moved({name: tuple(range(len(shapes[name].max)))})[name]
                for name in tensors
            }
            return {name: tuple(map(orders[name].index, axes)) for name, axes in tensors.items()}

        paddings = (
            replace(p, places=moved(p.places), inputs=moved(p.inputs)) for p in proof.paddings
        )
        return Buckets(tuple(paddings), proof.fills, {name: r.max for name, r in shapes.items()})

    def _is_transposed(self, name: str) -> bool:
        types = self.source.request.input_types
        return name in types and types[name].is_transposed


def calls_in_replay(mean_ms: float) -> int:
    return int(np.clip(_REPLAY_MS / mean_ms, _FEWEST_CALLS, MOST_CALLS))


def most_graphs(request: Request, memory_bytes: int | None) -> int:
    """For an engine that needs so much memory without them."""
    limit = request.max_memory
    room = (limit - memory_bytes) // GRAPH_BYTES if limit and memory_bytes else MOST_GRAPHS
    return min(max(room, _FEWEST_GRAPHS), MOST_GRAPHS)


def fitted(volumes: Sequence[int], times_ms: Sequence[float]) -> Cost:
    """A straight line through the smallest call and the largest, which never falls."""
    points = sorted(zip(volumes, times_ms, strict=True))
    (least, least_ms), (most, most_ms) = points[0], points[-1]
    slope = max(0.0, most_ms - least_ms) / max(1, most - least)

    def cost(sizes: Array) -> Array:
        return np.asarray(least_ms + slope * np.maximum(0, sizes - least))

    return cost
