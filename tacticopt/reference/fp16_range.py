"""FP16 range analysis: find the nodes whose activations may overflow or underflow in FP16."""

from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto

from tacticopt.core.arrays.saved_sets import Sets
from tacticopt.model.element_types import float_tensors
from tacticopt.model.graph import carries_values, data_tensors
from tacticopt.model.node_names import origins_of, read_with_node_names
from tacticopt.reference.activations import watch

# Half of FP16's largest number, since other inputs will go further than the samples did.
_TOO_LARGE = float(np.finfo(np.float16).max) / 2
_TOO_SMALL = float(np.finfo(np.float16).smallest_normal)


def float_nodes(path: Path) -> list[str]:
    """Return the nodes that read or write input-dependent FP32 tensors, in graph order."""
    return list(_float_data(read_with_node_names(path)))


def beyond_fp16(path: Path, sets: Sets) -> list[str]:
    """Return the nodes that touch a tensor whose peak, on any set, is beyond FP16's range."""
    model = read_with_node_names(path)
    by_node = _float_data(model)
    tensors = list(dict.fromkeys(name for names in by_node.values() for name in names))
    activity = (tensors and watch(model, path.parent, tensors, sets)) or {}
    # A tensor that is already infinite in FP32, such as a mask's bias, loses nothing.
    beyond = {
        name
        for name, seen in activity.items()
        if _TOO_LARGE < seen.peak < np.inf or 0 < seen.least_peak < _TOO_SMALL
    }
    return [node for node, names in by_node.items() if beyond.intersection(names)]


def _float_data(model: ModelProto) -> dict[str, list[str]]:
    """The FP32 activations that each of the user's nodes reads or writes."""
    graph = model.graph
    data = data_tensors(graph) & float_tensors(model)

    def touched(node: NodeProto) -> list[str]:
        read = (name for at, name in enumerate(node.input) if carries_values(node, at))
        return [name for name in (*read, *node.output) if name in data]

    by_origin: dict[str, list[str]] = {}
    for node in graph.node:
        for origin in origins_of(node) if (names := touched(node)) else ():
            by_origin.setdefault(origin, []).extend(names)
    return by_origin
