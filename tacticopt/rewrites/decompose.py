"""Decomposing the operators that a TensorRT cannot parse or build into simpler ones.

ONNX defines most of them as functions of others. The rest are in `expansions`.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import onnx.inliner
import onnx_ir as ir
from onnx import NodeProto, ValueInfoProto, helper

from tacticopt.model.graph import attributes, inferred_types
from tacticopt.model.ir_model import read_ir, save_ir, to_ir
from tacticopt.model.trt8_workarounds import expand_shorthands
from tacticopt.rewrites.expansions import EXPANSIONS, element_type
from tacticopt.rewrites.match.editing import Replacement, infer_shapes, tidy
from tacticopt.rewrites.match.patterns import attribute, is_op


def decompose(source: Path, destination: Path, operators: Collection[str]) -> bool:
    """Whether there was anything to write. The destination's folder is a `WeightPool`."""
    model = read_ir(source)
    nodes = [n for n in model.graph.all_nodes() if is_op(n, *operators) and not _is_plain_gemm(n)]
    if not nodes:
        return False
    infer_shapes(model)
    for node in nodes:
        # A malformed node is for the back end to refuse, by name.
        with suppress(onnx.checker.ValidationError, LookupError, RuntimeError, ValueError):
            decompose_node(node, model)
    tidy(model)
    save_ir(model, source.parent, destination)
    return True


def decompose_node(node: ir.Node, model: ir.Model) -> None:
    """The node is left unread."""
    new, expand = Replacement(node, top=model.graph), EXPANSIONS.get(node.op_type)
    results = (expand and expand(node, new)) or _inlined(node, new)
    for old, result in zip(node.outputs, results, strict=False):
        if old.name and result is not None:
            new.substitute(old, result)


def _is_plain_gemm(node: ir.Node) -> bool:
    """The parser makes FP32 constants of other factors, whatever the operands' type."""
    return node.op_type == "Gemm" and attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1


def _inlined(node: ir.Node, new: Replacement) -> list[ir.Value | None]:
    """The results of ONNX's function for the operator."""
    body = _function_body(node, new.opset)
    given = filter(None, node.inputs)
    copies = dict(zip(body.inputs, given, strict=True))
    for value in body.initializers.values():
        assert value.const_value is not None
        copies[value] = new.constant(value.const_value.numpy())
    for each in body:
        inputs = (value and copies[value] for value in each.inputs)
        made = new.node(each.op_type, *inputs, outputs=len(each.outputs), **attributes(each))
        copies.update(zip(each.outputs, made.outputs, strict=True))
    results = iter(body.outputs)
    return [copies[next(results)] if value.name else None for value in node.outputs]


def _function_body(node: ir.Node, opset: int) -> ir.Graph:
    """In operators that TensorRT 8 reads."""
    inputs = {
        f"in{position}": helper.make_tensor_type_proto(element_type(value), None)
        for position, value in enumerate(node.inputs)
        if value
    }
    alone = NodeProto(op_type=node.op_type, attribute=ir.serde.serialize_node(node).attribute)
    alone.input.extend(f"in{at}" if value else "" for at, value in enumerate(node.inputs))
    alone.output.extend(f"out{at}" if value.name else "" for at, value in enumerate(node.outputs))
    declared = [ValueInfoProto(name=name, type=each) for name, each in inputs.items()]
    for each, value in zip(declared, filter(None, node.inputs), strict=True):
        if value.shape is not None:
            ir.serde.serialize_shape_into(each.type, value.shape)
    outputs = [ValueInfoProto(name=name) for name in alone.output if name]
    proto = helper.make_model(
        helper.make_graph([alone], "body", declared, outputs),
        opset_imports=[helper.make_opsetid("", opset)],
    )
    if node.op_type != "CastLike":
        # The gated activations are functions of these two.
        names = [("", name) for name in (node.op_type, "Gelu", "Swish")]
        proto = onnx.inliner.inline_selected_functions(proto, names, inline_schema_functions=True)
    types = inferred_types(proto)
    for each in proto.graph.node:
        if each.op_type == "CastLike" and each.input[1] in types:
            to = types[each.input.pop()].type.tensor_type.elem_type
            each.op_type = "Cast"
            each.attribute.append(helper.make_attribute("to", to))
    expand_shorthands(body := to_ir(proto, Path()).graph)
    return body
