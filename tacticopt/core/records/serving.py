"""A serving plan, as it is stored beside an engine. docs/serving.md describes its JSON."""

import math
from dataclasses import dataclass, field

from tacticopt.core.records.tensors import Shape, ShapeRange
from tacticopt.core.text import counted, format_ms

LARGEST_BATCH = 1024
# Each batch size takes a CUDA graph in each context.
LARGEST_BATCH_WITH_GRAPHS = 128


@dataclass(frozen=True)
class Goal:
    """What a user asks of a service: a latency limit, a rate to carry, or both."""

    p99_ms: float | None = None
    rate_per_s: float | None = None
    max_memory: int | None = None

    def __str__(self) -> str:
        limit = f"a p99 within {self.p99_ms:g} ms" if self.p99_ms else "the lowest p99"
        if self.rate_per_s is None:
            return f"the highest rate with {limit}"
        return f"{format_rate(self.rate_per_s)} requests/s with {limit}"


@dataclass(frozen=True)
class ServerConfig:
    """A dynamic batcher in front of some execution contexts."""

    max_batch: int = 1
    contexts: int = 1
    # How long the oldest request may wait for a batch to fill.
    queue_delay_ms: float = 0.0

    def __str__(self) -> str:
        batches = f"batches of up to {self.max_batch}" if self.max_batch > 1 else "no batching"
        delay = f", queue delay {self.queue_delay_ms:g} ms" if self.max_batch > 1 else ""
        return f"{counted(self.contexts, 'context')}, {batches}{delay}"


@dataclass(frozen=True)
class LoadRun:
    """One open-loop run on the device."""

    config: ServerConfig
    rate_per_s: float
    requests: int
    p50_ms: float
    p99_ms: float
    mean_batch: float
    # Whether it ran to its end, and its queue did not keep growing.
    kept_up: bool
    # Whether it also shows, with 99% confidence, that 99% of requests meet the limit.
    passed: bool


@dataclass(frozen=True)
class ServiceTime:
    """A batch's mean time from host to host, while so many contexts are all busy."""

    contexts: int
    batch: int
    ms: float

    @property
    def rate_per_s(self) -> float:
        return 1000 * self.contexts * self.batch / self.ms


@dataclass(frozen=True)
class CurvePoint:
    rate_per_s: float
    p99_ms: float


@dataclass(frozen=True)
class Advice:
    """Why an entry's shapes hold a plan back, and the shapes to search with, if any would do."""

    reason: str
    shapes: dict[str, ShapeRange] = field(default_factory=dict)


@dataclass(frozen=True)
class ServingPlan:
    created: str
    goal: Goal
    max_batch: int
    contexts: int
    queue_delay_ms: float
    # The last of `runs`, which confirmed the plan on one device.
    rate_per_s: float
    p99_ms: float
    # The devices that carry the goal's rate, each at `rate_per_s`.
    gpus: int
    # The inputs of one request.
    shapes: dict[str, Shape]
    memory_bytes: int
    seconds: float
    service_times: tuple[ServiceTime, ...]
    runs: tuple[LoadRun, ...]
    # The simulated p99 against the rate: of this plan, and of one context without batching.
    curve: tuple[CurvePoint, ...] = ()
    unplanned_curve: tuple[CurvePoint, ...] = ()
    notices: tuple[str, ...] = ()
    advice: Advice | None = None

    def __post_init__(self) -> None:
        # These are written into a server's configuration, and may come from an archive.
        counts = (self.max_batch, self.contexts, self.gpus)
        sizes = [size for shape in self.shapes.values() for size in shape]
        if not (
            all(type(number) is int and number >= 0 for number in (*counts, *sizes))
            and min(counts) > 0
            and self.max_batch <= LARGEST_BATCH
            and 0 <= self.queue_delay_ms < math.inf
            and 0 < self.rate_per_s < math.inf
            and self.runs
        ):
            raise ValueError("its settings are impossible")

    @property
    def config(self) -> ServerConfig:
        return ServerConfig(self.max_batch, self.contexts, self.queue_delay_ms)

    def __str__(self) -> str:
        rate, p99 = format_rate(self.rate_per_s), format_ms(self.p99_ms)
        return f"{rate} requests/s at a p99 of {p99} ms, with {self.config}"


def format_rate(rate_per_s: float) -> str:
    return f"{rate_per_s:,.0f}" if rate_per_s >= 100 else f"{rate_per_s:.3g}"
