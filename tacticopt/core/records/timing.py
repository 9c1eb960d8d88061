"""Measured times of engines and of their layers, and the conditions under which they were taken."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal, NamedTuple

Verdict = Literal["faster", "slower", "same", "inconclusive"]


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Conditions:
    """One reading of a device's telemetry. A field that could not be read is None."""

    clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    throttle: tuple[str, ...] | None = None
    # Other processes that hold the device.
    neighbours: int | None = None
    temperature_c: int | None = None
    power_w: float | None = None


class Trace(NamedTuple):
    """The device, host and wall-clock times of the same launches."""

    # The time between two events on the device.
    device_ms: list[float]
    # The time that the host took to enqueue the launch.
    host_ms: list[float]
    # The time until the host saw the launch finish. Only this includes waiting for the GPU.
    wall_ms: list[float]

    @property
    def wait_ms(self) -> float:
        return median(wall - own for wall, own in zip(self.wall_ms, self.device_ms, strict=True))


@dataclass(frozen=True)
class Overheads:
    """Median costs beside the device's own time. None where the back end has no such cost."""

    enqueue_ms: float | None = None
    upload_ms: float | None = None
    download_ms: float | None = None
    # From the launch until the host has its answer, less the device's own time.
    wait_ms: float | None = None


@dataclass(frozen=True)
class Layer:
    """One step of an engine as it runs, which may be several of the model's nodes fused."""

    name: str
    ms: float
    kind: str | None = None
    precision: str | None = None
    tactic: str | None = None
    nodes: tuple[str, ...] = ()
    # Of its inputs and outputs, where the engine tells their sizes.
    tensor_bytes: int = 0
    # The least time that the GPU's arithmetic and memory allow.
    floor_ms: float | None = None
    form: str | None = None

    @property
    def share_of_limit(self) -> float | None:
        """A tensor that stays in the L2 cache can beat the memory's limit."""
        return min(1.0, self.floor_ms / self.ms) if self.floor_ms and self.ms else None


@dataclass(frozen=True)
class Lane:
    """The timing samples of one competitor in a race: one engine in one launch mode."""

    # For each load of the engine, the samples in milliseconds and their summary statistic.
    samples: tuple[tuple[float, ...], ...]
    figures: tuple[float, ...]


@dataclass(frozen=True)
class Race:
    lanes: dict[str, Lane]
    # The telemetry reading at the end of each load.
    conditions: tuple[Conditions, ...] = ()
    # Disturbed rounds that were thrown away and run again, and those that had to be kept.
    repeated_rounds: int = 0
    disturbed_rounds: int = 0
    # Time spent launching and timing, loading aside.
    timing_s: float = 0.0
    # For each load, the number of disturbed rounds, whether repeated or kept.
    disturbances: tuple[int, ...] = ()
    # Whether other searches were free to build and load engines meanwhile.
    is_in_turns: bool = False

    @property
    def loads(self) -> int:
        return len(next(iter(self.lanes.values())).figures)


@dataclass(frozen=True)
class Counterparts:
    """The layers of two engines that cover the same nodes."""

    nodes: tuple[str, ...]
    a: tuple[Layer, ...]
    b: tuple[Layer, ...]

    @property
    def a_ms(self) -> float:
        return sum(layer.ms for layer in self.a)

    @property
    def b_ms(self) -> float:
        return sum(layer.ms for layer in self.b)

    @property
    def changes(self) -> tuple[str, ...]:
        if [layer.nodes for layer in self.a] != [layer.nodes for layer in self.b]:
            return ("fusion",)
        return tuple(
            what
            for what in ("precision", "tactic")
            if [getattr(each, what) for each in self.a] != [getattr(each, what) for each in self.b]
        )


def bytes_of(precision: str | None) -> int:
    """Of one number in a layer's precision."""
    return {"bool": 1, "fp8": 1, "int8": 1, "fp16": 2, "bf16": 2}.get(precision or "", 4)


def with_named_nodes(layers: Sequence[Layer]) -> list[Layer]:
    """Fill in nodes from fused names like `conv + relu`, which are all that TensorRT 8 gives."""
    return [replace(layer, nodes=layer.nodes or _fused_names(layer.name)) for layer in layers]


def pair_layers(a: Sequence[Layer], b: Sequence[Layer]) -> list[Counterparts]:
    """Engines fuse differently, so layers are grouped until both sides cover the same nodes."""
    groups: list[set[str]] = []
    for layer in (*a, *b):
        keys = set(_keys(layer))
        touching = [group for group in groups if group & keys]
        groups = [group for group in groups if not group & keys] + [keys.union(*touching)]
    pairs = []
    for group in groups:
        left, right = (tuple(each for each in side if _keys(each)[0] in group) for side in (a, b))
        nodes = dict.fromkeys(key for layer in (*left, *right) for key in _keys(layer))
        pairs.append(Counterparts(tuple(nodes), left, right))
    return sorted(pairs, key=lambda pair: -abs(pair.b_ms - pair.a_ms))


def _keys(layer: Layer) -> tuple[str, ...]:
    return layer.nodes or (layer.name,)


def _fused_names(name: str) -> tuple[str, ...]:
    return tuple(name.split(" + ")) if " + " in name and not name.startswith("Reformat") else ()
