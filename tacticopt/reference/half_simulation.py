"""Simulated FP16 and BF16: every node computes in FP32, and its results are rounded.

Run as it is, such a graph would mislead: ONNX Runtime keeps FP32 between FP16 nodes, which hides
an overflow, and has no BF16 products.
"""

from pathlib import Path

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from tacticopt.model.compatibility import at_least
from tacticopt.model.graph import (
    FreshNames,
    all_graphs,
    all_nodes,
    all_tensors,
    inferred_types,
    replace_nodes,
    stripped_copy,
)
from tacticopt.model.node_names import read_with_node_names
from tacticopt.model.weights import WeightPool, read_array

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_FIRST_WITH_BF16 = 13


def write_simulation(source: Path, destination: Path) -> None:
    """The inputs keep their types, and outputs in 16 bits become FP32."""
    model = read_with_node_names(source)
    types = inferred_types(stripped_copy(model))
    found = {name: value.type.tensor_type.elem_type for name, value in types.items()}
    found |= {node.output[0]: to for node in all_nodes(model.graph) if (to := _target(node))}
    halves = {name: kind for name, kind in found.items() if kind in _HALVES}
    for tensor in all_tensors(model.graph):
        if tensor.data_type in _HALVES:
            array = read_array(tensor, source.parent).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    stored = {tensor.name for tensor in model.graph.initializer}
    given = {v.name: halves[v.name] for v in model.graph.input if v.name in halves.keys() - stored}
    for graph in all_graphs(model.graph):
        _widen(graph)
    if TensorProto.BFLOAT16 in halves.values():
        model = at_least(model, _FIRST_WITH_BF16)
    fresh = FreshNames(model.graph)
    # Innermost first, since replacing a graph's nodes copies their subgraphs.
    for graph in reversed(list(all_graphs(model.graph))):
        replace_nodes(graph, [n for node in graph.node for n in _rounded(node, halves, fresh)])
    _take_as_given(model.graph, given, fresh)
    WeightPool(destination.parent).save(model, source.parent, destination)


def _target(node: NodeProto) -> int | None:
    return next((a.i for a in node.attribute if node.op_type == "Cast" and a.name == "to"), None)


def _widen(graph: GraphProto) -> None:
    graph.ClearField("value_info")
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type in _HALVES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.name in ("to", "dtype", "output_dtype") and attribute.i in _HALVES:
            attribute.i = TensorProto.FLOAT


def _rounded(node: NodeProto, halves: dict[str, int], fresh: FreshNames) -> list[NodeProto]:
    nodes = [node]
    for position, name in enumerate(node.output):
        if name in halves and node.op_type != "Constant":
            exact, half, kept = (fresh(name, step) for step in ("exact", "half", "kept"))
            node.output[position] = exact
            nodes += [
                helper.make_node("Cast", [exact], [half], to=halves[name]),
                # ONNX Runtime removes two casts in a row, even with its optimizer off.
                helper.make_node("Identity", [half], [kept]),
                helper.make_node("Cast", [kept], [name], to=TensorProto.FLOAT),
            ]
    return nodes


def _take_as_given(graph: GraphProto, types: dict[str, int], fresh: FreshNames) -> None:
    widened = {name: fresh(name, "fp32") for name in types}
    for node in all_nodes(graph):
        node.input[:] = [widened.get(name, name) for name in node.input]
    for value in (each for each in graph.input if each.name in types):
        value.type.tensor_type.elem_type = types[value.name]
    casts = [
        helper.make_node("Cast", [n], [wide], to=TensorProto.FLOAT) for n, wide in widened.items()
    ]
    replace_nodes(graph, [*casts, *graph.node])
