"""A search's request, with the builder features that it requires, and its target machine.

With the model, these make an entry's key.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from typing import Any, Literal

from tacticopt.core.records.knobs import Value
from tacticopt.core.records.tensors import Arrays, Shape, ShapeRange
from tacticopt.core.serial import to_json

AMPERE_PLUS = "ampere+"
SAME_CAPABILITY = "same-compute-capability"
# The graph from which a stripped engine gets its weights. It lies beside the engine.
WEIGHTS_GRAPH_FILE = "weights.onnx"
WEIGHTS_DATA_FILE = "weights.data"

Objective = Literal["median", "p99", "throughput"]
DEFAULT_TOLERANCE = 1e-2
# The gates whose error is a share of a task's answers.
TASK_GATES = ("top1", "top5", "boxes", "iou", "ctc")
# Under `*`, these take only the outputs that they can show to be their own.
SELECTIVE_GATES = ("top1", "top5", "iou", "ctc", "topk", "cosine")
BACKEND_TITLES = {"tensorrt": "TensorRT", "tensorrt-rtx": "TensorRT-RTX", "cpu": "ONNX Runtime"}
# The input sets to time an engine on, each with its weight.
Workload = Sequence[tuple[Arrays, float]]


@dataclass(frozen=True)
class LayerPrecision:
    # A node's name, or a glob.
    pattern: str
    precision: str

    def matches(self, node: str) -> bool:
        return node == self.pattern or fnmatchcase(node, self.pattern)

    def __str__(self) -> str:
        return f"{self.pattern}={self.precision}"


@dataclass(frozen=True)
class Features:
    sparsity: bool = False
    version_compatible: bool = False
    exclude_lean_runtime: bool = False
    hardware_compatibility: str | None = None
    refit: bool = False
    strip_weights: bool = False
    weight_streaming: bool = False
    # A size, or a percentage of the streamable weights. Without it, all stay on the GPU.
    weight_budget: str | None = None
    # trtexec's word for the memory layout of each tensor that is not linear.
    input_formats: dict[str, str] = field(default_factory=dict)
    output_formats: dict[str, str] = field(default_factory=dict)
    # Of several that match a node, the last counts.
    layer_precisions: tuple[LayerPrecision, ...] = ()
    dla_core: int | None = None
    gpu_fallback: bool = False
    # By the feature's letters in lower case.
    preview: dict[str, bool] = field(default_factory=dict)
    embed_plugins: bool = False

    @property
    def has_host_code(self) -> bool:
        """Whether the plan carries libraries of its own, which run when it is loaded."""
        return self.embed_plugins or (self.version_compatible and not self.exclude_lean_runtime)

    def embedded(self, plugins: Iterable[str]) -> list[str]:
        """Of these plugins, the libraries that go into the plan."""
        return [path for path in plugins if self.embed_plugins and not is_python_plugin(path)]


NO_FEATURES = Features()


def is_python_plugin(path: str) -> bool:
    return path.endswith(".py")


def preview_key(name: str) -> str:
    """The same for trtexec's `profileSharing0806` and the API's `PROFILE_SHARING_0806`."""
    return "".join(filter(str.isalpha, name.lower()))


def heaviest(workload: Workload) -> Arrays:
    return max(workload, key=lambda part: part[1])[0]


@dataclass(frozen=True)
class Served:
    """Shapes that an application runs, with their share of its calls."""

    shapes: dict[str, Shape]
    weight: float


@dataclass(frozen=True)
class InputType:
    """The type in which an engine takes an input, where that is not the model's."""

    dtype: str
    # For pictures, by channel: the model's value is the pixel times the factor, plus the term.
    factors: tuple[float, ...] = ()
    terms: tuple[float, ...] = ()
    # Whether the model takes pictures in CHW. The engine takes them in HWC.
    is_transposed: bool = False

    @property
    def is_pixels(self) -> bool:
        return bool(self.factors)


@dataclass(frozen=True)
class Request:
    """Everything that can change which engine is right, and nothing that only changes effort."""

    shapes: dict[str, ShapeRange] = field(default_factory=dict)
    inputs_sha256: str | None = None
    tolerance: float = DEFAULT_TOLERANCE
    gates: dict[str, str] = field(default_factory=dict)
    knobs: dict[str, tuple[Value, ...]] = field(default_factory=dict)
    tactic_sources: dict[str, bool] = field(default_factory=dict)
    plugins_sha256: tuple[str, ...] = ()
    objective: Objective = "median"
    # Smallest first. Without served shapes, an engine is timed at the optimum of `shapes`.
    served: tuple[Served, ...] = ()
    max_memory: int | None = None
    max_engine_size: int | None = None
    preprocess: str | None = None
    # A hash of what `gates` leaves unsaid: the user's code, its files, and the outputs named.
    gates_sha256: str | None = None
    # The tensors whose type is not the model's. `shapes` and `served` keep the model's layout.
    input_types: dict[str, InputType] = field(default_factory=dict)
    output_types: dict[str, str] = field(default_factory=dict)
    features: Features = field(default_factory=Features)
    # Whether the outputs for each token are zero at the positions that the mask hides.
    ignore_padding: bool = False
    # The tensors at which the engine begins and ends, where those are not the model's own.
    starts: tuple[str, ...] = ()
    ends: tuple[str, ...] = ()
    # The ranges of the whole model's inputs that the engine does not take.
    outer_shapes: dict[str, ShapeRange] = field(default_factory=dict)

    @property
    def has_ranges(self) -> bool:
        return any(shapes.min != shapes.max for shapes in self.shapes.values())

    @property
    def weights(self) -> list[float]:
        """The weight of each shape that engines are timed at."""
        return [each.weight for each in self.served] or [1.0]

    @property
    def timed_shapes(self) -> dict[str, Shape]:
        """Those that count the most."""
        served = max(self.served, key=lambda each: each.weight).shapes if self.served else {}
        return {name: ranges.opt for name, ranges in self.shapes.items()} | served

    def workload(self, sets: Sequence[Arrays]) -> Workload:
        """Pair input sets with weights. `sets` begins with one set for each timed shape."""
        return list(zip(sets, self.weights, strict=False))

    def canonical(self) -> dict[str, Any]:
        """Return the request's JSON without defaults, so that a new option changes no old key."""
        features = _departures(self.features, NO_FEATURES)
        return _departures(self, Request()) | ({"features": features} if features else {})


def _departures(given: object, default: object) -> dict[str, Any]:
    defaults = to_json(default)
    return {name: value for name, value in to_json(given).items() if value != defaults[name]}


@dataclass(frozen=True)
class Target:
    """The machines on which one engine is valid and its timing holds."""

    backend: str
    version: str
    device: str
    # Streaming multiprocessors on a GPU; usable logical cores on a processor.
    cores: int
    os: str
    architecture: str
    compute_capability: str | None = None
    power_mode: str | None = None

    def canonical(self) -> dict[str, Any]:
        return {name: value for name, value in to_json(self).items() if value is not None}

    def differences(self, here: "Target") -> list[str]:
        pairs = ((f.name, getattr(self, f.name), getattr(here, f.name)) for f in fields(self))
        return [
            f"{name.replace('_', ' ')} {stored} (here {found})"
            for name, stored, found in pairs
            if stored != found
        ]

    def __str__(self) -> str:
        return f"{self.device}, {BACKEND_TITLES.get(self.backend, self.backend)} {self.version}"
