"""Lets nodes read a shared weight itself, in the place of an Identity of it.

PyTorch stores equal weights once and spells each further use so. TensorRT then copies the weight
in every inference, and cannot fold it into the layer that reads it.
"""

from onnx import GraphProto, ModelProto

from tacticopt.model.graph import all_nodes, constants, drop_unread


def has_aliases(model: ModelProto) -> bool:
    return bool(_aliases(model.graph))


def drop_aliases(model: ModelProto) -> None:
    aliases = _aliases(model.graph)
    for node in all_nodes(model.graph):
        node.input[:] = [aliases.get(name, name) for name in node.input]
    drop_unread(model.graph)


def _aliases(graph: GraphProto) -> dict[str, str]:
    stored = constants(graph)
    originals: dict[str, str] = {}
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in stored:
            originals[node.output[0]] = originals.get(node.input[0], node.input[0])
    return originals
