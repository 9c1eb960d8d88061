"""Each knob's effect, from matched pairs of builds that differ only in that knob.

A search has too few trials for a fitted model of importance, and picks trials by earlier results.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from tacticopt.core.records.knobs import CUDA_GRAPH, UNSET, Value, without_unset
from tacticopt.core.records.record import GRAPH, PLAIN
from tacticopt.core.records.timing import Estimate, Verdict
from tacticopt.core.serial import digest
from tacticopt.measure.statistics import estimate, verdict
from tacticopt.report.html.builds import Build, Twins, twins_of

FEWEST_PAIRS = 3


@dataclass(frozen=True)
class Effect:
    knob: str
    old: Value
    new: Value
    # The speed-up of the new value over the old, in each pair of different engines.
    ratios: tuple[float, ...]
    # Pairs in which both values gave the same engine.
    identical: int = 0
    # Pairs in which only the old value passed.
    spoiled: int = 0

    @property
    def pairs(self) -> int:
        return len(self.ratios) + self.identical

    @property
    def speedup(self) -> Estimate:
        return estimate([*self.ratios, *[1.0] * self.identical])

    @property
    def verdict(self) -> Verdict | None:
        """None where the pairs are too few to say."""
        return verdict(self.speedup) if self.ratios and self.pairs >= FEWEST_PAIRS else None


@dataclass(frozen=True)
class Knobs:
    # The largest first.
    effects: tuple[Effect, ...]
    # Varied, but never alone between two timed builds.
    unmatched: tuple[str, ...]
    unvaried: tuple[str, ...]


def knobs_of(builds: Sequence[Build]) -> Knobs:
    names = list(dict.fromkeys(knob for build in builds for knob in build.trial.settings))
    twins = twins_of(builds)
    effects = [*_of_the_graph(builds), *(e for knob in names for e in _effects(knob, twins))]
    effects.sort(key=lambda effect: -max(ratio := effect.speedup.value, 1 / ratio))
    varied = [k for k in names if len({b.trial.settings.get(k, UNSET) for b in builds}) > 1]
    return Knobs(
        tuple(effects),
        unmatched=tuple(k for k in varied if all(effect.knob != k for effect in effects)),
        unvaried=tuple(knob for knob in names if knob not in varied),
    )


def _of_the_graph(builds: Sequence[Build]) -> list[Effect]:
    """The CUDA graph's effect.

    An engine is screened with and without one, so it is its own pair.
    """
    times = {build.engine: build.trial.screening_ms for build in builds}.values()
    ratios = tuple(ms[PLAIN] / ms[GRAPH] for ms in times if ms.get(PLAIN) and ms.get(GRAPH))
    return [Effect(CUDA_GRAPH, False, True, ratios)] if ratios else []


def _effects(knob: str, twins: Sequence[Twins]) -> Iterator[Effect]:
    """Compare each value of a knob with the most often matched value that it has a pair with."""
    by_the_rest: dict[str, dict[Value, Twins]] = defaultdict(dict)
    for group in twins:
        rest = {k: v for k, v in without_unset(group.settings).items() if k != knob}
        by_the_rest[digest([rest, group.recipe])][group.settings.get(knob, UNSET)] = group
    matches = [match for match in by_the_rest.values() if len(match) > 1]
    ranked = [value for value, _ in Counter(v for match in matches for v in match).most_common()]
    for new in ranked[1:]:
        for old in ranked[: ranked.index(new)]:
            if pairs := [(m[old], m[new]) for m in matches if old in m and new in m]:
                yield _effect(knob, old, new, pairs)
                break


def _effect(knob: str, old: Value, new: Value, pairs: Sequence[tuple[Twins, Twins]]) -> Effect:
    # Where another knob does nothing, the same two engines meet again, which is no new evidence.
    distinct = {(frozenset(a.times), frozenset(b.times)): (a, b) for a, b in pairs}.values()
    differing = [(a, b) for a, b in distinct if a.times.keys() != b.times.keys()]
    return Effect(
        knob,
        old,
        new,
        tuple(_typical_ms(a) / _typical_ms(b) for a, b in differing),
        identical=len(distinct) - len(differing),
        spoiled=sum(_passed(a) and not _passed(b) for a, b in differing),
    )


def _typical_ms(twins: Twins) -> float:
    return geometric_mean(twins.times.values())


def _passed(twins: Twins) -> bool:
    return any(build.trial.status == "passed" for build in twins.builds)
