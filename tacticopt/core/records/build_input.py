"""The model and request that every candidate of one search is built from."""

from dataclasses import dataclass, replace
from pathlib import Path

from tacticopt.core.records.interface import Interface
from tacticopt.core.records.request import Features, Request
from tacticopt.core.records.tensors import ModelInfo


@dataclass(frozen=True)
class BuildInput:
    path: Path
    model: ModelInfo
    request: Request
    plugins: tuple[str, ...]
    # A folder that the candidates share, for rewritten graphs.
    scratch: Path
    # For a build that quantizes: the calibration of the graph with that build's rewrites.
    calibration: Path | None = None

    @property
    def interface(self) -> Interface:
        return Interface(self.model, self.request)

    def for_engine(self) -> "BuildInput":
        """What a builder takes: `model` lists the inputs and outputs that the engine will have."""
        own = self.interface
        return replace(self, model=replace(self.model, inputs=own.inputs, outputs=own.outputs))

    def as_given(self) -> "BuildInput":
        """For an engine with the model's own inputs and outputs."""
        features = replace(self.request.features, input_formats={}, output_formats={})
        request = replace(self.request, input_types={}, output_types={}, features=features)
        return replace(self, request=request)

    def for_reference(self) -> "BuildInput":
        """For an engine that stands in for ONNX Runtime, and so has no builder feature."""
        given = self.as_given()
        # It is loaded as the candidates are, and so must find its plugins where they do.
        features = Features(embed_plugins=self.request.features.embed_plugins)
        return replace(given, request=replace(given.request, features=features))
