"""The calls on which an engine with a range of shapes is timed, and what they took."""

from dataclasses import dataclass, field
from typing import Literal

from tacticopt.core.records.buckets import Buckets
from tacticopt.core.records.knobs import BUCKETS, PACKING, Settings
from tacticopt.core.records.packing import Packing
from tacticopt.core.records.request import Objective, Served, Workload

Origin = Literal["inputs", "served", "range", "optimum"]
# Beside the baselines' names: the winner as `load` runs it, and as any other runtime does.
WINNER, EXPORTED = "winner", "exported"
# In one replay.
MOST_CALLS = 32


@dataclass(frozen=True)
class Call(Served):
    # For texts: the tokens in each row. What a packed engine takes depends on them.
    lengths: tuple[int, ...] = ()


@dataclass(frozen=True)
class Traffic:
    origin: Origin
    # In the order in which they are replayed, and in the engine's layout.
    calls: tuple[Call, ...]
    # None where the search may not use any.
    buckets: Buckets | None = None
    # For each dimension with a range that is not padded, the reason.
    unpadded: dict[str, str] = field(default_factory=dict)
    # Once the reference has shown that the model may be packed.
    packing: Packing | None = None

    def packing_under(self, settings: Settings) -> Packing | None:
        return self.packing if settings.get(PACKING) else None

    def buckets_under(self, settings: Settings) -> Buckets | None:
        if packing := self.packing_under(settings):
            return packing.buckets
        return self.buckets if settings.get(BUCKETS) else None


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
