"""Writing operators that a TensorRT cannot parse or build in simpler ones, at any precision.

ONNX defines most of them as functions of others. The rest are in `plain_forms`.
"""

import json
from collections.abc import Collection
from pathlib import Path

import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper

from tacticopt.model import trt8_workarounds
from tacticopt.model.graph import (
    FreshNames,
    all_graphs,
    all_nodes,
    inferred_types,
    replace_nodes,
    stripped_copy,
)
from tacticopt.model.node_names import ORIGINS, origins_of, read_with_node_names
from tacticopt.model.nodes import DEFAULT_DOMAINS, opset_of
from tacticopt.model.weights import WeightPool
from tacticopt.rewrites.plain_forms import PLAIN_FORMS, is_plain_gemm

_Types = dict[str, TypeProto]


def spell_out(source: Path, destination: Path, operators: Collection[str]) -> bool:
    """Whether there was anything to write. The destination's folder is a `WeightPool`."""
    model = read_with_node_names(source)

    def is_wanted(node: NodeProto) -> bool:
        is_listed = node.domain in DEFAULT_DOMAINS and node.op_type in operators
        return is_listed and not is_plain_gemm(node)

    if not any(map(is_wanted, all_nodes(model.graph))):
        return False
    types, fresh, opset = _types_of(model), FreshNames(model.graph), opset_of(model)
    # Innermost first, since a graph's nodes are copied as they are written back.
    for graph in reversed(list(all_graphs(model.graph))):
        if any(map(is_wanted, graph.node)):
            parts = (_spelled(n, types, opset, fresh) if is_wanted(n) else [n] for n in graph.node)
            replace_nodes(graph, [node for part in parts for node in part])
    WeightPool(destination.parent).save(model, source.parent, destination)
    return True


def _types_of(model: ModelProto) -> _Types:
    types = {name: value.type for name, value in inferred_types(stripped_copy(model)).items()}
    for tensor in (each for graph in all_graphs(model.graph) for each in graph.initializer):
        types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    return types


def _spelled(node: NodeProto, types: _Types, opset: int, fresh: FreshNames) -> list[NodeProto]:
    try:
        body = _body(node, types, opset)
    except (onnx.checker.ValidationError, LookupError, RuntimeError, ValueError):
        # A malformed node is for the back end to refuse, by name.
        return [node]
    names = {"": ""}
    for side, given in (("in", node.input), ("out", node.output)):
        names |= {f"{side}{position}": name for position, name in enumerate(given) if name}
    stem, origins = node.name or node.output[0], json.dumps(origins_of(node))
    for each in body:
        names |= {name: fresh(stem, each.op_type) for name in each.output if name not in names}
        each.input[:] = [names[name] for name in each.input]
        each.output[:] = [names[name] for name in each.output]
        # A Gemm keeps its name, by which its calibration is found.
        each.name = node.name if each.op_type == node.op_type else fresh(stem, "node")
        each.metadata_props.add(key=ORIGINS, value=origins)
    return body


def _body(node: NodeProto, types: _Types, opset: int) -> list[NodeProto]:
    """The nodes that do its work, from `in0`, `in1`, ... to `out0`, `out1`, ..."""
    alone = NodeProto(op_type=node.op_type, attribute=node.attribute)
    alone.input.extend(name and f"in{position}" for position, name in enumerate(node.input))
    alone.output.extend(name and f"out{position}" for position, name in enumerate(node.output))
    # Behind a plugin, ONNX cannot tell a type.
    unknown = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    inputs = [
        ValueInfoProto(name=own, type=types.get(name, unknown))
        for own, name in zip(alone.input, node.input, strict=True)
        if name
    ]
    is_plain = node.op_type in PLAIN_FORMS
    nodes = PLAIN_FORMS[node.op_type](alone, inputs[0].type, opset) if is_plain else [alone]
    outputs = [ValueInfoProto(name=name) for name in alone.output if name]
    model = helper.make_model(
        helper.make_graph(nodes, "body", inputs, outputs),
        opset_imports=[helper.make_opsetid("", opset)],
    )
    if not is_plain and node.op_type != "CastLike":
        # The gated activations are functions of these two.
        names = [("", name) for name in (node.op_type, "Gelu", "Swish")]
        model = onnx.inliner.inline_selected_functions(model, names, inline_schema_functions=True)
    _state_casts(model)
    trt8_workarounds.spell_out(model)
    return _needed(model.graph)


def _state_casts(model: ModelProto) -> None:
    """TensorRT 8.5 has no CastLike."""
    types = _types_of(model)
    for node in model.graph.node:
        if node.op_type == "CastLike" and node.input[1] in types:
            element_type = types[node.input.pop()].tensor_type.elem_type
            node.op_type = "Cast"
            node.attribute.append(helper.make_attribute("to", element_type))


def _needed(graph: GraphProto) -> list[NodeProto]:
    read, nodes = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if not read.isdisjoint(node.output):
            read.update(filter(None, node.input))
            nodes.append(node)
    return nodes[::-1]
