"""Decomposing the operators that a TensorRT cannot parse or build into simpler ones.

ONNX defines most of them as functions of others, and more are in `expansions`. The rest can go only
where their results are constant.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import onnx.inliner
import onnx_ir as ir
from onnx import NodeProto, ValueInfoProto, helper

from tacticopt.core.records.request import Request
from tacticopt.model.graph import attributes, inferred_types
from tacticopt.model.ir_model import read_ir, save_ir, to_ir
from tacticopt.model.trt8_workarounds import expand_shorthands
from tacticopt.rewrites.canonical.constants import is_integer_bias
from tacticopt.rewrites.canonical.sweep import canonicalize, fix_sizes
from tacticopt.rewrites.expansions import EXPANSIONS, element_type
from tacticopt.rewrites.match.editing import Replacement, bypass, infer_shapes, tidy
from tacticopt.rewrites.match.patterns import attribute, constant, is_op, operand

# No simpler operators do their work.
_ONLY_IF_CONSTANT = ("DequantizeLinear", "NonMaxSuppression", "NonZero")
_LOOPS = ("GRU", "LSTM", "Loop", "RNN", "Scan")


def decompose(
    source: Path, destination: Path, operators: Collection[str], request: Request | None = None
) -> bool:
    """Whether there was anything to write. The destination's folder is a `WeightPool`."""
    model = read_ir(source)
    nodes = [n for n in model.graph.all_nodes() if is_op(n, *operators) and not _is_readable(n)]
    if not nodes:
        return False
    infer_shapes(model)
    if wanted := [node for node in nodes if node.op_type in _ONLY_IF_CONSTANT]:
        _store_if_constant(wanted, model, source, request)
    for node in (node for node in nodes if node.op_type not in _ONLY_IF_CONSTANT):
        # A malformed node is for the back end to refuse, by name.
        with suppress(onnx.checker.ValidationError, LookupError, RuntimeError, ValueError):
            _decompose_node(node)
    tidy(model)
    save_ir(model, source.parent, destination)
    return True


def _decompose_node(node: ir.Node) -> None:
    """The node is left unread."""
    if node.op_type == "ConstantOfShape":
        for addition, convolved in _idle_additions(node):
            bypass(addition, convolved)
        return
    new, expand = Replacement(node), EXPANSIONS.get(node.op_type)
    new.stand_for(node, (expand and expand(node, new)) or _inlined(node, new))


def _is_readable(node: ir.Node) -> bool:
    """For the operators that the parser takes in most of their spellings."""
    match node.op_type:
        case "Gemm":
            # It makes FP32 constants of other factors, whatever the operands' type.
            return bool(attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1)
        case "ConstantOfShape":
            return not _idle_additions(node)
        case "Einsum":
            return not any(map(str.isupper, attribute(node, "equation", "")))
        case "Elu":
            return not any(is_op(each, *_LOOPS) for each in node.graph or ())
        case "DequantizeLinear":
            return not is_integer_bias(node)
    return False


def _idle_additions(zeros: ir.Node) -> list[tuple[ir.Node, ir.Value]]:
    """Each `y + zeros_like(y)` after a convolution, with its `y`."""
    shape, fill = operand(zeros, 0).producer(), attribute(zeros, "value")
    if not (shape and is_op(shape, "Shape")) or shape.attributes or (fill and fill.numpy().any()):
        return []
    convolved, (result,) = operand(shape, 0), zeros.outputs
    if not is_op(convolved.producer(), "Conv", "ConvTranspose"):
        return []
    sums = (node for node in result.consumers() if is_op(node, "Add"))
    return [(node, convolved) for node in sums if {*node.inputs} == {convolved, result}]


def _store_if_constant(
    nodes: Sequence[ir.Node], model: ir.Model, source: Path, request: Request | None
) -> None:
    """The values come from a copy in the canonical form, so that no other node changes."""
    copy = read_ir(source)
    twins = dict(zip(model.graph.all_nodes(), copy.graph.all_nodes(), strict=True))
    # A reader that is in no graph is not swept away, and shows what became of the result.
    probes = {node: ir.node("Identity", twins[node].outputs) for node in nodes}
    canonicalize(copy, request)
    for node, probe in probes.items():
        if (tensor := constant(probe.inputs[0])) is not None:
            bypass(node, Replacement(node).constant(tensor))
            if request is not None and node.op_type != "DequantizeLinear":
                # It may be constant only at these sizes.
                fix_sizes(model.graph, request)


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
