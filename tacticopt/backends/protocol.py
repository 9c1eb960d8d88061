"""The back end protocols: a runtime half for deployment, and a build half for the search."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from tacticopt.core.records.buckets import Buckets
from tacticopt.core.records.knobs import CUDA_GRAPH, Capabilities, Route, Settings
from tacticopt.core.records.packing import packed_file
from tacticopt.core.records.recipe import PLAIN_QDQ, QdqForm, Recipe, Tactic
from tacticopt.core.records.record import Environment
from tacticopt.core.records.request import Features, Request, Target
from tacticopt.core.records.tensors import (
    Array,
    Arrays,
    DeviceView,
    ModelInfo,
    Shape,
    ShapeRange,
    TensorSpec,
    TokenMask,
)
from tacticopt.core.records.timing import Conditions, Layer, Overheads, Trace
from tacticopt.core.records.traffic import Traffic
from tacticopt.gpu.driver import CallerStream, Driver

if TYPE_CHECKING:
    from tacticopt.core.records.build_input import BuildInput

DeviceInputs = dict[str, DeviceView | Array]
# Allocates an array of the caller's library on the device. Returns the array and its address.
Allocate = Callable[[Shape, str], tuple[Any, int]]
# For each layer, the tactic that the builder chose and then its runners-up.
Survey = dict[str, tuple[Tactic, ...]]


@dataclass(frozen=True)
class EngineFiles:
    """A built engine, with the files and settings needed to load it."""

    engine: Path
    cache: Path | None
    settings: Settings
    # The model's outputs, whose order and types the engine's may not have kept.
    outputs: tuple[TensorSpec, ...] = ()
    plugins: tuple[str, ...] = ()
    # Bytes of another tool's header in front of the engine.
    offset: int = 0
    # Flush the device's L2 cache before each timed launch.
    flush_l2: bool = False
    # Those that the engine was built with.
    features: Features = field(default_factory=Features)
    # For an engine from another tool: whether the libraries inside its plan may run.
    allows_host_code: bool = False
    # With these, calls are padded, and a CUDA graph outlives a change of shape.
    buckets: Buckets | None = None
    # For a packed engine: the mask by which each call's texts are placed.
    packed_by: TokenMask | None = None

    def on_traffic(self, traffic: Traffic | None) -> "EngineFiles":
        """As `load` runs it under its settings, which may be another engine beside this one."""
        if traffic is None:
            return self
        padded = replace(self, buckets=traffic.buckets_under(self.settings))
        if not (packing := traffic.packing_under(self.settings)):
            return padded
        engine, cache = packed_file(self.engine), self.cache and packed_file(self.cache)
        return replace(padded, engine=engine, cache=cache, packed_by=packing.mask)

    def with_traced(self, tensors: Sequence[str]) -> "EngineFiles":
        """For one plain call of an engine that has these inner tensors as outputs too."""
        outputs = (*self.outputs, *(TensorSpec(name, "float32", ()) for name in tensors))
        return replace(self, outputs=outputs, settings={**self.settings, CUDA_GRAPH: False})


@dataclass(frozen=True)
class Built:
    """The result of a build, apart from its files."""

    # Time spent in the library's parser and builder.
    seconds: float = 0.0
    survey: Survey = field(default_factory=dict)
    # Layers for which the builder ignored the tactic that the recipe forced.
    unheeded: tuple[str, ...] = ()
    # Nodes that need FP32, and that the expert baseline's plain FP16 flag left to the builder.
    unguarded: tuple[str, ...] = ()
    # Of the graph with its constants folded, if the parser took only that.
    folded_sha256: str | None = None


@dataclass(frozen=True)
class GraphForm:
    """How a builder wants a candidate's graph written. The fields are arguments of `model_for`."""

    strongly_typed: bool
    quantizable: Mapping[str, Collection[str]]
    unparsed: Collection[str] = ()
    plain_flag: bool = False
    qdq_form: QdqForm = PLAIN_QDQ


class Session(Protocol):
    """One load of an engine. Not thread-safe."""

    def new_context(self) -> "Session":
        """A session on the same weights, with its own stream, buffers and CUDA graphs.

        Another thread may use it at the same time. The weights are freed with the last session.
        """

    def run(self, inputs: Arrays) -> Arrays:
        """One inference, on inputs that have the model's names and types."""

    def prepare(self, inputs: Arrays, plainly: bool = False) -> bool:
        """Put inputs in place for timing, and say whether launches go through a CUDA graph."""

    def time(self, launches: int) -> list[float]:
        """Return each launch's milliseconds, synchronizing after every launch."""

    def time_queued(self, launches: int) -> list[float]:
        """Like `time`, but with launches queued back to back, as on a server under load."""

    def replay(
        self, calls: Sequence[Arrays], plainly: bool = False, with_transfers: bool = False
    ) -> list[float]:
        """Make the calls in order as `run` does, and return the milliseconds of each.

        A change of shape counts. Shapes outside the buckets are taken as never seen before.
        """

    def trace(self, launches: int) -> Trace:
        """Like `time`, with the host's times for each launch besides the device's."""

    def overheads(self) -> Overheads: ...

    def layers(self, launches: int) -> list[Layer]:
        """Profile each layer's median time. The session is not timed again afterwards."""

    def interface(self) -> tuple[tuple[TensorSpec, ...], dict[str, ShapeRange]]:
        """Return the inputs and their shape ranges as the engine declares them."""

    def memory_bytes(self) -> int | None:
        """Return the engine's device memory with every profile in use, if known."""

    def save_cache(self) -> None:
        """Write the runtime cache, if any, to `EngineFiles.cache`. It speeds up later loads."""

    def close(self) -> None: ...


