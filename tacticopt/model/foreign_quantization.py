"""Quantization that ONNX Runtime's quantizers write, and that TensorRT cannot read."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from onnx import NodeProto, TensorProto

from tacticopt.model.graph import all_graphs, all_nodes, constants
from tacticopt.model.node_names import read_with_node_names
from tacticopt.model.nodes import attributes
from tacticopt.model.weights import read_array

_PAIR = ("QuantizeLinear", "DequantizeLinear")
_UNREAD_TYPES: dict[int, str] = {
    TensorProto.INT32: "biases in int32",
    TensorProto.UINT8: "uint8 values",
    TensorProto.UINT4: "uint4 values",
    TensorProto.INT16: "16-bit integers",
    TensorProto.UINT16: "16-bit integers",
}


def unreadable_forms(path: Path) -> list[str]:
    """What the model's Q/DQ nodes have that TensorRT refuses, in words."""
    graph = read_with_node_names(path).graph
    stored = {name: t for inner in all_graphs(graph) for name, t in constants(inner).items()}
    nodes = (node for node in all_nodes(graph) if node.op_type in _PAIR)
    return sorted({form for node in nodes for form in _forms(node, stored, path.parent)})


def _forms(node: NodeProto, stored: dict[str, TensorProto], folder: Path) -> Iterator[str]:
    values, _, zero_point = (stored.get(name) for name in [*node.input, ""][:3])
    types = [tensor.data_type for tensor in (values, zero_point) if tensor]
    yield from (_UNREAD_TYPES[each] for each in types if each in _UNREAD_TYPES)
    if zero_point and read_array(zero_point, folder).astype(np.float32).any():
        yield "zero points other than 0"
    if stated := _UNREAD_TYPES.get(attributes(node).get("output_dtype", 0)):
        yield stated
