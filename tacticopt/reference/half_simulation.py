"""Simulated FP16 and BF16: every node computes in FP32, and its results are rounded.

Run as it is, such a graph would mislead: ONNX Runtime keeps FP32 between FP16 nodes, which hides
an overflow, and has no BF16 products.
"""

from pathlib import Path

import onnx_ir as ir

from tacticopt.model.compatibility import at_least
from tacticopt.model.graph import all_nodes, cast_type, inferred_types, stripped_copy
from tacticopt.model.ir_model import (
    as_written,
    converted,
    fresh_name,
    graphs_of,
    named_node,
    put_first,
    save_ir,
)
from tacticopt.model.node_names import read_with_node_names

_FLOAT = ir.DataType.FLOAT
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_FIRST_WITH_BF16 = 13


def write_simulation(source: Path, destination: Path) -> None:
    """The inputs keep their types, and outputs in 16 bits become FP32."""
    proto = read_with_node_names(source)
    types = inferred_types(stripped_copy(proto))
    found = {name: value.type.tensor_type.elem_type for name, value in types.items()}
    found |= {node.output[0]: to for node in all_nodes(proto.graph) if (to := cast_type(node))}
    halves: dict[str | None, int] = {name: to for name, to in found.items() if to in _HALVES}
    if ir.DataType.BFLOAT16 in halves.values():
        proto = at_least(proto, _FIRST_WITH_BF16)
    model = as_written(proto, source.parent)
    top = model.graph
    for graph in graphs_of(model):
        _widen(graph)
        for node in [node for node in graph if node.op_type != "Constant"]:
            for result in (each for each in node.outputs if each.name in halves):
                node.append(_rounding(result, halves[result.name], top))
    for given in (each for each in top.inputs if each.name in halves):
        given.type = ir.TensorType(ir.DataType(halves[given.name]))
        cast = named_node("Cast", [None], fresh_name(top, given.name, "fp32"), to=_FLOAT)
        for reader, position in given.uses():
            reader.replace_input_with(position, cast.outputs[0])
        cast.replace_input_with(0, given)
        put_first(top, [cast])
    save_ir(model, source.parent, destination)


def _widen(graph: ir.Graph) -> None:
    for value in (*graph.inputs, *graph.initializers.values(), *graph.outputs):
        if value.dtype in _HALVES:
            value.dtype = _FLOAT
        if value.const_value is not None:
            value.const_value = _widened(value.const_value)
    for node in graph:
        for result in (each for each in node.outputs if not each.is_graph_output()):
            result.type = result.shape = None
        for name, each in list(node.attributes.items()):
            if each.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, _widened(each.value))
            elif name in ("to", "dtype", "output_dtype") and each.value in _HALVES:
                node.attributes[name] = ir.AttrInt64(name, _FLOAT)


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return converted(tensor, _FLOAT) if tensor.dtype in _HALVES else tensor


def _rounding(exact: ir.Value, half: int, top: ir.Graph) -> list[ir.Node]:
    """Nodes that round the tensor. Their result takes over its name and its readers."""
    rounded = ir.Value(name=exact.name, type=exact.type, shape=exact.shape)
    exact.replace_all_uses_with(rounded, replace_graph_outputs=True)
    exact.name, narrow, kept = (fresh_name(top, rounded.name, s) for s in ("exact", "half", "kept"))
    down = named_node("Cast", [exact], narrow, to=half)
    # ONNX Runtime removes two casts in a row, even with its optimizer off.
    between = named_node("Identity", down.outputs, kept)
    return [
        down,
        between,
        ir.node("Cast", between.outputs, {"to": _FLOAT}, outputs=[rounded], name=""),
    ]
