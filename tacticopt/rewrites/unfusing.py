"""Keeping TensorRT from fusing across a tensor: as an output for a trace, or behind a barrier."""

from collections.abc import Collection, Sequence
from pathlib import Path

import onnx_ir as ir

from tacticopt.model.ir_model import as_written, fresh_name, named_node, read_ir, save_ir
from tacticopt.model.node_names import descendants_of, read_with_node_names


def expose(source: Path, destination: Path, tensors: Sequence[str]) -> None:
    """Add these FP32 tensors of the top graph to its outputs."""
    model = read_ir(source)
    made = {value.name: value for node in model.graph for value in node.outputs}
    for value in (made[name] for name in tensors if not made[name].is_graph_output()):
        value.dtype = ir.DataType.FLOAT
        model.graph.outputs.append(value)
    save_ir(model, source.parent, destination)


def add_barriers(source: Path, destination: Path, nodes: Collection[str]) -> None:
    """Put a barrier between each of these nodes of the user's model and its readers."""
    proto = read_with_node_names(source)
    families = {name: descendants_of([name], proto.graph) for name in nodes}
    model = as_written(proto, source.parent)
    for node in list(model.graph):
        own = {member for family in families.values() if node.name in family for member in family}
        for value in node.outputs if own else ():
            uses = [use for use in value.uses() if use.node.name not in own]
            if uses and node.op_type != "Constant":
                passed = _barrier(model.graph, node, value)
                for reader, position in uses:
                    reader.replace_input_with(position, passed)
    save_ir(model, source.parent, destination)


def _barrier(graph: ir.Graph, writer: ir.Node, value: ir.Value) -> ir.Value:
    """A copy of `value` that TensorRT cannot fuse across."""
    writer.append(copy := named_node("Identity", [value], fresh_name(graph, value.name, "barrier")))
    return copy.outputs[0]
