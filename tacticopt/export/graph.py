"""Writing an ONNX file that a user keeps: a candidate's graph, or a stored engine's."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import GraphProto, ModelProto

from tacticopt.backends.tensorrt.library import Library, Release
from tacticopt.backends.tensorrt.trtexec import Trtexec, command_for_graph
from tacticopt.core.errors import BackendError, InputError
from tacticopt.core.files import replacing, sha256_file
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.formats import ECHO_SUFFIX
from tacticopt.core.records.knobs import PRECISION, Settings
from tacticopt.core.records.profiles import Profile
from tacticopt.core.records.recipe import CALIBRATION_FILE, Recipe, quantized_type
from tacticopt.core.records.record import EXPERT, Record
from tacticopt.model.compatibility import make_compatible
from tacticopt.model.graph import all_nodes, opset_of
from tacticopt.model.ir_model import as_written, named_node
from tacticopt.model.node_names import descendants_of, read_with_node_names, required_types
from tacticopt.model.normalize import OLDEST_PARSED_OPSET
from tacticopt.model.weights import embed_weights, fits_one_file, gather_weights
from tacticopt.rewrites.pipeline import canonical_graph, model_for, with_interface
from tacticopt.rewrites.precision.guards import is_marked
from tacticopt.rewrites.registry import rewrites_in
from tacticopt.store.entry import Entry
from tacticopt.store.originals import Originals, originals_of


@dataclass(frozen=True)
class WinnerGraph:
    files: list[Path]
    rewrites: list[str]
    settings: Settings
    profiles: list[Profile]
    # None for an entry of the CPU.
    build: Trtexec | None
    # For a part of a model: the graphs that run `before` and `after` it.
    remainder: dict[str, Path] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


def export_graph(entry: Entry, model: Path, output: Path, force: bool) -> WinnerGraph:
    record, settings = entry.record, entry.record.outcome.settings
    destination = GraphFile(output, force, originals_of([entry], [model]))
    profiles = list(record.build.profiles)
    if record.target.backend == "cpu":
        with tempfile.TemporaryDirectory() as scratch:
            source = BuildInput(model, record.model, record.request, (), Path(scratch))
            files = destination.write(*read_for(None, with_interface(source, model)))
        return WinnerGraph(files, [], settings, profiles, None)
    library = Release(record.target.backend, record.target.version)
    capability = tuple(map(int, (record.target.compute_capability or "0.0").split(".")))
    kinds = library.quantizable((capability[0], capability[1]))
    quantizes = quantized_type(settings[PRECISION]) and not record.model.quantized
    if quantizes and entry.has_stand_ins:
        raise InputError(
            "This copy of the entry lacks its calibration, which tells of the real inputs.",
            "Export the graph where the entry was tuned, or its archive with --with-inputs.",
        )
    calibration = entry.verified(CALIBRATION_FILE) if quantizes else None
    recipe = record.winner.recipe
    with tempfile.TemporaryDirectory() as scratch:
        source = BuildInput(
            model, record.model, record.request, record.plugins, Path(scratch), calibration
        )
        path = model_for(
            source,
            settings,
            recipe,
            record.build.is_strongly_typed,
            kinds,
            unparsed=library.unparsed_operators,
            qdq_form=record.build.qdq_form,
            plain_flag=_is_expert(record),
        )
        path = _as_parsed(source, path, record.winner.graph_sha256)
        doubts = _doubts(record.winner.graph_sha256, path)
        written, folder = read_for(library, path)
        files = destination.write(written, folder)
    in_fp32 = set() if record.build.is_strongly_typed else _fp32_layers(written.graph, recipe)
    rules = () if record.build.is_strongly_typed else record.request.features.layer_precisions
    fixed, required = _fixed_inputs(written.graph), required_types(written.graph, rules)
    build = command_for_graph(record, output, fixed, sorted(in_fp32), required)
    rewrites = [spec.knob for spec in rewrites_in(settings)]
    if doubts:
        build = replace(build, notes=(*build.notes, *doubts), builds_winner=False)
    return WinnerGraph(files, rewrites, settings, profiles, build)


def _as_parsed(source: BuildInput, graph: Path, built_from: str | None) -> Path:
    """A parser that refused the graph was given it with its constants folded."""
    if built_from not in (None, sha256_file(graph)):
        with suppress(BackendError):
            if sha256_file(folded := canonical_graph(source, graph)) == built_from:
                return folded
    return graph


def _doubts(built_from: str | None, graph: Path) -> list[str]:
    """The graph is written anew, by code that may have changed since the engine was built."""
    cure = "For a graph whose accuracy and speed are measured, search again with --force."
    if built_from is None:
        return [f"This entry has no hash of its engine's graph, so this one may differ. {cure}"]
    if built_from != sha256_file(graph):
        return [f"This graph differs from the one that the engine was built from. {cure}"]
    return []


def _is_expert(record: Record) -> bool:
    """Whether the winner has the expert baseline's settings, whose graph gets no guards."""
    expert = record.outcome.baselines.get(EXPERT)
    own = (trial.settings for trial in record.trials if expert and trial.number == expert.trial)
    return record.winner.settings in own and not record.winner.recipe.edits_graph


def _fp32_layers(graph: GraphProto, recipe: Recipe) -> set[str]:
    guarded = {node.name for node in all_nodes(graph) if node.name and is_marked(node)}
    return guarded | descendants_of(recipe.fp32_nodes, graph)


def _fixed_inputs(graph: GraphProto) -> set[str]:
    """The inputs with no dynamic dimension. Constant folding writes single sizes into the graph."""
    return {
        value.name
        for value in graph.input
        if all(dim.dim_value > 0 for dim in value.type.tensor_type.shape.dim)
    }


def read_for(library: Library | None, graph: Path) -> tuple[ModelProto, Path]:
    """The graph as the builder gives it to this parser, and its weights' folder."""
    model, folder = read_with_node_names(graph), graph.parent
    if library is None:
        return model, folder
    if library.misreads_shorthands or 0 < opset_of(model) < OLDEST_PARSED_OPSET:
        data, folder = make_compatible(graph)
        model = onnx.load_model_from_string(data)
    return _with_echoes_renamed(model, folder), folder


def _with_echoes_renamed(proto: ModelProto, folder: Path) -> ModelProto:
    """Otherwise the parser would rename an input that is also an output."""
    if {value.name for value in proto.graph.input}.isdisjoint(v.name for v in proto.graph.output):
        return proto
    model = as_written(proto, folder)
    for position, value in enumerate(list(model.graph.outputs)):
        if value.is_graph_input():
            model.graph.append(
                copy := named_node("Identity", [value], f"{value.name}{ECHO_SUFFIX}")
            )
            echo = model.graph.outputs[position] = copy.outputs[0]
            echo.type, echo.shape = value.type, value.shape
    return ir.to_proto(model)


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
