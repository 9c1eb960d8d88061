"""The model and request that every candidate of one search is built from."""

from dataclasses import dataclass, replace
from pathlib import Path

from tacticopt.core.records.interface import Interface
from tacticopt.core.records.packing import PACKED_PREFIX, Packing
from tacticopt.core.records.request import Features, Request
from tacticopt.core.records.tensors import ModelInfo, TensorSpec, accepted_range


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
    # In front of the names of the files that a build writes.
    prefix: str = ""

    @property
    def interface(self) -> Interface:
        return Interface(self.model, self.request)

    def for_engine(self) -> "BuildInput":
        """What a builder takes: `model` lists the inputs and outputs that the engine will have."""
        own = self.interface
        return replace(self, model=replace(self.model, inputs=own.inputs, outputs=own.outputs))

    def for_packed_engine(self, packing: Packing) -> "BuildInput":
        """Like `for_engine`, whose result this takes, with the two inputs that packing adds."""
        mask = next(spec for spec in self.model.inputs if spec.name == packing.mask.name)
        ranges = packing.ranges(accepted_range(mask, self.request.shapes))
        specs = (TensorSpec(name, "int32", (None, None)) for name in ranges)
        model = replace(self.model, inputs=(*self.model.inputs, *specs))
        request = replace(self.request, shapes=self.request.shapes | ranges, served=())
        return replace(self, model=model, request=request, prefix=PACKED_PREFIX)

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
