"""What a graph does with its inputs and outputs, which decides how they are made and judged."""

from onnx import GraphProto, NodeProto

from tacticopt.core.tensors import Selection
from tacticopt.model.graph import Flow, all_graphs, all_nodes, carries_values, constants

# Operators that hand the values of their first input on, rearranged or converted.
_MOVERS = frozenset(
    {"Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"}
    | {"Tile", "Transpose", "Unsqueeze"}
)
_ARITHMETIC = frozenset({"Add", "Concat", "Div", "Max", "Min", "Mul", "Sub", "Where"})
# The inputs whose values decide the shape of an operator's output.
_SHAPE_INPUTS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (3,),
    "Slice": (1, 2, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
}


class Roles:
    def __init__(self, graph: GraphProto) -> None:
        self._flow = Flow(graph)
        self._constants = {
            name: tensor for inner in all_graphs(graph) for name, tensor in constants(inner).items()
        }
        pickers: dict[Selection, list[str]] = {"nms": [], "topk": []}
        for node in all_nodes(graph):
            if node.op_type == "NonMaxSuppression" or "NMS" in node.op_type:
                pickers["nms"].extend(node.output)
            elif node.op_type == "TopK":
                pickers["topk"].extend(node.output)
        self._picked = {
            kind: self._flow.reach(names, carries_values) for kind, names in pickers.items()
        }

    def table_rows(self, name: str) -> int | None:
        """The size of the smallest table that an integer input indexes."""
        sizes = []
        for node, position in self._flow.readers(self._flow.reach([name], _keeps_values)):
            if node.op_type == "Gather" and position == 1 and node.input[0] in self._constants:
                axis = next((a.i for a in node.attribute if a.name == "axis"), 0)
                sizes.append(self._constants[node.input[0]].dims[axis])
        return min(sizes, default=None)

    def holds_shape(self, name: str) -> bool:
        return any(
            position in _SHAPE_INPUTS.get(node.op_type, ())
            for node, position in self._flow.readers(self._flow.reach([name], _keeps_values))
        )

    def selection(self, name: str) -> Selection | None:
        return next((kind for kind, names in self._picked.items() if name in names), None)


def _keeps_values(node: NodeProto, position: int) -> bool:
    return node.op_type in _ARITHMETIC or (node.op_type in _MOVERS and position == 0)
