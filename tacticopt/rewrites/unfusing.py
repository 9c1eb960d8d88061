"""Keeping TensorRT from fusing across a tensor: as an output for a trace, or behind a barrier."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tacticopt.model.graph import inferred_types, stripped_copy
from tacticopt.model.ir_model import (
    add_initializer,
    as_written,
    downstream,
    fresh_name,
    named_node,
    opset_in,
    read_ir,
    save_ir,
)
from tacticopt.model.node_names import descendants_of, read_with_node_names

_SLICES_HAVE_STEPS = 10
# TensorRT 8 has no 64-bit integers.
_BEFORE_THE_FIRST = 1 - 2**31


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
    families = [descendants_of([name], proto.graph) for name in nodes]
    types = inferred_types(stripped_copy(proto))
    model = as_written(proto, source.parent)
    data = downstream(model.graph.inputs)
    for node in list(model.graph):
        own = {member for family in families if node.name in family for member in family}
        for value in (each for each in node.outputs if own and each in data):
            if uses := [use for use in value.uses() if use.node.name not in own]:
                dims = types[value.name].type.tensor_type.shape.dim if value.name in types else ()
                node.append(barrier := _barrier(model.graph, value, [d.dim_value for d in dims]))
                for reader, position in uses:
                    reader.replace_input_with(position, barrier[-1].outputs[0])
    save_ir(model, source.parent, destination)


def _barrier(graph: ir.Graph, value: ir.Value, sizes: Sequence[int]) -> list[ir.Node]:
    """Nodes that copy `value`, by reversing it twice. An unknown size is 0.

    TensorRT sees through an Identity, a pair of casts, transpositions or negations, and whatever
    is done along an axis of size 1.
    """

    def name(label: str) -> str:
        return fresh_name(graph, value.name, label)

    def integers(*values: int) -> ir.Value:
        return add_initializer(graph, name("bounds"), np.array(values, np.int64))

    axis = min(range(len(sizes)), key=lambda at: (sizes[at] < 2, sizes[at] == 1), default=-1)
    if opset_in(graph) < _SLICES_HAVE_STEPS and sizes and sizes[axis]:
        operands = [value, integers(*range(sizes[axis]))]
        return [named_node("Gather", operands, name("barrier"), axis=axis)]
    backwards = [integers(each) for each in (-1, _BEFORE_THE_FIRST, axis, -1)]
    first = named_node("Slice", [value, *backwards], name("reversed"))
    return [first, named_node("Slice", [*first.outputs, *backwards], name("barrier"))]
