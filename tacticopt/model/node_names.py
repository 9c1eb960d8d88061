"""One name for each top-level node, which holds through every rewrite of a model."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from onnx import ModelProto

from tacticopt.model.reading import parse_model
from tacticopt.model.weights import WeightWriter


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


def rewrite_file(
    change: Callable[[ModelProto, Path], None], source: Path, destination: Path
) -> None:
    """`change` gets the model, and the folder that holds its weights."""
    change(model := read_with_node_names(source), source.parent)
    WeightWriter(destination).save(model, source.parent)
