"""Stable node names: a recipe names the user's nodes, and must hold for every rewritten graph.

Each top-level node gets a unique name. A node that a rewrite makes lists its origins, which are
the user's nodes whose work it does.
"""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto

from tacticopt.model.reading import parse_model

# The key in a node's metadata. Its value is a JSON list of names.
ORIGINS = "tacticopt.origins"


def read_with_node_names(path: Path) -> ModelProto:
    """A node whose name is missing or shared is named after its first output."""
    model = parse_model(path.read_bytes(), path)
    uses = Counter(node.name for node in model.graph.node)
    taken = {name for name, count in uses.items() if count == 1} | {""}
    for node in model.graph.node:
        if not node.name or uses[node.name] > 1:
            label = next(filter(None, node.output), node.op_type)
            while label in taken:
                label += "'"
            taken.add(label)
            node.name = label
    return model


def origins_of(node: NodeProto) -> list[str]:
    listed = (json.loads(each.value) for each in node.metadata_props if each.key == ORIGINS)
    return next(listed, [node.name])


def descendants_of(names: Iterable[str], graph: GraphProto) -> set[str]:
    """The names of this graph's nodes that are one of the named nodes, or do the work of one."""
    named = set(names)
    return {
        node.name for node in graph.node if not named.isdisjoint([node.name, *origins_of(node)])
    }
