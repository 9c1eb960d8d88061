"""Finding the FP32 tensors, even downstream of a plugin, where ONNX's type inference stops."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, TypeVar

import onnx
from onnx import ModelProto, NodeProto, TensorProto
from onnx.defs import OpSchema

from tacticopt.model.graph import (
    DEFAULT_DOMAINS,
    all_graphs,
    all_nodes,
    constants,
    opset_of,
    stripped_copy,
)

if TYPE_CHECKING:
    import onnx_ir as ir

# A tensor, or its name.
_End = TypeVar("_End")


def float_tensors(model: ModelProto, types: dict[str, set[int]] | None = None) -> set[str]:
    """The names of the tensors that are known to be FP32. `types` are its `element_types`."""
    types = types or element_types(model)
    floats = {name for name, found in types.items() if found == {TensorProto.FLOAT}}
    others = types.keys() - floats
    opset = opset_of(model)
    ties: dict[str, list[list[str]]] = defaultdict(list)
    for node in all_nodes(model.graph):
        for group in tied_tensors(node, node.input, node.output, opset):
            for name in group:
                ties[name].append(group)
    frontier = list(floats)
    while frontier:
        for group in ties.pop(frontier.pop(), ()):
            found = set(group) - floats - others
            floats |= found
            frontier += found
            # Visit each group only once, since a Concat may have thousands of inputs.
            group.clear()
    return floats


def tied_tensors(
    node: "NodeProto | ir.Node", inputs: Sequence[_End], outputs: Sequence[_End], opset: int
) -> list[list[_End]]:
    """A node's inputs and outputs, in groups that the standard requires to have one type."""
    if node.domain not in DEFAULT_DOMAINS or not (schema := _schema(node.op_type, opset)):
        return []
    groups: dict[str, list[_End]] = defaultdict(list)
    for names, declared in ((inputs, schema.inputs), (outputs, schema.outputs)):
        for position, name in enumerate(names if declared else ()):
            # The last declared parameter may be variadic.
            parameter = declared[min(position, len(declared) - 1)]
            if name and parameter.is_homogeneous:
                groups[parameter.type_str].append(name)
    return list(groups.values())


@cache
def _schema(operator: str, opset: int) -> OpSchema | None:
    return onnx.defs.get_schema(operator, opset) if onnx.defs.has(operator, opset) else None


def element_types(model: ModelProto) -> dict[str, set[int]]:
    """The types that ONNX infers. Two branches or loops may each have a tensor of one name."""
    found: dict[str, set[int]] = {}
    for graph in all_graphs(onnx.shape_inference.infer_shapes(stripped_copy(model)).graph):
        values = (*graph.input, *graph.value_info, *graph.output)
        types = {value.name: value.type.tensor_type.elem_type for value in values}
        types |= {name: tensor.data_type for name, tensor in constants(graph).items()}
        for name, element_type in types.items():
            if element_type != TensorProto.UNDEFINED:
                found.setdefault(name, set()).add(element_type)
    return found
