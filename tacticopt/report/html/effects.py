"""Trials as measurements: repeated builds, and the effect of each knob and graph rewrite.

An effect comes from matched pairs of builds that differ only in that knob.

A search has too few trials for a fitted model of importance, and picks trials by earlier results.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

from tacticopt.core.records.knobs import (
    BUCKETS,
    CUDA_GRAPH,
    UNSET,
    Settings,
    Value,
    format_settings,
    without_unset,
)
from tacticopt.core.records.recipe import Recipe
from tacticopt.core.records.record import (
    BUCKETED,
    DEFAULT,
    GRAPH,
    ON_A_CACHE,
    PACKED,
    PLAIN,
    Record,
    Trial,
    launch_of,
)
from tacticopt.core.records.timing import Estimate, Verdict
from tacticopt.core.serial import digest
from tacticopt.measure.statistics import estimate, verdict
from tacticopt.report.summary import changed_settings

FEWEST_PAIRS = 3


@dataclass(frozen=True)
class Build:
    trial: Trial
    # The screening time, in the winner's launch mode if possible. None if never timed.
    ms: float | None
    # Its settings where they differ from the winner's, and its recipe.
    difference: str

    @property
    def error(self) -> float | None:
        accuracy = self.trial.accuracy
        return accuracy.worst.error if accuracy and accuracy.outputs else None

    @property
    def engine(self) -> int:
        """The number of the first trial that produced this same engine."""
        return self.trial.number if self.trial.same_as is None else self.trial.same_as


@dataclass(frozen=True)
class Twins:
    """Repeated builds of the same settings and recipe, which show build-to-build variance."""

    settings: Settings
    recipe: Recipe
    builds: tuple[Build, ...]

    @property
    def times(self) -> dict[int, float]:
        """Screening times by engine, since an engine that was built twice was timed once."""
        return {build.engine: build.ms for build in self.builds if build.ms}

    @property
    def spread(self) -> float:
        return max(self.times.values()) / min(self.times.values()) - 1


def builds_of(record: Record) -> list[Build]:
    launch, winner = launch_of(record.outcome.settings), record.winner.settings
    builds = []
    for trial in sorted(record.trials, key=lambda trial: trial.number):
        ms = trial.screening_ms.get(launch) or min(trial.screening_ms.values(), default=None)
        changes = {k: v for k, v in trial.settings.items() if winner.get(k) != v}
        unset = [f"{knob} unset" for knob in without_unset(winner) if knob not in trial.settings]
        packed = ["packed"] * (trial.origin == PACKED)
        parts = filter(None, [format_settings(changes), *unset, *trial.recipe.in_short(), *packed])
        builds.append(Build(trial, ms, ", ".join(parts)))
    return builds


def changes_of(record: Record) -> list[str]:
    """The winner's settings where they are not the default baseline's, and its recipe."""
    if DEFAULT not in record.outcome.baselines:
        return []
    changed = [format_settings({k: v}) for k, v in changed_settings(record).items()]
    return [*filter(None, changed), *record.winner.recipe.in_short()]


def twins_of(builds: Iterable[Build]) -> list[Twins]:
    """Group the timed builds that chose their own tactics by settings and recipe."""
    groups: dict[str, list[Build]] = defaultdict(list)
    for build in builds:
        trial = build.trial
        if build.ms and trial.origin not in (*ON_A_CACHE, PACKED) and trial.recipe.tactics is None:
            groups[digest([without_unset(trial.settings), trial.recipe])].append(build)
    return [Twins(g[0].trial.settings, g[0].trial.recipe, tuple(g)) for g in groups.values()]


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
    """The effects of a CUDA graph and of buckets.

    An engine is screened with and without them, so it is its own pair.
    """
    plain = (build for build in builds if build.trial.origin != PACKED)
    times = {build.engine: build.trial.screening_ms for build in plain}.values()
    ratios = {
        knob: tuple(ms[PLAIN] / ms[launch] for ms in times if ms.get(PLAIN) and ms.get(launch))
        for knob, launch in ((CUDA_GRAPH, GRAPH), (BUCKETS, BUCKETED))
    }
    return [Effect(knob, False, True, own) for knob, own in ratios.items() if own]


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


@dataclass(frozen=True)
class RewriteGain:
    knob: str
    description: str
    is_in_winner: bool
    # From off to on. None if no two builds differ in this rewrite alone.
    effect: Effect | None


def rewrite_gains(
    record: Record, effects: Sequence[Effect], descriptions: Mapping[str, str]
) -> list[RewriteGain]:
    """Every rewrite that some trial used: the winner's first, and the largest gain first."""
    by_knob = {effect.knob: _switching_on(effect) for effect in effects}
    gains = (
        RewriteGain(
            knob,
            descriptions.get(knob, ""),
            bool(record.winner.settings.get(knob)),
            by_knob.get(knob),
        )
        for knob in {**descriptions, **record.model.rewrites}
        if any(trial.settings.get(knob) for trial in record.trials)
    )
    return sorted(
        gains, key=lambda g: (not g.is_in_winner, -g.effect.speedup.value if g.effect else 0)
    )


def _switching_on(effect: Effect) -> Effect:
    if effect.new is not False:
        return effect
    ratios = tuple(1 / ratio for ratio in effect.ratios)
    return replace(effect, old=False, new=True, ratios=ratios, spoiled=0)
