"""What a front end makes of a model: an ONNX file, and what to compare that file with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tacticopt.core.records.tensors import Shape

if TYPE_CHECKING:
    from tacticopt.frontends.assumptions import Assumption
    from tacticopt.frontends.eager import Eager


@dataclass(frozen=True)
class Original:
    """The module that a file was exported from."""

    eager: "Eager"
    # For a module from `torch.jit.trace`: those that it may have been traced from.
    sources: list["Eager"]
    # Those of the export's trace for None, or else of a new trace at the given shapes.
    assumptions: Callable[[Mapping[str, Shape] | None], list["Assumption"]]


@dataclass(frozen=True)
class Export:
    # A hash of all that the trace leaves out: other branches, attributes and globals.
    behaviour: str | None
    # It may have to load the model, so an export that has passed before does not call it.
    original: Callable[[], Original]


@dataclass(frozen=True)
class ModelFile:
    path: Path
    # The keywords of `search` that take another value for this file.
    changes: Mapping[str, Any] = field(default_factory=dict)
    export: Export | None = None
