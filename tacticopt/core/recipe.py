"""What shapes an engine besides its settings, and which no builder flag reaches."""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tacticopt.core.files import write_atomically
from tacticopt.core.serial import from_json, to_json
from tacticopt.core.units import counted

# The precisions that a search may quantize a model to, alone or with FP16 for the other layers.
EIGHT_BITS = ("int8", "fp8")
CALIBRATION_FILE = "calibration.json"

SiteKind = Literal["stem", "depthwise", "convolution", "product", "residual"]


@dataclass(frozen=True)
class Tactic:
    """One way to compute one layer."""

    # TensorRT's own number for it, in hexadecimal.
    id: str
    # What else it takes to ask for it: its implementation and formats, or a timing cache's key.
    place: str
    # The kernel's name, where TensorRT tells.
    kernel: str = ""


@dataclass(frozen=True)
class Recipe:
    # Nodes of the user's model that stay FP32, with any node that a rewrite makes of them.
    fp32_nodes: tuple[str, ...] = ()
    # Nodes that an 8-bit build leaves out.
    unquantized: tuple[str, ...] = ()
    # By layer. An empty table forces nothing, and asks the builder what it chose from.
    tactics: dict[str, Tactic] | None = None

    @property
    def for_accuracy(self) -> "Recipe":
        """The part that holds whatever the other settings are."""
        return replace(self, tactics=None)

    def in_short(self) -> list[str]:
        parts = (
            (self.fp32_nodes, "node", "in FP32"),
            (self.unquantized, "node", "not quantized"),
            (self.tactics, "tactic", "pinned"),
        )
        return [f"{counted(len(items), noun)} {how}" for items, noun, how in parts if items]


NO_RECIPE = Recipe()


@dataclass(frozen=True)
class Site:
    """A node that can take an 8-bit input, as calibration found it."""

    node: str
    kind: SiteKind
    # Which of its inputs.
    position: int
    # The input's largest magnitude.
    peak: float
    # The power of the rounding noise against that of the signal, by type.
    noise: dict[str, float]
    # Multiplications in one inference.
    work: float
    # The input's mean and largest magnitude by channel, where it has channels.
    means: tuple[float, ...] = ()
    peaks: tuple[float, ...] = ()
    # For a residual addition, the convolution that it fuses with.
    partner: str | None = None
    # The input's elements.
    size: float = 0.0


@dataclass(frozen=True)
class Calibration:
    sites: tuple[Site, ...] = ()

    @classmethod
    def read(cls, path: Path) -> "Calibration":
        return from_json(cls, json.loads(path.read_bytes()))

    def write(self, path: Path) -> Path:
        write_atomically(path, json.dumps(to_json(self)).encode())
        return path

    def of_kinds(self, kinds: Collection[str]) -> "Calibration":
        return Calibration(tuple(site for site in self.sites if site.kind in kinds))

    def without(self, nodes: Collection[str]) -> list[Site]:
        """A residual addition gains nothing once its convolution is left out."""
        return [s for s in self.sites if s.node not in nodes and s.partner not in nodes]


def eight_bit_type(precision: object) -> str | None:
    """`int8` for `int8+fp16`."""
    return kind if (kind := str(precision).partition("+")[0]) in EIGHT_BITS else None


def float_type(precision: object) -> str | None:
    """`fp16` for `int8+fp16` and for `fp16`, and None for `int8`."""
    return None if (kind := str(precision).rpartition("+")[2]) in EIGHT_BITS else kind
