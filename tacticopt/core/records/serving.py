"""A serving plan as it is stored, and whether a server may join an engine's requests into batches.

docs/serving.md describes the plan's JSON.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tacticopt.core.records.commands import spell_point
from tacticopt.core.records.knobs import CUDA_GRAPH
from tacticopt.core.records.record import Dimension, Record
from tacticopt.core.records.request import Served
from tacticopt.core.records.tensors import Arrays, Shape, ShapeRange, accepted_range
from tacticopt.core.records.traffic import Origin
from tacticopt.core.text import counted, format_ms

LARGEST_BATCH = 1024
# Each batch size of each shape takes a CUDA graph in each context.
MOST_GRAPHS = 128

_ORIGINS = {
    "inputs": "as in your input sets",
    "optimum": "at the optimum",
    "served": "as in --serve",
    "range": "spread over the range",
}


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
    """A batch's mean time from host to host, while a backlog keeps so many contexts busy."""

    contexts: int
    batch: int
    ms: float
    # Where requests differ in shape, `batch` is only a limit, and this is the mean size.
    mean_batch: float | None = None

    @property
    def rate_per_s(self) -> float:
        return 1000 * self.contexts * (self.mean_batch or self.batch) / self.ms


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
    # The inputs of one request, of the commonest shape.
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
    # The requests' shapes with their shares, and where those are from. Empty without traffic.
    mix: tuple[Served, ...] = ()
    origin: Origin | None = None

    def __post_init__(self) -> None:
        # These are written into a server's configuration, and may come from an archive.
        counts = (self.max_batch, self.contexts, self.gpus)
        points = [self.shapes, *(each.shapes for each in self.mix)]
        sizes = [size for point in points for shape in point.values() for size in shape]
        if not (
            all(type(number) is int and number >= 0 for number in (*counts, *sizes))
            and min(counts) > 0
            and self.max_batch <= LARGEST_BATCH
            and 0 <= self.queue_delay_ms < math.inf
            and 0 < self.rate_per_s < math.inf
            and self.runs
            and all(point.keys() == self.shapes.keys() for point in points)
        ):
            raise ValueError("its settings are impossible")

    @property
    def config(self) -> ServerConfig:
        return ServerConfig(self.max_batch, self.contexts, self.queue_delay_ms)

    def describe_requests(self) -> str:
        if not (self.mix[1:] and self.origin):
            return spell_point(self.shapes)
        points = [each.shapes for each in self.mix]
        points.sort(key=lambda point: sum(map(math.prod, point.values())))
        # One name stands for all inputs that change alike, such as a decoder's caches.
        names = {tuple(each[name] for each in points): name for name in reversed(self.shapes)}
        shown = [name for shapes, name in reversed(names.items()) if len(set(shapes)) > 1]
        least, most = (spell_point({name: points[i][name] for name in shown}) for i in (0, -1))
        return f"{len(points)} shapes from {least} to {most}, {_ORIGINS[self.origin]}"

    def __str__(self) -> str:
        rate, p99 = format_rate(self.rate_per_s), format_ms(self.p99_ms)
        return f"{rate} requests/s at a p99 of {p99} ms, with {self.config}"


def format_rate(rate_per_s: float) -> str:
    return f"{rate_per_s:,.0f}" if rate_per_s >= 100 else f"{rate_per_s:.3g}"


def with_rows(point: dict[str, Shape], rows: int) -> dict[str, Shape]:
    return {name: (rows, *shape[1:]) for name, shape in point.items()}


def requests_in(
    calls: Sequence[Served], is_batched: bool, counts_rows: bool = True
) -> list[tuple[Served, Served]]:
    """Each shape of request with its share, the commonest first, and a call that holds one."""
    found: dict[tuple[tuple[str, Shape], ...], tuple[Served, float]] = {}
    for call in calls:
        key = tuple(sorted((with_rows(call.shapes, 1) if is_batched else call.shapes).items()))
        rows = next(iter(call.shapes.values()))[0] if is_batched and counts_rows else 1
        first, weight = found.get(key, (call, 0.0))
        found[key] = first, weight + rows * call.weight
    total = sum(weight for _, weight in found.values())
    pairs = [(Served(dict(key), weight / total), call) for key, (call, weight) in found.items()]
    return sorted(pairs, key=lambda pair: -pair[0].weight)


def lists_every_shape(mix: Sequence[Served], origin: Origin | None) -> bool:
    """Whether Triton can have a CUDA graph for each request, as it captures only listed shapes.

    Shapes from input sets or from a range are a sample, and the real requests have others too.
    """
    return len(mix) <= (MOST_GRAPHS if origin == "served" else 1)


def has_batch_axis(record: Record) -> bool:
    """Whether all of the model's tensors lead with one dimension that was found to be a batch."""
    leading = _leading_dimension(record)
    return bool(leading and leading.is_batch and set(leading.outputs.values()) == {0})


def lacks_answer(record: Record) -> bool:
    """Whether the engine takes several rows, and the record does not say if they are a batch."""
    ranges = record.request.shapes.values()
    return record.dimensions is None and any(each.max[:1] > (1,) for each in ranges)


def why_unbatched(record: Record) -> str | None:
    """Why requests are not joined, with the cure, where the model's shapes alone would allow it."""
    if lacks_answer(record):
        return (
            "Requests are not batched, since this entry does not say whether its rows are "
            "independent. To find out, repeat its search with --force."
        )
    if (leading := _leading_dimension(record)) and not leading.is_batch:
        return (
            f"Requests are not batched, since {leading.name} is no batch: {leading.objection}. "
            "To batch them, export the model with a first axis whose rows are independent."
        )
    return None


def max_batch_size(record: Record, outputs: Sequence[Arrays]) -> int:
    """The most requests in a batch, or 0 if the first dimension is not Triton's to batch.

    An engine of one row counts as batched if it has a CUDA graph, as Triton launches no other's.
    """
    model = record.interface
    ranges = (accepted_range(spec, model.shapes) for spec in model.inputs)
    leads = {ShapeRange(each.min[:1], each.opt[:1], each.max[:1]) for each in ranges}
    if len(leads) != 1 or (lead := leads.pop()).min != (1,):
        return 0
    if lead.max != (1,):
        return lead.max[0] if has_batch_axis(record) else 0
    is_one_row = all(array.shape[:1] == (1,) for each in outputs for array in each.values())
    holds_shape = any(spec.holds_shape for spec in model.inputs)
    return int(is_one_row and not holds_shape and bool(record.outcome.settings.get(CUDA_GRAPH)))


def loses_graph(record: Record, max_batch: int) -> bool:
    """Whether Triton would drop the engine's CUDA graph.

    Under `max_batch_size: 0` it files a graph as of batch size 0, and looks for one of size 1.
    """
    has_graph = bool(record.outcome.settings.get(CUDA_GRAPH))
    return has_graph and not max_batch and record.target.backend == "tensorrt"


def _leading_dimension(record: Record) -> Dimension | None:
    first_axes = {spec.name: 0 for spec in record.model.inputs}
    return next((each for each in record.dimensions or () if each.inputs == first_axes), None)
