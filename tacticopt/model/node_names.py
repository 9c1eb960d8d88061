"""Stable node names: a recipe names the user's nodes, and must hold for every rewritten graph.

Each top-level node gets a unique name. A node that a rewrite makes lists its origins, which are
the user's nodes whose work it does.
"""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto

from tacticopt.core.errors import InputError
from tacticopt.core.records.request import LayerPrecision
from tacticopt.model.normalize import parse_model

# The key in a node's metadata. Its value is a JSON list of names.
ORIGINS = "tacticopt.origins"


def read_with_node_names(path: Path) -> ModelProto:
    """Read a model, naming each node with a missing or duplicate name after its first output."""
    model = parse_model(path.read_bytes(), path)
    uses = Counter(node.name for node in model.graph.node)
    taken = {name for name, count in uses.items() if count == 1} | {""}
    for node in model.graph.node:
        if not node.name or uses[node.name] > 1:
            unique = next(filter(None, node.output), node.op_type)
            while unique in taken:
                unique += "'"
            taken.add(unique)
            node.name = unique
    return model


def origins_of(node: NodeProto) -> list[str]:
    listed = (json.loads(each.value) for each in node.metadata_props if each.key == ORIGINS)
    return next(listed, [node.name])


def descendants_of(names: Iterable[str], graph: GraphProto) -> set[str]:
    """Return the graph's nodes that are in `names`, or that a rewrite derived from such a node."""
    named = set(names)
    return {
        node.name for node in graph.node if not named.isdisjoint([node.name, *origins_of(node)])
    }


def required_types(graph: GraphProto, rules: Sequence[LayerPrecision]) -> dict[str, str]:
    """The precision of each node that a rule matches, by its own name or by an origin's."""
    found = {}
    # Q/DQ nodes are named after their tensors, and have types of their own.
    layers = (n for n in graph.node if n.op_type not in ("QuantizeLinear", "DequantizeLinear"))
    for node in layers if rules else ():
        names = {node.name, *origins_of(node)}
        for rule in (each for each in rules if any(map(each.matches, names))):
            found[node.name] = rule.precision
    return found


def check_rules_match(path: Path, rules: Sequence[LayerPrecision]) -> None:
    names = [node.name for node in read_with_node_names(path).graph.node] if rules else []
    for rule in (each for each in rules if not any(map(each.matches, names))):
        near = get_close_matches(rule.pattern, names, cutoff=0)
        raise InputError(
            f"--layer-precision {rule} matches no node of {path.name}.",
            f"Give a node's name, or a glob with * and ?. The nearest are: {', '.join(near)}.",
        )
