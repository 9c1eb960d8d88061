"""What a back end is: a runtime half that deployment needs, and a build half that it does not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from tacticopt.core.knobs import Offer, Route, Settings
from tacticopt.core.recipe import NO_RECIPE, Recipe, Tactic
from tacticopt.core.record import Environment
from tacticopt.core.request import Request, Target
from tacticopt.core.source import Source
from tacticopt.core.tensors import (
    Array,
    Arrays,
    DeviceView,
    ModelInfo,
    Shape,
    ShapeRange,
    TensorSpec,
)
from tacticopt.core.timing import Conditions, Layer, Overheads, Trace
from tacticopt.gpu.driver import CallerStream, Driver

DeviceInputs = dict[str, DeviceView | Array]
# Makes a device array of the application's own kind, and returns it with its address.
Allocate = Callable[[Shape, str], tuple[Any, int]]
# For each layer, the tactic that the builder chose and then its runners-up.
Survey = dict[str, tuple[Tactic, ...]]


@dataclass(frozen=True)
class Plan:
    """A built engine, with all that it takes to load it."""

    engine: Path
    cache: Path | None
    settings: Settings
    # The model's outputs, whose order and types the engine's may not have kept.
    outputs: tuple[TensorSpec, ...] = ()
    plugins: tuple[str, ...] = ()
    # Bytes of another tool's header in front of the engine.
    offset: int = 0
    # Empty the device's cache before each timed launch.
    flush_l2: bool = False


@dataclass(frozen=True)
class Built:
    """What a build has to tell."""

    # In the library's own parser and builder.
    seconds: float = 0.0
    survey: Survey = field(default_factory=dict)
    # Layers that did not get the recipe's tactic.
    unheeded: tuple[str, ...] = ()


class Session(Protocol):
    """One load of an engine. Not safe from several threads."""

    def new_context(self) -> "Session":
        """A session on the same weights, with its own stream, buffers and CUDA graphs.

        Another thread may use it at the same time. The weights are freed with the last session.
        """

    def run(self, inputs: Arrays) -> Arrays:
        """One inference, on inputs that have the model's names and types."""

    def prepare(self, inputs: Arrays, plainly: bool = False) -> bool:
        """Put inputs in place for timing, and say whether launches go through a CUDA graph."""

    def time(self, launches: int) -> list[float]:
        """Milliseconds for each of so many launches, each waited for before the next."""

    def time_queued(self, launches: int) -> list[float]:
        """The same with no waiting in between, as a server under load runs them."""

    def trace(self, launches: int) -> Trace:
        """As `time`, with the host's view of each launch beside the device's."""

    def overheads(self) -> Overheads: ...

    def layers(self, launches: int) -> list[Layer]:
        """Each layer's median time over so many launches. Nothing else is timed after it."""

    def interface(self) -> tuple[tuple[TensorSpec, ...], dict[str, ShapeRange]]:
        """The inputs and their ranges as the engine itself states them."""

    def memory_bytes(self) -> int | None:
        """What the engine takes of the device's memory when all of it is in use, if known."""

    def save_cache(self) -> None:
        """Write what makes the next load quicker, if there is such a thing, to the plan's cache."""

    def close(self) -> None: ...


@runtime_checkable
class DeviceSession(Protocol):
    """What a session on a GPU can do besides."""

    driver: Driver

    def run_on_device(
        self, inputs: DeviceInputs, stream: CallerStream, allocate: Allocate
    ) -> dict[str, Any]:
        """Enqueue one inference, after every earlier one, and return the arrays that it fills."""


class Runtime(Protocol):
    target: Target
    # Which device this is, for the machine-wide lock.
    device_id: str
    engine_file: str
    cache_file: str | None
    # Whether a loaded engine that is not running leaves the device to the others.
    idles_quietly: bool

    def open(self, plan: Plan) -> Session: ...

    def conditions(self) -> Conditions:
        """Telemetry, as seen by a process that has an engine loaded."""

    def environment(self) -> Environment: ...


class Offerer(Protocol):
    def offer(self, model: ModelInfo, request: Request) -> Offer: ...


class Builder(Offerer, Protocol):
    def inspect(self, source: Source) -> list[str]:
        """Refuse a model that no candidate could build; return notices about one that can."""

    def build(
        self,
        source: Source,
        settings: Settings,
        folder: Path,
        timing_cache: bytes = b"",
        recipe: Recipe = NO_RECIPE,
    ) -> Built:
        """Write the runtime's `engine_file`, and any file that goes with it, into `folder`."""

    def reference_settings(self, model: ModelInfo) -> Settings:
        """Settings for a strict engine, for when ONNX Runtime cannot give the reference."""


@runtime_checkable
class CacheMerger(Protocol):
    """What a builder whose offer `has_timing_cache` can do besides."""

    def merge_caches(self, caches: Sequence[bytes]) -> bytes:
        """Where two have timed a layer, the earlier wins."""


@runtime_checkable
class RouteLister(Protocol):
    """What a builder whose offer `has_routes` can do besides."""

    def routes(self, request: Request) -> tuple[Route, ...]:
        """The compiler's own knobs to search, which only a running builder can list."""


class Backend(Protocol):
    """Opens the two halves. A dataclass of plain values, so that a worker can make its own."""

    def runtime(self) -> Runtime: ...

    def builder(self, runtime: Runtime) -> Builder: ...
