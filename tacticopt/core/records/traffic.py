"""The calls on which an engine with a range of shapes is timed, and what they took."""

from dataclasses import dataclass, field
from typing import Literal

from tacticopt.core.records.buckets import Buckets
from tacticopt.core.records.request import Objective, Served, Workload

Origin = Literal["inputs", "served", "range", "optimum"]
# Beside the baselines' names: the winner as `load` runs it, and as any other runtime does.
WINNER, EXPORTED = "winner", "exported"


@dataclass(frozen=True)
class Traffic:
    origin: Origin
    # In the order in which they are replayed, and in the engine's layout.
    calls: tuple[Served, ...]
    # None where the search may not use any.
    buckets: Buckets | None = None
    # For each dimension with a range that is not padded, the reason.
    unpadded: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class CallTimes:
    """From host arrays to host arrays."""

    mean_ms: float
    p99_ms: float


@dataclass(frozen=True)
class Replay:
    """The traffic's calls with their values."""

    calls: Workload


def calls_per_sample(calls: int, objective: Objective) -> int:
    """A timing sample is a whole replay of so many calls, unless the objective is their p99."""
    return calls if calls and objective != "p99" else 1
