"""What a cut leaves of a model: the graphs that run before and after its engine."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from onnx import ModelProto, TensorProto, helper

from tacticopt.core.errors import InputError
from tacticopt.core.records.commands import cut_options
from tacticopt.core.records.tensors import TensorSpec, Whole
from tacticopt.core.text import counted
from tacticopt.cuts.keeping import find_graph, find_whole
from tacticopt.cuts.probing import inner_specs
from tacticopt.cuts.wiring import Piece, Wiring, declaration
from tacticopt.data.synthetic import make_inputs
from tacticopt.export.graph import GraphFile, WinnerGraph, export_graph
from tacticopt.model.graph import all_graphs
from tacticopt.store.entry import Entry
from tacticopt.store.originals import originals_of

BEFORE, AFTER = "before", "after"


def export_graphs(
    entry: Entry, model: str | None, reference: str, output: Path, force: bool
) -> WinnerGraph:
    """The winner's graph as `x.onnx`, and for a part `x.before.onnx` and `x.after.onnx` too."""
    path = find_graph(entry, model, reference)
    if not entry.record.model.whole:
        return export_graph(entry, path, output, force)
    whole = find_whole(entry, model, reference)
    # All is checked before any file is written.
    GraphFile(output, force, originals := originals_of([entry], [Path(whole.path)]))
    sides, notices = _remainder(entry, whole)
    files = {
        side: GraphFile(output.with_suffix(f".{side}.onnx"), force, originals) for side in sides
    }
    graph = export_graph(entry, path, output, force)
    written = [files[side].write(sides[side], Path(whole.path).parent) for side in sides]
    return replace(
        graph,
        files=[*graph.files, *chain.from_iterable(written)],
        remainder={side: file.path.absolute() for side, file in files.items()},
        notices=notices,
    )


def _remainder(entry: Entry, whole: Whole) -> tuple[dict[str, ModelProto], list[str]]:
    record, wiring = entry.record, Wiring(Path(whole.path))
    starts, ends = record.request.starts, [spec.name for spec in record.model.outputs]
    earlier, within = wiring.made_for(starts), wiring.made_for(ends, starts) - {*ends}
    handed = {*earlier, *ends}
    rest = [name for name in wiring.outputs if name not in ends]
    if {*ends} <= {*wiring.outputs}:
        # To choose among the model's outputs is to do without those that need the engine's work.
        rest = [name for name in rest if within.isdisjoint(wiring.made_for([name], handed))]
    after = wiring.piece([name for name in rest if name not in earlier], handed)
    notices = list(_repeated_work(wiring, after, within, ends))
    # Tensors that skip the engine are handed on, since random ones cannot be made again.
    passed = [name for name in (*starts, *after.inputs, *rest) if name in earlier]
    pieces = {BEFORE: wiring.piece(list(dict.fromkeys(passed))), AFTER: after}
    specs = [*record.model.inputs, *record.model.outputs]
    known = {*wiring.inputs, *(spec.name for spec in specs)}
    if unknown := [name for name in pieces[BEFORE].outputs if name not in known]:
        ranges = record.request.outer_shapes | record.request.shapes
        is_sized = all(spec.name in ranges for spec in whole.model.inputs if spec.is_dynamic)
        sets = make_inputs(whole.model.inputs, ranges) if is_sized else []
        found = inner_specs(wiring, unknown, whole.model.inputs, sets, record.plugins)
        specs += map(_unnamed, found)
    declared = {spec.name: declaration(spec) for spec in specs if spec.name in wiring.makers}
    halves = {*record.request.input_types, *record.request.output_types}
    graphs = {side: wiring.extract(each, declared) for side, each in pieces.items() if each.outputs}
    for graph in graphs.values():
        _as_halves(graph, halves.intersection(wiring.makers))
    return graphs, notices


def _unnamed(spec: TensorSpec) -> TensorSpec:
    """Its dimensions were named apart from the engine's, and might clash with those."""
    return replace(spec, dims=tuple(dim if isinstance(dim, int) else None for dim in spec.dims))


def _repeated_work(
    wiring: Wiring, after: Piece, within: set[str], ends: list[str]
) -> Iterator[str]:
    places = wiring.needed_for(after.outputs, after.inputs)
    again = {place for place in places if within.intersection(wiring.makes[place])}
    if not again:
        return
    read = {name for place in places if place not in again for name in wiring.reads[place]}
    wanted = sorted(within & {*read, *after.outputs}, key=wiring.makers.__getitem__)
    cause = f"What comes after the engine also reads {', '.join(map(repr, wanted))} from within it"
    cure = f"Search with: {cut_options((), [*ends, *wanted])}"
    if any(map(wiring.is_random, again)):
        raise InputError(f"{cause}, and random numbers cannot be drawn again.", cure)
    yield f"{cause}, and so repeats {counted(len(again), 'node')} of the engine. {cure}"


def _as_halves(model: ModelProto, halves: Collection[str]) -> None:
    """The engine takes or returns these in FP16. Each keeps its name at the graph's edge."""
    graph = model.graph
    for value in (each for each in (*graph.input, *graph.output) if each.name in halves):
        name, inner, kind = value.name, f"{value.name}/as_given", value.type.tensor_type
        for each in all_graphs(graph):
            for names in (names for node in each.node for names in (node.input, node.output)):
                names[:] = [inner if own == name else own for own in names]
        if any(each.name == name for each in graph.input):
            graph.node.insert(0, helper.make_node("Cast", [name], [inner], to=kind.elem_type))
        else:
            graph.node.append(helper.make_node("Cast", [inner], [name], to=TensorProto.FLOAT16))
        kind.elem_type = TensorProto.FLOAT16
