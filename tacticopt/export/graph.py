"""`export --format onnx`: the graph that an entry's engine was built from."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import GraphProto

from tacticopt.backends.tensorrt.release import Release
from tacticopt.backends.tensorrt.trtexec import Trtexec, command_for_graph
from tacticopt.core.errors import InputError
from tacticopt.core.files import sha256_file
from tacticopt.core.records.build_input import Source
from tacticopt.core.records.knobs import PRECISION, Settings
from tacticopt.core.records.profiles import Profile
from tacticopt.core.records.recipe import CALIBRATION_FILE, Recipe, eight_bit_type
from tacticopt.core.records.record import EXPERT, Record
from tacticopt.export.graph_file import GraphFile, read_for
from tacticopt.model.graph import all_nodes
from tacticopt.model.node_names import descendants_of, required_types
from tacticopt.rewrites.pipeline import model_for, with_interface
from tacticopt.rewrites.precision.guards import is_marked
from tacticopt.rewrites.registry import rewrites_in
from tacticopt.store.entry import Entry
from tacticopt.store.originals_part import originals_of


@dataclass(frozen=True)
class WinnerGraph:
    files: list[Path]
    rewrites: list[str]
    settings: Settings
    profiles: list[Profile]
    # None for an entry of the CPU.
    build: Trtexec | None


def export_graph(entry: Entry, model: Path, output: Path, force: bool) -> WinnerGraph:
    record, settings = entry.record, entry.record.outcome.settings
    destination = GraphFile(output, force, originals_of([entry], [model]))
    profiles = list(record.build.profiles)
    if record.target.backend == "cpu":
        with tempfile.TemporaryDirectory() as scratch:
            source = Source(model, record.model, record.request, (), Path(scratch))
            files = destination.write(*read_for(None, with_interface(source, model)))
        return WinnerGraph(files, [], settings, profiles, None)
    library = Release(record.target.backend, record.target.version)
    capability = tuple(map(int, (record.target.compute_capability or "0.0").split(".")))
    kinds = library.quantizable((capability[0], capability[1]))
    quantizes = eight_bit_type(settings[PRECISION]) and not record.model.quantized
    if quantizes and entry.has_stand_ins:
        raise InputError(
            "This copy of the entry lacks its calibration, which tells of the real inputs.",
            "Export the graph where the entry was tuned, or its archive with --with-inputs.",
        )
    calibration = entry.verified(CALIBRATION_FILE) if quantizes else None
    recipe = record.winner.recipe
    with tempfile.TemporaryDirectory() as scratch:
        source = Source(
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
        doubts = _doubts(record.winner.graph_sha256, path)
        written, folder = read_for(library, path)
        files = destination.write(written, folder)
    in_fp32 = set() if record.build.is_strongly_typed else _fp32_layers(written.graph, recipe)
    rules = () if record.build.is_strongly_typed else record.request.features.layer_precisions
    fixed, required = _fixed_inputs(written.graph), required_types(written.graph, rules)
    build = command_for_graph(record, output, fixed, sorted(in_fp32), required)
    rewrites = [spec.knob for spec in rewrites_in(settings)]
    build = replace(build, notes=(*build.notes, *doubts))
    return WinnerGraph(files, rewrites, settings, profiles, build)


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
    return record.winner.settings in own and not record.winner.recipe.fp32_nodes


def _fp32_layers(graph: GraphProto, recipe: Recipe) -> set[str]:
    guarded = {node.name for node in all_nodes(graph) if node.name and is_marked(node)}
    return guarded | descendants_of(recipe.fp32_nodes, graph)


def _fixed_inputs(graph: GraphProto) -> set[str]:
    """The inputs with no open dimension. Constant folding writes single sizes into the graph."""
    return {
        value.name
        for value in graph.input
        if all(dim.dim_value > 0 for dim in value.type.tensor_type.shape.dim)
    }
