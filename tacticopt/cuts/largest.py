"""The part of a model that has the most work and none of the refused nodes.

The refused nodes divide the graph into stretches, none of which leaves itself and comes back. The
busiest is then trimmed at both ends, where little work buys a cut through fewer tensors.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import onnx_ir as ir

from tacticopt.backends.layer_costs import multiplications
from tacticopt.core.records.tensors import Shape
from tacticopt.cuts.wiring import Wiring

# The share of the work that one tensor fewer is worth. Each input brings sizes of its own.
_AN_INPUT, _AN_OUTPUT = 5e-3, 1e-4
# A number that crosses may be a size, whose value an engine must know ahead.
_AWKWARD = 10
# An element that crosses is copied, which takes as long as many multiplications.
_AN_ELEMENT = 100
_DECIDING = ("ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "TopK")
# The share of the work that is given up to leave out the last so many of those.
_FOR_DECISIONS, _MOST_DECISIONS = 0.01, 100


@dataclass(frozen=True)
class Choice:
    starts: tuple[str, ...]
    ends: tuple[str, ...]
    share: float
    # Why its trial build failed, if it did.
    failure: str = ""


class Survey:
    def __init__(
        self, wiring: Wiring, shapes: Mapping[str, Shape], floats: Collection[str]
    ) -> None:
        """`shapes` has those that are known, at the sizes that the search is for."""
        self._wiring, self._shapes, self._floats = wiring, shapes, floats
        for value in (*wiring.graph.inputs, *(v for node in wiring.nodes for v in node.outputs)):
            if value.name and value.name in shapes:
                value.shape = ir.Shape(shapes[value.name])
        self._work = {
            place: sum(map(multiplications, wiring.within(place)))
            + sum(map(self._elements, wiring.makes[place]))
            for place in wiring.needed_for(wiring.outputs)
            if not wiring.varying.isdisjoint(wiring.makes[place])
        }

    def largest(
        self, refused: Collection[int], starts: Sequence[str], ends: Sequence[str], may_begin: bool
    ) -> Choice | None:
        """Within the part from `starts` to `ends`. Unless it `may_begin` later, it starts there."""
        wiring = self._wiring
        goals = ends or wiring.outputs
        places = [p for p in wiring.needed_for(goals, starts) if p in self._work]
        stretches = self._stretches(places, refused)[: None if may_begin else 1]
        nodes = max(stretches, key=lambda each: sum(map(self._work.__getitem__, each)))
        total = sum(self._work.values()) or 1
        readers = defaultdict(list)
        for place in places:
            for name in wiring.reads[place]:
                readers[name].append(place)
        if not {*goals} <= {name for place in nodes for name in wiring.makes[place]}:
            nodes = self._before_decisions(nodes, total)
        nodes = self._trimmed(nodes, readers, goals, total, at_start=False)
        if may_begin and self._entering(nodes) - {*starts}:
            nodes = self._trimmed(nodes, readers, goals, total, at_start=True)
        inside = set(nodes)
        made = (name for place in nodes for name in wiring.makes[place])
        leaving = tuple(n for n in made if n in goals or not inside.issuperset(readers[n]))
        if not leaving:
            return None
        is_to_the_end = not ends and {*leaving} == {*goals}
        share = sum(map(self._work.__getitem__, nodes)) / total
        return Choice(tuple(sorted(self._entering(nodes))), () if is_to_the_end else leaving, share)

    def _stretches(self, places: Sequence[int], refused: Collection[int]) -> list[list[int]]:
        """Stretch k can run after the refused nodes of less depth than k, and before the rest."""
        wiring, first = self._wiring, dict[int, int]()
        makers = {
            place: [wiring.makers[n] for n in wiring.reads[place] if n in wiring.makers]
            for place in places
        }
        for place in places:
            depths = (first[each] + (each in refused) for each in makers[place] if each in first)
            first[place] = max(depths, default=0)
        deepest = max(first.values(), default=0)
        last = dict.fromkeys(places, deepest)
        for place in reversed(places):
            for each in filter(last.__contains__, makers[place]):
                last[each] = min(last[each], first[place] if place in refused else last[place])
        stretches: list[list[int]] = [[] for _ in range(deepest + 1)]
        for place in (each for each in places if each not in refused):
            for depth in range(first[place], last[place] + 1):
                stretches[depth].append(place)
        return stretches

    def _before_decisions(self, nodes: list[int], total: int) -> list[int]:
        """Rounding turns a near-tie, so an engine that ends in choices would be held to FP32."""
        wiring, by_values = self._wiring, self._wiring.by_values()
        deciding = [
            place
            for place in nodes
            if wiring.nodes[place].op_type in _DECIDING
            and any(name in by_values and name in self._floats for name in wiring.reads[place])
        ]
        kept = nodes
        for place in reversed(deciding[-_MOST_DECISIONS:]):
            later = wiring.made_from([place])
            fewer = [each for each in kept if later.isdisjoint(wiring.makes[each])]
            if sum(self._work[each] for each in {*nodes} - {*fewer}) <= _FOR_DECISIONS * total:
                kept = fewer
        return kept

    def _entering(self, nodes: Collection[int]) -> set[str]:
        wiring = self._wiring
        read = {name for place in nodes for name in wiring.reads[place]} & wiring.varying
        return read - {*wiring.inputs, *(name for place in nodes for name in wiring.makes[place])}

    def _trimmed(
        self,
        nodes: list[int],
        readers: Mapping[str, Sequence[int]],
        goals: Collection[str],
        total: int,
        at_start: bool,
    ) -> list[int]:
        """Drop nodes from one end, for the least cost in work lost and tensors that cross."""
        wiring, count = self._wiring, len(nodes)
        index = {place: at for at, place in enumerate(nodes)}
        # What changes in the cost as the boundary moves to just before each node.
        steps = [0.0] * (count + 2)
        for at, place in enumerate(nodes):
            steps[at + 1] += self._work[place] / total * (1 if at_start else -1)
        made = {name: index[place] for place in nodes for name in wiring.makes[place]}
        if at_start:
            made |= dict.fromkeys(sorted(self._entering(nodes)), -1)
        for name, at in made.items():
            own = readers.get(name, ())
            inner = [index[place] for place in own if place in index]
            leaves = name in goals or len(inner) < len(own)
            until = count if leaves and not at_start else max(inner, default=at)
            cost = _AN_INPUT if at_start else _AN_OUTPUT
            cost *= 1 if name in self._floats and self._elements(name) != 1 else _AWKWARD
            cost += min(_AN_INPUT, _AN_ELEMENT * self._elements(name) / total)
            if at_start or name not in goals:
                steps[at + 1] += cost
                steps[until + 1] -= cost
        # Of equal costs the one that keeps more, whatever the sums' rounding.
        costs = [round(each, 12) for each in accumulate(steps)]
        if at_start:
            return nodes[min(range(count), key=costs.__getitem__, default=0) :]
        return nodes[: min(range(count, 0, -1), key=costs.__getitem__, default=0)]

    def _elements(self, name: str) -> int:
        return math.prod(self._shapes.get(name, (0,)))
