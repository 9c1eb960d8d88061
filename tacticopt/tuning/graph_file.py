"""Writing a candidate's graph as an ONNX file that a user keeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import ModelProto

from tacticopt.backends.tensorrt.library import Library
from tacticopt.core.errors import InputError
from tacticopt.core.files import replacing
from tacticopt.core.tensors import ModelInfo
from tacticopt.model.compatibility import make_compatible
from tacticopt.model.node_names import read_with_node_names
from tacticopt.model.nodes import opset_of
from tacticopt.model.weights import embed_weights, fits_one_file, gather_weights

_OLDEST_PARSED_OPSET = 7


def files_of(model: ModelInfo, path: Path) -> list[Path]:
    return [path, *(path.parent / name for name in model.weight_files)]


def read_for(library: Library | None, graph: Path) -> tuple[ModelProto, Path]:
    """The graph in the spelling that the builder gives this parser, and its weights' folder."""
    model = read_with_node_names(graph)
    if library and (library.misreads_shorthands or 0 < opset_of(model) < _OLDEST_PARSED_OPSET):
        data, folder = make_compatible(graph)
        return onnx.load_model_from_string(data), folder
    return model, graph.parent


@dataclass(frozen=True)
class GraphFile:
    """A destination. It is checked as it is made, before any work is spent on it."""

    path: Path
    force: bool
    # The files that the graph is made from, which not even `force` replaces.
    sources: Sequence[Path]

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
            return [self.path]
        weights = self.path.with_name(f"{self.path.name}.data")
        self._check(weights)
        # Shape inference reads small constants, and only from the model itself.
        embed_weights(model, folder, only_small=True)
        # Both drafts are whole before either is renamed, and the weights are renamed first.
        with replacing(self.path) as draft, replacing(weights) as weights_draft:
            gather_weights(model, folder, weights_draft, weights.name)
            draft.write_bytes(model.SerializeToString())
        return [self.path, weights]

    def _check(self, place: Path) -> None:
        if place.is_dir():
            raise InputError(f"{place} is a folder.", "Change --output.")
        if not place.exists():
            return
        if any(each.exists() and place.samefile(each) for each in self.sources):
            raise InputError(
                f"{place} is one of the files that this graph is made from.", "Change --output."
            )
        if not self.force:
            raise InputError(f"{place} exists.", "Add --force to replace it, or change --output.")
