"""The engines of the confirmation, and the steps that lead from the default to the winner."""

import math
from dataclasses import dataclass
from itertools import permutations

from tacticopt.core.records.knobs import CUDA_GRAPH, Settings
from tacticopt.core.records.record import DEFAULT, EXPERT, GRAPH, PLAIN, Outcome, lane_of
from tacticopt.core.records.timing import Estimate, Lane
from tacticopt.measure.statistics import estimate, speedup
from tacticopt.measure.summary import Summary, summarize
from tacticopt.report.summary import CAUSES

WINNER = "winner"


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
class Step:
    cause: str
    gain: float
    before_ms: float
    after_ms: float
    interval: Estimate | None


def launch_of(settings: Settings) -> str:
    return GRAPH if settings.get(CUDA_GRAPH) else PLAIN


def runners_of(outcome: Outcome) -> list[Runner]:
    """The winner first, then the expert and the default."""
    roles: dict[str, tuple[str, ...]] = {outcome.lane: (WINNER,)}
    for name in (EXPERT, DEFAULT):
        if baseline := outcome.baselines.get(name):
            lane = lane_of(baseline.trial, launch_of(baseline.settings))
            roles[lane] = (*roles.get(lane, ()), name)
    lanes = outcome.confirmation.lanes
    return [Runner(n, roles.get(n, ()), lanes[n]) for n in {**roles, **lanes} if n in lanes]


def steps_of(outcome: Outcome) -> list[Step]:
    steps = []
    before_ms = outcome.latency_ms.value * math.prod(outcome.gains.values())
    for cause, gain in outcome.gains.items():
        interval = _interval_of(outcome, gain)
        steps.append(Step(CAUSES.get(cause, cause), gain, before_ms, before_ms / gain, interval))
        before_ms /= gain
    return steps


def _interval_of(outcome: Outcome, gain: float) -> Estimate | None:
    """A record stores only gains. Each is the exact ratio of two lanes, unless it joins steps."""
    pairs = permutations(outcome.confirmation.lanes.values(), 2)
    ratios = (speedup(old.figures, new.figures) for old, new in pairs)
    return next((ratio for ratio in ratios if math.isclose(ratio.value, gain)), None)
