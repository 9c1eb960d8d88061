"""The roles of inputs and outputs: table indexes, shape tensors, masks, and TopK or NMS results.

Whether a mask's ones keep values or hide them differs among models, and names seldom tell.

The roles decide how synthetic inputs are generated and how outputs are compared.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np
import onnx_ir as ir
from onnx import ValueInfoProto

from tacticopt.core.records.tensors import Array, Selection
from tacticopt.model.graph import SMALL_ELEMENTS, attributes
from tacticopt.model.ir_model import Tensor, downstream, name_of, readers, stored_tensors

# Data movement operators: they pass on their first input's values, rearranged or cast.
MOVERS = frozenset(
    {"Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"}
    | {"Pad", "Tile", "Transpose", "Unsqueeze"}
)
_ARITHMETIC = frozenset(
    {"Abs", "Add", "Ceil", "Clip", "Concat", "Div", "Floor", "Max", "Min", "Mod", "Mul"}
    | {"ReduceMax", "ReduceMin", "Round", "Sub", "Where"}
)
# These operators propagate sizes too, but their results are no longer table indexes.
_SIZE_ARITHMETIC = frozenset(
    {"CumSum", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Neg", "Not", "Pow"}
    | {"ReduceProd", "ReduceSum", "Sqrt"}
)
_LOOKUPS = frozenset({"Gather", "GatherElements"})
# The inputs whose values decide the shape of an operator's output.
SHAPE_INPUTS = {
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

# A score that is lowered by this much is hidden from a Softmax.
_PENALTY = -100

# The one value that a tensor holds: None for data, and NaN for a constant that is not known.
Fill = Callable[[Tensor], float | None]
# Runs shape inference, and gives its results by name.
Inferred = Callable[[], Mapping[str, ValueInfoProto]]


class Roles:
    def __init__(self, model: ir.Model, inferred: Inferred) -> None:
        """`inferred` is called only for a table that is no constant."""
        self._inferred = inferred
        self._constants = stored_tensors(model)
        pickers: dict[Selection, list[Tensor]] = {"nms": [], "topk": []}
        for node in model.graph.all_nodes():
            if node.op_type == "NonMaxSuppression" or "NMS" in node.op_type:
                pickers["nms"].extend(node.outputs)
            elif node.op_type == "TopK":
                pickers["topk"].extend(node.outputs)
        self._picked = {kind: downstream(results) for kind, results in pickers.items()}

    def table_rows(self, ids: Tensor) -> int | None:
        """How many ids, from 0 up, stay inside every table that an integer input indexes."""
        counts = []
        # Each tensor that the ids reach, as scale * id + shift. None where the shift is unknown.
        reached: dict[Tensor, tuple[int, int | None]] = {ids: (1, 0)}
        frontier = [ids]
        while frontier:
            scale, shift = reached[tensor := frontier.pop()]
            for node, position in readers([tensor]):
                if node.op_type in _LOOKUPS and position == 1 and (rows := self._rows(node)):
                    # A shift by the table's whole size is how exporters wrap negative ids.
                    counts.append(1 if shift is None else (rows - 1 - shift % rows) // scale + 1)
                elif _keeps_values(node, position):
                    fresh = [output for output in node.outputs if output not in reached]
                    reached |= dict.fromkeys(fresh, self._moved(node, position, scale, shift))
                    frontier += fresh
        return min(counts, default=None)

    def holds_shape(self, tensor: Tensor) -> bool:
        return any(
            position in SHAPE_INPUTS.get(node.op_type, ())
            for node, position in readers(downstream([tensor], _keeps_sizes))
        )

    def selection(self, tensor: Tensor) -> Selection | None:
        return next((kind for kind, picked in self._picked.items() if tensor in picked), None)

    def _rows(self, lookup: ir.Node) -> int | None:
        table = lookup.inputs[0]
        if table in self._constants:
            dims = list(self._constants[table].shape.numpy())
        else:
            declared = self._inferred().get(name_of(table), ValueInfoProto())
            dims = [dim.dim_value for dim in declared.type.tensor_type.shape.dim]
        axis: int = attributes(lookup).get("axis", 0)
        return dims[axis] if -len(dims) <= axis < len(dims) and dims[axis] > 0 else None

    def _moved(
        self, node: ir.Node, position: int, scale: int, shift: int | None
    ) -> tuple[int, int | None]:
        if node.op_type not in ("Add", "Mul") or len(node.inputs) != 2 or shift is None:
            return scale, shift
        operand = self._largest(node.inputs[1 - position])
        if node.op_type == "Add":
            return scale, None if operand is None else shift + max(0, operand)
        # A factor that is not a constant is a mask.
        factor = max(1, operand or 1)
        return scale * factor, shift * factor

    def _largest(self, tensor: Tensor) -> int | None:
        array = small_array(self._constants.get(tensor))
        return None if array is None else int(array.max())


def small_array(tensor: ir.TensorProtocol | None, may_be_infinite: bool = False) -> Array | None:
    """The values of a constant of a stripped model, if it still has any and they are numbers."""
    if tensor is not None and tensor.size <= SMALL_ELEMENTS:
        # A damaged one is left for the back end to refuse.
        with suppress(KeyError, TypeError, ValueError):
            array = tensor.numpy()
            return array if array.size and (may_be_infinite or np.isfinite(array).all()) else None
    return None


def _keeps_sizes(node: ir.Node, position: int) -> bool:
    leaves_a_branch = node.op_type == "If" and position == -1
    return leaves_a_branch or node.op_type in _SIZE_ARITHMETIC or _keeps_values(node, position)


def _keeps_values(node: ir.Node, position: int) -> bool:
    return node.op_type in _ARITHMETIC or (node.op_type in MOVERS and position == 0)


def keeping_value(mask: Tensor, fill: Fill) -> int | None:
    """The mask's value where nothing is hidden: 0 or 1, or None unless all of its uses agree."""
    votes = set()
    is_turned = {mask: False}
    frontier = [mask]
    for tensor in frontier:
        for node, position in readers([tensor]):
            others = [fill(each) for at, each in enumerate(node.inputs) if at != position]
            if (turns := _turns(node, position, others)) is not None:
                fresh = [output for output in node.outputs if output not in is_turned]
                is_turned |= dict.fromkeys(fresh, is_turned[tensor] != turns)
                frontier += fresh
            elif (keeps := _keeps(node, position, others)) is not None:
                votes.add(int(keeps != is_turned[tensor]))
    return votes.pop() if len(votes) == 1 else None


def _turns(node: ir.Node, position: int, others: list[float | None]) -> bool | None:
    """Whether its result is the mask turned over, or None if that is no mask."""
    if node.op_type in MOVERS | {"And", "Or", "Resize"}:
        return False if position == 0 or node.op_type in ("And", "Or") else None
    if node.op_type == "Not" or (node.op_type, position, others) == ("Sub", 1, [1]):
        return True
    if len(others) != 1 or (bound := others[0]) is None or not 0 <= bound <= 1:
        return None
    if node.op_type == "Equal":
        return bound == 0
    return (node.op_type == "Less") != position if node.op_type in ("Greater", "Less") else None


def _keeps(node: ir.Node, position: int, others: list[float | None]) -> bool | None:
    """Whether it keeps values where the mask is 1, or None if it applies no mask."""
    if any(math.isnan(each or 0) for each in others):
        return None
    if node.op_type == "Mul" and len(others) == 1:
        return True if others[0] is None else False if others[0] < _PENALTY else None
    if (node.op_type, position, len(others)) != ("Where", 0, 2) or others[0] == others[1]:
        return None
    chosen, otherwise = others
    return chosen is None or (otherwise is not None and chosen > otherwise)