@runtime_checkable
class DeviceSession(Protocol):
    """The extra interface of a GPU session: inference on device arrays."""

    driver: Driver

    def run_on_device(
        self,
        inputs: DeviceInputs,
        stream: CallerStream,
        allocate: Allocate,
        on_own_stream: bool = False,
    ) -> dict[str, Any]:
        """Enqueue one inference, after every earlier one, and return the arrays that it fills.

        With `on_own_stream` the engine runs on the session's stream, and the host waits for it. The
        caller's stream stays free meanwhile, and gets only the copies of the outputs.
        """


@runtime_checkable
class BatchingSession(Protocol):
    """The extra interface of a GPU session that stands in for an instance of a Triton model."""

    @property
    def shares_weights(self) -> bool:
        """Whether `new_context` costs no second copy of the weights."""

    def run_as_triton(self, is_batched: bool) -> None:
        """From now on, choose profiles by Triton's rule, and keep a CUDA graph for each shape."""


@runtime_checkable
class PinningSession(Protocol):
    """The extra interface of a session that uploads its inputs."""

    def pinned(self, shape: Shape, dtype: str) -> Array:
        """An array from which `run` uploads with no copy."""


@runtime_checkable
class GraphSession(Protocol):
    """The extra interface of a session that launches CUDA graphs."""

    def make_ready(self) -> None:
        """Compile the kernels and capture the graph of each bucket, so that no call waits."""


def make_ready(session: Session) -> None:
    if isinstance(session, GraphSession):
        session.make_ready()


class Runtime(Protocol):
    target: Target
    # Identifies the device for the machine-wide lock.
    device_id: str
    engine_file: str
    cache_file: str | None
    # Whether an idle, loaded engine leaves the device free for other engines.
    idles_quietly: bool
    # How many engines are worth loading at the same time.
    loading_threads: int

    def open(self, plan: EngineFiles) -> Session: ...

    def conditions(self) -> Conditions:
        """Telemetry, as seen by a process that has an engine loaded."""

    def environment(self) -> Environment: ...


class Offerer(Protocol):
    def offer(self, model: ModelInfo, request: Request) -> Capabilities: ...


class Builder(Offerer, Protocol):
    """It edits no graph: each `graph` is a file that was prepared as the builder asked."""

    def graph_form(
        self, source: "BuildInput", settings: Settings, recipe: Recipe
    ) -> GraphForm | None:
        """None asks for the model as it is, with the request's input and output types."""

    def unparsed_operators(self) -> Collection[str] | None:
        """Those to decompose before `inspect_graph`. None asks for the model as it is."""

    def inspect_graph(self, graph: Path, source: "BuildInput") -> list[str]:
        """Refuse a model that no candidate could build. Otherwise return notices about it."""

    def build_engine(
        self,
        graph: Path,
        source: "BuildInput",
        settings: Settings,
        folder: Path,
        timing_cache: bytes,
        recipe: Recipe,
    ) -> Built:
        """Write the runtime's `engine_file`, and any file that goes with it, into `folder`."""

    def reference_settings(self, model: ModelInfo) -> Settings:
        """Settings for the most exact engine, for when ONNX Runtime cannot give the reference."""


@runtime_checkable
class CacheMerger(Protocol):
    """The extra interface of a builder whose offer `has_timing_cache`."""

    def merge_caches(self, caches: Sequence[bytes]) -> bytes:
        """Merge timing caches. Where two caches have timed a layer, the earlier cache wins."""


@runtime_checkable
class Refitter(Protocol):
    """The extra interface of a builder that has the feature `refit`."""

    def refit(
        self,
        graph: Path,
        source: "BuildInput",
        settings: Settings,
        folder: Path,
        earlier: EngineFiles,
    ) -> Built:
        """Like `build_engine`, but puts the new weights into an engine of the same graph."""


@runtime_checkable
class RouteLister(Protocol):
    """The extra interface of a builder whose offer `has_routes`."""

    def routes(self, request: Request) -> tuple[Route, ...]:
        """Return the build routes to search, which only a running builder can list."""


class Backend(Protocol):
    """Opens the runtime and the builder.

    A dataclass of plain values, so that workers can copy it.
    """

    def runtime(self) -> Runtime: ...

    def builder(self, runtime: Runtime) -> Builder: ...
