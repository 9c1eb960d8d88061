"""The engines of the confirmation, and the steps that lead from the default to the winner."""

import math
from dataclasses import dataclass

from tacticopt.core.knobs import CUDA_GRAPH, Settings
from tacticopt.core.record import DEFAULT, EXPERT, GRAPH, PLAIN, Outcome, lane_of
from tacticopt.core.timing import Estimate, Lane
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
        after_ms = before_ms / gain
        old, new = _lane_at(outcome, before_ms), _lane_at(outcome, after_ms)
        interval = speedup(old.figures, new.figures) if old and new else None
        steps.append(Step(CAUSES.get(cause, cause), gain, before_ms, after_ms, interval))
        before_ms = after_ms
    return steps


def _lane_at(outcome: Outcome, ms: float) -> Lane | None:
    """Find a lane by its latency. A record stores only gains, each the exact ratio of two lanes."""
    lanes = outcome.confirmation.lanes.values()
    return next((lane for lane in lanes if math.isclose(estimate(lane.figures).value, ms)), None)
