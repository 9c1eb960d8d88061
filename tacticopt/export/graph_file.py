"""Writing a candidate's graph as an ONNX file that a user keeps."""

from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import GraphProto, ModelProto

from tacticopt.backends.tensorrt.library import Library
from tacticopt.core.errors import InputError
from tacticopt.core.files import replacing
from tacticopt.core.records.echoes import ECHO_SUFFIX
from tacticopt.model.compatibility import make_compatible
from tacticopt.model.graph import constants
from tacticopt.model.node_names import read_with_node_names
from tacticopt.model.nodes import opset_of
from tacticopt.model.weights import embed_weights, fits_one_file, gather_weights
from tacticopt.store.originals import Originals

_OLDEST_PARSED_OPSET = 7


def read_for(library: Library | None, graph: Path) -> tuple[ModelProto, Path]:
    """The graph as the builder gives it to this parser, and its weights' folder."""
    model, folder = read_with_node_names(graph), graph.parent
    if library is None:
        return model, folder
    if library.misreads_shorthands or 0 < opset_of(model) < _OLDEST_PARSED_OPSET:
        data, folder = make_compatible(graph)
        model = onnx.load_model_from_string(data)
    _rename_echoes(model.graph)
    return model, folder


def _rename_echoes(graph: GraphProto) -> None:
    """Otherwise the parser would rename an input that is also an output."""
    inputs = {value.name for value in graph.input} - constants(graph).keys()
    for value in graph.output:
        if (name := value.name) in inputs:
            value.name += ECHO_SUFFIX
            graph.node.append(onnx.helper.make_node("Identity", [name], [value.name], value.name))


@dataclass(frozen=True)
class GraphFile:
    """A destination. It is checked as it is made, before any work is spent on it."""

    path: Path
    force: bool
    originals: Originals

    def __post_init__(self) -> None:
        if self.path.suffix.lower() != ".onnx":
            raise InputError(f"{self.path} is not an ONNX file's name.", "End --output with .onnx.")
        if file := next((each for each in self.path.parents if each.is_file()), None):
            raise InputError(f"{file} is a file, where a folder is needed.", "Change --output.")
        self._check(self.path)

    def write(self, model: ModelProto, folder: Path) -> list[Path]:
        """Write one file, or `NAME.onnx.data` too if the weights do not fit. `model` is changed."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if fits_one_file(model, folder):
            embed_weights(model, folder)
            with replacing(self.path) as draft:
                draft.write_bytes(model.SerializeToString())
                self.originals.check(self.path, draft)
            return [self.path]
        weights = self.path.with_name(f"{self.path.name}.data")
        self._check(weights)
        # Shape inference reads small constants, and only from the model itself.
        embed_weights(model, folder, only_small=True)
        # Both drafts are whole before either is renamed, and the weights are renamed first.
        with replacing(self.path) as draft, replacing(weights) as weights_draft:
            gather_weights(model, folder, weights_draft, weights.name)
            draft.write_bytes(model.SerializeToString())
            self.originals.check(self.path, draft)
            self.originals.check(weights, weights_draft)
        return [self.path, weights]

    def _check(self, place: Path) -> None:
        if place.is_dir():
            raise InputError(f"{place} is a folder.", "Change --output.")
        self.originals.check_place(place)
        if place.exists() and not self.force:
            raise InputError(f"{place} exists.", "Add --force to replace it, or change --output.")
