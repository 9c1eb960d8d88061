"""Where a leak between rows or positions shows, although most inputs keep it from the outputs.

A label stays the same until its scores cross, and a floor under the batch's maximum does nothing
until a value falls below it. The scores and the maximum themselves change at once.
"""

from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
from onnx import ValueInfoProto

from tacticopt.core.records.tensors import ModelInfo
from tacticopt.model.graph import inferred_types, stripped_copy
from tacticopt.model.input_roles import LOOKUPS
from tacticopt.model.ir_model import (
    as_written,
    downstream,
    name_of,
    read_ir,
    readers,
    reads,
    reads_values,
)
from tacticopt.model.node_names import read_with_node_names
from tacticopt.model.roles import SHAPE_INPUTS
from tacticopt.model.weights import save_standalone

_DECISIONS = frozenset(
    {"ArgMax", "ArgMin", "Ceil", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less"}
    | {"LessOrEqual", "Round", "Sign", "TopK"}
)
# What is decided on may be a whole feature map, so only the last few are kept.
_MOST_DECISIONS = 16


class Telltales:
    def __init__(self, path: Path) -> None:
        self._path, self._proto = path, read_with_node_names(path)
        self._graph = as_written(self._proto, path.parent).graph
        self._data = downstream(self._graph.inputs, _passes_values)

    def exposed(self, folder: Path) -> Path:
        """The model with its telltale tensors as further outputs, or itself if it has none."""
        if not (names := self.tensors()):
            return self._path
        self._proto.graph.output.extend(ValueInfoProto(name=name) for name in names)
        save_standalone(self._proto, self._path.parent, path := folder / self._path.name)
        return path

    def tensors(self) -> list[str]:
        """The extremes and totals of the inputs' values, and the floats that are decided on."""
        nodes = list(self._live_nodes())
        summaries = [node.outputs[0] for node in nodes if _summarizes(node)]
        decided = (each for node in nodes if node.op_type in _DECISIONS for each in node.inputs)
        operands = [each for each in decided if each in self._data]
        types = inferred_types(stripped_copy(self._proto)) if operands else {}
        scores = [each for each in operands if _may_be_float(types.get(name_of(each)))]
        found = (*summaries, *scores[:_MOST_DECISIONS])
        own = {*self._graph.inputs, *self._graph.outputs}
        return list(dict.fromkeys(name_of(each) for each in found if each not in own))

    def _live_nodes(self) -> Iterator[ir.Node]:
        """Those through which the inputs' values reach the outputs' values, the last one first."""
        live = set(self._graph.outputs)
        for node in reversed(self._graph):
            if any(each in live and each in self._data for each in node.outputs):
                yield node
                sizes = (node.inputs[at : at + 1] for at in SHAPE_INPUTS.get(node.op_type, ()))
                live |= set(reads(node)).difference(*sizes)


def picking_inputs(path: Path, model: ModelInfo) -> list[str]:
    """The inputs that choose a place among the values of others. There, -1 means the last."""
    places = [
        s.name for s in model.inputs if s.role and s.role.kind == "index" and not s.table_rows
    ]
    if not places:
        return []
    graph = read_ir(path).graph
    data = downstream(graph.inputs, _passes_values)

    def picks(tensor: ir.Value) -> bool:
        uses = readers(downstream([tensor], _passes_values))
        lookups = (node for node, at in uses if at == 1 and node.op_type.startswith(LOOKUPS))
        return any(node.inputs[0] in data for node in lookups)

    return [name_of(each) for each in graph.inputs if each.name in places and picks(each)]


def _passes_values(node: ir.Node, position: int) -> bool:
    """The longest of a batch's lengths may size a mask, and then changes no row's values."""
    return reads_values(node) and position not in SHAPE_INPUTS.get(node.op_type, ())


def _summarizes(node: ir.Node) -> bool:
    has_axes = "axes" in node.attributes or any(node.inputs[1:])
    is_extreme = node.op_type in ("ReduceMax", "ReduceMin")
    return is_extreme or (node.op_type.startswith("Reduce") and not has_axes)


def _may_be_float(value: ValueInfoProto | None) -> bool:
    element = ir.DataType(value.type.tensor_type.elem_type if value else 0)
    return element == ir.DataType.UNDEFINED or element.is_floating_point()
