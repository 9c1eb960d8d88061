"""TensorRT 8 workarounds: expand Constant's `value_int(s)` and Shape's `start` and `end`.

TensorRT 8 parses both wrongly, with no error: it reads `value_int` and `value_ints` as floats, and
ignores `start` and `end`. PyTorch's newer exporter writes both.
"""

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from tacticopt.model.graph import FreshNames, all_graphs, all_nodes, attributes, replace_nodes

_INTEGERS = frozenset({"value_int", "value_ints"})
_BEYOND_ANY_RANK = 64


def has_shorthands(model: ModelProto) -> bool:
    """Whether any node needs a TensorRT 8 workaround."""
    return any(map(_is_shorthand, all_nodes(model.graph)))


def decompose(model: ModelProto) -> None:
    """Replace those attributes in place, with a tensor Constant and with Shape plus Slice."""
    fresh = FreshNames(model.graph)
    # Innermost first, since a graph's nodes are copied as they are written back.
    for graph in reversed(list(all_graphs(model.graph))):
        if any(map(_is_shorthand, graph.node)):
            replace_nodes(graph, [n for node in graph.node for n in _decomposed(node, fresh)])


def _is_shorthand(node: NodeProto) -> bool:
    if node.op_type == "Constant":
        return any(each.name in _INTEGERS for each in node.attribute)
    return node.op_type == "Shape" and not node.domain and bool(node.attribute)


def _decomposed(node: NodeProto, fresh: FreshNames) -> list[NodeProto]:
    if not _is_shorthand(node):
        return [node]
    given, result = attributes(node), node.output[0]
    if node.op_type == "Constant":
        return [_constant(result, next(iter(given.values())), node.name)]
    whole, start, end = (fresh(result, part) for part in ("whole", "start", "end"))
    return [
        helper.make_node("Shape", node.input, [whole]),
        _constant(start, [given.get("start", 0)]),
        _constant(end, [given.get("end", _BEYOND_ANY_RANK)]),
        helper.make_node("Slice", [whole, start, end], [result], node.name),
    ]


def _constant(result: str, values: object, name: str = "") -> NodeProto:
    tensor = numpy_helper.from_array(np.array(values, np.int64))
    return helper.make_node("Constant", [], [result], name, value=tensor)
