"""TensorRT 8 workarounds: expand Constant's `value_int(s)` and Shape's `start` and `end`.

TensorRT 8 parses both wrongly, with no error: it reads `value_int` and `value_ints` as floats, and
ignores `start` and `end`. PyTorch's newer exporter writes both. It also needs Conv's optional
`kernel_shape` for a computed weight or bias.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx import ModelProto

from tacticopt.model.graph import (
    all_graphs,
    all_nodes,
    attributes,
    inferred_types,
    is_shorthand,
    stripped_copy,
)
from tacticopt.model.ir_model import add_before, as_written, fresh_name

_BEYOND_ANY_RANK = 64


def has_shorthands(model: ModelProto) -> bool:
    """Whether any node needs a TensorRT 8 workaround."""
    return any(map(is_shorthand, all_nodes(model.graph)))


def with_workarounds(proto: ModelProto, folder: Path) -> ModelProto:
    kernels = _unstated_kernels(proto)
    if not (kernels or has_shorthands(proto)):
        return proto
    model = as_written(proto, folder)
    expand_shorthands(model.graph)
    for node in model.graph.all_nodes():
        if node.op_type == "Conv" and (kernel := kernels.get(node.outputs[0].name)):
            node.attributes["kernel_shape"] = ir.AttrInt64s("kernel_shape", kernel)
    return ir.to_proto(model)


def expand_shorthands(top: ir.Graph) -> None:
    """Replace those attributes in place, with a tensor Constant and with Shape plus Slice."""
    for node in [node for node in top.all_nodes() if is_shorthand(node)]:
        given, stem = attributes(node), node.outputs[0].name
        node.attributes.clear()
        if node.op_type == "Constant":
            node.attributes["value"] = ir.AttrTensor("value", _integers(*given.values()))
            continue
        whole = add_before(node, "Shape", node.inputs, fresh_name(top, stem, "whole"))
        bounds = [
            add_before(
                node,
                "Constant",
                [],
                fresh_name(top, stem, end),
                value=_integers([given.get(end, at)]),
            )
            for end, at in (("start", 0), ("end", _BEYOND_ANY_RANK))
        ]
        node.op_type = "Slice"
        node.resize_inputs(3)
        for position, operand in enumerate((whole, *bounds)):
            node.replace_input_with(position, operand)


def _integers(values: object) -> ir.TensorProtocol:
    return ir.tensor(np.array(values, np.int64))


def _unstated_kernels(proto: ModelProto) -> dict[str | None, list[int]]:
    """By the result of each Conv that does not state its own."""
    convolutions = (n for n in all_nodes(proto.graph) if n.op_type == "Conv" and len(n.input) > 1)
    if not (lacking := [node for node in convolutions if "kernel_shape" not in attributes(node)]):
        return {}
    shapes = {
        name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for name, value in inferred_types(stripped_copy(proto)).items()
    }
    shapes |= {t.name: list(t.dims) for each in all_graphs(proto.graph) for t in each.initializer}
    kernels = {node.output[0]: shapes.get(node.input[1], [])[2:] for node in lacking}
    return {result: kernel for result, kernel in kernels.items() if kernel and all(kernel)}
