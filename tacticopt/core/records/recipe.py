"""Per-node build choices that no builder flag expresses, and quantization calibration data."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from tacticopt.core.files import write_atomically
from tacticopt.core.records.knobs import QUANTIZE_ATTENTION, Settings
from tacticopt.core.records.tensors import Shape
from tacticopt.core.serial import from_json, to_json
from tacticopt.core.text import counted

# The precisions that a search may quantize a model to, alone or with FP16 for the other layers.
QUANTIZED_TYPES = ("int8", "fp8")
# With those that only a model's own Q/DQ nodes can have.
_QDQ_TYPES = (*QUANTIZED_TYPES, "int4", "fp4")
# The precision in which each FP32 product is three in TF32.
SPLIT_TF32 = "tf32x3"
CALIBRATION_FILE = "calibration.json"

# Kinds of quantizable node. "stem" is an ungrouped Conv with few input channels, as on an image;
# "depthwise" is a grouped Conv with few channels per group; "convolution" is any other Conv;
# "product" is a MatMul or Gemm with a constant weight; "residual" is a skip connection's Add;
# "attention" is the MatMul before or after a Softmax.
SiteKind = Literal["stem", "depthwise", "convolution", "product", "residual", "attention"]


@dataclass(frozen=True)
class Tactic:
    """One way to compute one layer."""

    # TensorRT's number for the tactic, in hexadecimal.
    id: str
    # Also needed to force the tactic: its I/O formats, or its key in the timing cache.
    place: str
    # The kernel's name, where TensorRT reports it.
    kernel: str = ""


@dataclass(frozen=True)
class Recipe:
    # Nodes of the user's model that stay FP32, as do the nodes that a rewrite derives from them.
    fp32_nodes: tuple[str, ...] = ()
    # Nodes that an 8-bit build leaves unquantized.
    unquantized: tuple[str, ...] = ()
    # Forced tactics by layer. An empty dict forces none, but records each layer's candidates.
    tactics: dict[str, Tactic] | None = None
    # By node of the rewritten graph, the form in which it is written.
    forms: dict[str, str] = field(default_factory=dict, hash=False)
    # Nodes of the user's model that TensorRT is kept from fusing with their readers.
    barriers: tuple[str, ...] = ()
    # For a trace, which is no candidate: the tensors of the rewritten graph that become outputs.
    traced: tuple[str, ...] = ()
    # The buckets that get an optimization profile of their own, in the engine's layout.
    profiles: tuple[dict[str, Shape], ...] = field(default=(), hash=False)
    # Why the precision needs `fp32_nodes` and `barriers`, in a sentence.
    cause: str = field(default="", compare=False)

    @property
    def repair(self) -> "Recipe":
        """The part that makes FP16 or BF16 build and pass the gate."""
        return Recipe(self.fp32_nodes, barriers=self.barriers, cause=self.cause)

    @property
    def edits_graph(self) -> bool:
        """Whether the expert baseline's settings make another engine than the expert's with it."""
        return bool(self.fp32_nodes or self.barriers or self.forms)

    def with_repair(self, more: "Recipe") -> "Recipe":
        return replace(
            self,
            fp32_nodes=tuple(dict.fromkeys((*self.fp32_nodes, *more.fp32_nodes))),
            barriers=tuple(dict.fromkeys((*self.barriers, *more.barriers))),
            cause=self.cause or more.cause,
        )

    @property
    def for_accuracy(self) -> "Recipe":
        """The part that is valid for any other settings and shapes."""
        return replace(self, tactics=None, profiles=())

    def in_short(self) -> list[str]:
        parts = (
            (self.fp32_nodes, "node", "in FP32"),
            (self.barriers, "node", "not fused"),
            (self.traced, "tensor", "traced"),
            (self.unquantized, "node", "not quantized"),
            (self.tactics, "tactic", "pinned"),
            (self.forms, "layer", "in another form"),
            (self.profiles, "bucket", "with a profile"),
        )
        return [f"{counted(len(items), noun)} {how}" for items, noun, how in parts if items]


NO_RECIPE = Recipe()


@dataclass(frozen=True)
class Site:
    """A quantization site: a node input that can be 8-bit, with its calibration statistics."""

    node: str
    kind: SiteKind
    # The index of the quantized input.
    position: int
    # The largest magnitude that the input's scale covers, after equalization and smoothing.
    peak: float
    # Multiplications in one inference.
    work: float
    # The input's mean and largest magnitude by channel, where it has channels.
    means: tuple[float, ...] = ()
    peaks: tuple[float, ...] = ()
    # The node that it fuses with: a residual's convolution, or attention's other product.
    partner: str | None = None
    # The number of elements in the input.
    size: float = 0.0
    # SmoothQuant's divisor for each input channel, by which the weights are multiplied.
    smoothing: tuple[float, ...] = ()
    # Sites that quantize the same tensor have the same name here.
    tensor: str = ""


@dataclass(frozen=True)
class Equalization:
    """Cross-layer equalization. The defaults are those of a stored calibration that names none."""

    # A channel's gain is this power of its gap to the largest channel.
    strength: float = 0.5
    crosses_concat: bool = False


@dataclass(frozen=True)
class Calibration:
    sites: tuple[Site, ...] = ()
    # How the scales were chosen, in words.
    method: str = "max calibration"
    # The simulated L2 error of each method that was tried.
    errors: dict[str, float] = field(default_factory=dict)
    equalization: Equalization = Equalization()

    @classmethod
    def read(cls, path: Path) -> "Calibration":
        return from_json(cls, json.loads(path.read_bytes()))

    def write(self, path: Path) -> Path:
        write_atomically(path, json.dumps(to_json(self)).encode())
        return path

    def of_kinds(self, kinds: Collection[str]) -> "Calibration":
        return replace(self, sites=tuple(site for site in self.sites if site.kind in kinds))

    def under(self, settings: Settings) -> "Calibration":
        """The sites that a build with these settings quantizes, unless its recipe says not to."""
        is_wanted = settings.get(QUANTIZE_ATTENTION)
        return replace(
            self, sites=tuple(s for s in self.sites if s.kind != "attention" or is_wanted)
        )

    def without(self, nodes: Collection[str]) -> list[Site]:
        """Return the sites other than `nodes`, and other than those that only fuse with them."""
        return [s for s in self.sites if s.node not in nodes and s.partner not in nodes]


@dataclass(frozen=True)
class QdqForm:
    """How Q/DQ nodes are written, which decides what a TensorRT can fuse."""

    # One pair serves all readers of a tensor. TensorRT 8 fuses only a pair for each reader.
    shares_pairs: bool = False
    # A product's weights are stored as [out, in].
    transposes_weights: bool = False


PLAIN_QDQ = QdqForm()


def quantized_type(precision: object) -> str | None:
    """`int8` for `int8+fp16`."""
    return kind if (kind := str(precision).partition("+")[0]) in _QDQ_TYPES else None


def float_type(precision: object) -> str | None:
    """`fp16` for `int8+fp16` and for `fp16`, and None for `int8`."""
    return None if (kind := str(precision).rpartition("+")[2]) in _QDQ_TYPES else kind
