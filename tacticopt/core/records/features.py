"""The builder features that a user requires of every engine. Each field is a search option."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

AMPERE_PLUS = "ampere+"
SAME_CAPABILITY = "same-compute-capability"
# The graph from which a stripped engine gets its weights. It lies beside the engine.
WEIGHTS_GRAPH_FILE = "weights.onnx"
WEIGHTS_DATA_FILE = "weights.data"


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
