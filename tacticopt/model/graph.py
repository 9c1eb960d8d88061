"""Reading a graph as its file has it. Edits, and walks along its tensors, go through `ir_model`."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

if TYPE_CHECKING:
    import onnx_ir as ir

# Shape inference reads small constants (axes, target shapes) and has no use for larger ones.
SMALL_ELEMENTS = 1024
# A Constant node's other attributes, each with the field that holds it and its type.
_LITERALS = {
    "value_float": ("f", "float32"),
    "value_floats": ("floats", "float32"),
    "value_int": ("i", "int64"),
    "value_ints": ("ints", "int64"),
}

DEFAULT_DOMAINS = ("", "ai.onnx")


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for inner in all_graphs(graph):
        yield from inner.node


def all_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    """Every stored tensor: initializers, and the values of attributes."""
    for inner in all_graphs(graph):
        yield from inner.initializer
        for node in inner.node:
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    yield attribute.t
                yield from attribute.tensors


def constants(graph: GraphProto) -> dict[str, TensorProto]:
    """Return one graph's constants by name: initializers, Constant nodes and their Identities."""
    found = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute:
            attribute = node.attribute[0]
            if attribute.name == "value":
                found[node.output[0]] = attribute.t
            elif attribute.name in _LITERALS:
                field, dtype = _LITERALS[attribute.name]
                literal = np.array(getattr(attribute, field), dtype)
                found[node.output[0]] = onnx.numpy_helper.from_array(literal)
        elif node.op_type == "Identity" and node.input[0] in found:
            found[node.output[0]] = found[node.input[0]]
    return found


def is_small(tensor: TensorProto) -> bool:
    return math.prod(tensor.dims) <= SMALL_ELEMENTS


def empty(tensor: TensorProto) -> None:
    """Drop a tensor's data in place, leaving its name, type and shape."""
    tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))


def strip_weights(model: ModelProto) -> None:
    for tensor in all_tensors(model.graph):
        if not is_small(tensor):
            empty(tensor)


def stripped_copy(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    strip_weights(copy)
    return copy


def inferred_types(stripped: ModelProto) -> dict[str, ValueInfoProto]:
    """Each tensor's type and shape, as far as ONNX can work them out."""
    try:
        graph = onnx.shape_inference.infer_shapes(stripped).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        graph = stripped.graph
    values = (v for g in all_graphs(graph) for v in (*g.input, *g.value_info, *g.output))
    return {value.name: value for value in values if value.type.ByteSize()}


def attributes(node: "NodeProto | ir.Node") -> dict[str, Any]:
    if not isinstance(node, NodeProto):
        return {name: each.value for name, each in node.attributes.items()}
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def cast_type(node: NodeProto) -> int | None:
    return next((a.i for a in node.attribute if node.op_type == "Cast" and a.name == "to"), None)


def is_shorthand(node: "NodeProto | ir.Node") -> bool:
    """Whether it is a Constant with `value_int(s)`, or a Shape with `start` or `end`."""
    if node.op_type not in ("Constant", "Shape") or node.domain:
        return False
    names = (
        {a.name for a in node.attribute} if isinstance(node, NodeProto) else set(node.attributes)
    )
    return not names.isdisjoint(("value_int", "value_ints", "start", "end"))


def opset_of(model: ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in DEFAULT_DOMAINS), default=0)
