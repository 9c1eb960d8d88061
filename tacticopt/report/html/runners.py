"""The engines of the confirmation: their caveats, their layers, and the steps to the winner."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

from tacticopt.core.records.record import DEFAULT, EXPERT, Outcome, Record, lane_of, launch_of
from tacticopt.core.records.timing import (
    Counterparts,
    Estimate,
    Lane,
    Layer,
    pair_layers,
    with_named_nodes,
)
from tacticopt.core.records.traffic import WINNER
from tacticopt.measure.statistics import Summary, estimate, speedup, summarize
from tacticopt.report.summary import CAUSES

# Loads of one engine on a quiet machine lie a few percent apart.
_UNSTEADY = 0.1

_CHANGES = {
    "tactic": "Another tactic",
    "precision": "Another precision",
    "fusion": "Fused differently",
    "added": "Only in the winner",
    "removed": "Only in the baseline",
}


@dataclass(frozen=True)
class Runner:
    """One engine of the confirmation race, with its samples."""

    name: str
    # `winner`, a baseline's name, or nothing for an engine that only marks a step.
    roles: tuple[str, ...]
    lane: Lane

    @property
    def label(self) -> str:
        return " = ".join(self.roles) or self.name

    @property
    def latency(self) -> Estimate:
        return estimate(self.lane.figures)

    @property
    def samples(self) -> list[float]:
        return [sample for load in self.lane.samples for sample in load]

    @property
    def summary(self) -> Summary:
        return summarize(self.samples)

    @property
    def spread(self) -> float:
        """By how much the slowest load exceeds the fastest."""
        return max(self.lane.figures) / min(self.lane.figures) - 1


@dataclass(frozen=True)
class GainStep:
    cause: str
    gain: float
    before_ms: float
    after_ms: float
    interval: Estimate | None


def runners_of(outcome: Outcome) -> list[Runner]:
    """The winner first, then the expert and the default."""
    roles: dict[str, tuple[str, ...]] = {outcome.lane: (WINNER,)}
    for name in (EXPERT, DEFAULT):
        if baseline := outcome.baselines.get(name):
            lane = lane_of(baseline.trial, launch_of(baseline.settings))
            roles[lane] = (*roles.get(lane, ()), name)
    lanes = outcome.confirmation.lanes
    return [Runner(n, roles.get(n, ()), lanes[n]) for n in {**roles, **lanes} if n in lanes]


def steps_of(outcome: Outcome) -> list[GainStep]:
    steps = []
    before_ms = outcome.latency_ms.value * math.prod(outcome.gains.values())
    for cause, gain in outcome.gains.items():
        interval = _interval_of(outcome, gain)
        steps.append(
            GainStep(CAUSES.get(cause, cause), gain, before_ms, before_ms / gain, interval)
        )
        before_ms /= gain
    return steps


def _interval_of(outcome: Outcome, gain: float) -> Estimate | None:
    """A record stores only gains. Each is the exact ratio of two lanes, unless it joins steps."""
    pairs = permutations(outcome.confirmation.lanes.values(), 2)
    ratios = (speedup(old.figures, new.figures) for old, new in pairs)
    return next((ratio for ratio in ratios if math.isclose(ratio.value, gain)), None)


def caveats_of(record: Record, winner: Runner) -> Iterator[str]:
    yield from record.notices
    if record.evidence.made_up_inputs:
        yield "Accuracy was checked on made-up inputs, which may not show what real ones do."
    # A p99 rests on a few samples, so it varies that much anyway.
    if winner.spread > _UNSTEADY and record.request.objective != "p99":
        yield (
            f"The winner's slowest load took {winner.spread:.0%} longer than its fastest. "
            "The intervals allow for that; `tacticopt bench` looks for the cause."
        )


@dataclass(frozen=True)
class Layers:
    # The slowest first.
    ranked: tuple[Layer, ...]
    # The baseline whose layers were recorded too, which is side `a` of each pair.
    rival: str | None
    pairs: tuple[Counterparts, ...]

    @property
    def total_ms(self) -> float:
        return sum(layer.ms for layer in self.ranked)

    @property
    def changed(self) -> dict[str, list[Counterparts]]:
        """Changed pairs by kind, so that dozens of removed copies do not bury a changed tactic."""
        kinds: dict[str, list[Counterparts]] = {kind: [] for kind in _CHANGES}
        for pair in self.pairs:
            if pair.changes:
                kind = "added" if not pair.a else "removed" if not pair.b else pair.changes[0]
                kinds[kind].append(pair)
        return {_CHANGES[kind]: pairs for kind, pairs in kinds.items() if pairs}

    @property
    def names_tactics(self) -> bool:
        return any(layer.tactic for layer in self.ranked)

    @property
    def has_limits(self) -> bool:
        return any(layer.floor_ms for layer in self.ranked)

    def share(self, layer: Layer) -> float:
        return layer.ms / self.total_ms if layer.ms else 0.0


def layers_of(outcome: Outcome, runners: Sequence[Runner]) -> Layers | None:
    if not (own := outcome.layers.get(outcome.lane)):
        return None
    ranked = tuple(sorted(own, key=lambda layer: -layer.ms))
    for rival in runners:
        if rival.name != outcome.lane and (theirs := outcome.layers.get(rival.name)):
            pairs = pair_layers(with_named_nodes(theirs), with_named_nodes(own))
            return Layers(ranked, rival.label, tuple(pairs))
    return Layers(ranked, None, ())
