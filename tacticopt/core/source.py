"""The model and request that every candidate of one search is built from."""

from dataclasses import dataclass
from pathlib import Path

from tacticopt.core.request import Request
from tacticopt.core.tensors import ModelInfo


@dataclass(frozen=True)
class Source:
    path: Path
    model: ModelInfo
    request: Request
    plugins: tuple[str, ...]
    # A folder that the candidates share, for rewritten graphs.
    scratch: Path
    # For a build that quantizes: the calibration of the graph with that build's rewrites.
    calibration: Path | None = None
