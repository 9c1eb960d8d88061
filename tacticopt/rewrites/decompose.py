"""Decomposing the operators that a TensorRT cannot parse or build into simpler ones.

ONNX defines most of them as functions of others. The rest have forms of their own, below.
"""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import onnx.inliner
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from tacticopt.model import trt8_workarounds
from tacticopt.model.graph import (
    DEFAULT_DOMAINS,
    FreshNames,
    all_graphs,
    all_nodes,
    attributes,
    inferred_types,
    opset_of,
    replace_nodes,
    stripped_copy,
)
from tacticopt.model.node_names import ORIGINS, origins_of, read_with_node_names
from tacticopt.model.weights import WeightPool

_Types = dict[str, TypeProto]

# The opsets that brought these.
_OPTIONAL_BIAS, _AXES_AS_INPUT = 11, 18
_EPSILON = 1e-5


def decompose(source: Path, destination: Path, operators: Collection[str]) -> bool:
    """Whether there was anything to write. The destination's folder is a `WeightPool`."""
    model = read_with_node_names(source)

    def is_wanted(node: NodeProto) -> bool:
        is_listed = node.domain in DEFAULT_DOMAINS and node.op_type in operators
        return is_listed and not is_plain_gemm(node)

    if not any(map(is_wanted, all_nodes(model.graph))):
        return False
    types, fresh, opset = _types_of(model), FreshNames(model.graph), opset_of(model)
    # Innermost first, since a graph's nodes are copied as they are written back.
    for graph in reversed(list(all_graphs(model.graph))):
        if any(map(is_wanted, graph.node)):
            parts = (
                _decomposed(n, types, opset, fresh) if is_wanted(n) else [n] for n in graph.node
            )
            replace_nodes(graph, [node for part in parts for node in part])
    WeightPool(destination.parent).save(model, source.parent, destination)
    return True


def _types_of(model: ModelProto) -> _Types:
    types = {name: value.type for name, value in inferred_types(stripped_copy(model)).items()}
    for tensor in (each for graph in all_graphs(model.graph) for each in graph.initializer):
        types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    return types


def _decomposed(node: NodeProto, types: _Types, opset: int, fresh: FreshNames) -> list[NodeProto]:
    try:
        body = _body(node, types, opset)
    except (onnx.checker.ValidationError, LookupError, RuntimeError, ValueError):
        # A malformed node is for the back end to refuse, by name.
        return [node]
    names = {"": ""}
    for side, given in (("in", node.input), ("out", node.output)):
        names |= {f"{side}{position}": name for position, name in enumerate(given) if name}
    stem, origins = node.name or node.output[0], json.dumps(origins_of(node))
    for each in body:
        names |= {name: fresh(stem, each.op_type) for name in each.output if name not in names}
        each.input[:] = [names[name] for name in each.input]
        each.output[:] = [names[name] for name in each.output]
        # A Gemm keeps its name, by which its calibration is found.
        each.name = node.name if each.op_type == node.op_type else fresh(stem, "node")
        each.metadata_props.add(key=ORIGINS, value=origins)
    return body


def _body(node: NodeProto, types: _Types, opset: int) -> list[NodeProto]:
    """The nodes that do its work, from `in0`, `in1`, ... to `out0`, `out1`, ..."""
    alone = NodeProto(op_type=node.op_type, attribute=node.attribute)
    alone.input.extend(name and f"in{position}" for position, name in enumerate(node.input))
    alone.output.extend(name and f"out{position}" for position, name in enumerate(node.output))
    # Behind a plugin, ONNX cannot tell a type.
    unknown = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    inputs = [
        ValueInfoProto(name=own, type=types.get(name, unknown))
        for own, name in zip(alone.input, node.input, strict=True)
        if name
    ]
    is_plain = node.op_type in PLAIN_FORMS
    nodes = PLAIN_FORMS[node.op_type](alone, inputs[0].type, opset) if is_plain else [alone]
    outputs = [ValueInfoProto(name=name) for name in alone.output if name]
    model = helper.make_model(
        helper.make_graph(nodes, "body", inputs, outputs),
        opset_imports=[helper.make_opsetid("", opset)],
    )
    if not is_plain and node.op_type != "CastLike":
        # The gated activations are functions of these two.
        names = [("", name) for name in (node.op_type, "Gelu", "Swish")]
        model = onnx.inliner.inline_selected_functions(model, names, inline_schema_functions=True)
    _state_casts(model)
    trt8_workarounds.decompose(model)
    return _needed(model.graph)


def _state_casts(model: ModelProto) -> None:
    """TensorRT 8.5 has no CastLike."""
    types = _types_of(model)
    for node in model.graph.node:
        if node.op_type == "CastLike" and node.input[1] in types:
            element_type = types[node.input.pop()].tensor_type.elem_type
            node.op_type = "Cast"
            node.attribute.append(helper.make_attribute("to", element_type))


def _needed(graph: GraphProto) -> list[NodeProto]:
    read, nodes = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if not read.isdisjoint(node.output):
            read.update(filter(None, node.input))
            nodes.append(node)
    return nodes[::-1]


# Operators in simpler ones, where ONNX has no function for them that TensorRT can use. ONNX's
# normalizations compute their axes, which the parser needs as constants. Each form here reads
# `in0`, `in1`, ... and writes `out0`, `out1`, ...


class _Form:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []

    def add(self, operator: str, *inputs: str, result: str = "", **given: Any) -> str:
        result = result or f"step{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [result], **given))
        return result

    def constant(self, value: object, element_type: int) -> str:
        array = np.array(value, helper.tensor_dtype_to_np_dtype(element_type))
        return self.add("Constant", value=numpy_helper.from_array(array))

    def ending(self) -> list[NodeProto]:
        self.nodes[-1].output[0] = "out0"
        return self.nodes


def is_plain_gemm(node: NodeProto) -> bool:
    """The parser makes FP32 constants of other factors, whatever the operands' type."""
    factors = (each.f for each in node.attribute if each.name in ("alpha", "beta"))
    return node.op_type == "Gemm" and all(factor == 1 for factor in factors)


def _gemm(node: NodeProto, operand: TypeProto, opset: int) -> list[NodeProto]:
    form, given = _Form(), attributes(node)

    def scaled(name: str, factor: float) -> str:
        element_type = operand.tensor_type.elem_type
        return name if factor == 1 else form.add("Mul", name, form.constant(factor, element_type))

    alpha, beta = given.pop("alpha", 1), given.pop("beta", 1)
    zero = [form.constant([0], operand.tensor_type.elem_type)] if opset < _OPTIONAL_BIAS else []
    product = scaled(form.add("Gemm", "in0", "in1", *zero, **given), alpha)
    if "in2" in node.input and beta:
        form.add("Add", product, scaled("in2", beta))
    return form.ending()


def _normalization(node: NodeProto, operand: TypeProto, opset: int) -> list[NodeProto]:
    """As PyTorch spelled it before opset 17, which TensorRT fuses. Its statistics are FP32."""
    form, given, tensor = _Form(), attributes(node), operand.tensor_type
    if (first := given.get("axis", -1)) >= 0 and (first := first - len(tensor.shape.dim)) >= 0:
        raise ValueError("the rank is not known")
    axes = list(range(first, 0))

    def mean(name: str, result: str = "") -> str:
        if opset < _AXES_AS_INPUT:
            return form.add("ReduceMean", name, axes=axes, result=result)
        return form.add("ReduceMean", name, form.constant(axes, TensorProto.INT64), result=result)

    def cast(name: str, element_type: int) -> str:
        is_fp32 = tensor.elem_type == TensorProto.FLOAT
        return name if is_fp32 else form.add("Cast", name, to=element_type)

    values = cast("in0", TensorProto.FLOAT)
    if node.op_type == "LayerNormalization":
        values = form.add("Sub", values, mean(values, "out1"))
    variance = mean(form.add("Pow", values, form.constant(2, TensorProto.FLOAT)))
    epsilon = form.constant(given.get("epsilon", _EPSILON), TensorProto.FLOAT)
    spread = form.add("Sqrt", form.add("Add", variance, epsilon))
    form.add("Reciprocal", spread, result="out2")
    result = form.add("Mul", cast(form.add("Div", values, spread), tensor.elem_type), "in1")
    if "in2" in node.input:
        form.add("Add", result, "in2")
    return form.ending()


PLAIN_FORMS: dict[str, Callable[[NodeProto, TypeProto, int], list[NodeProto]]] = {
    "Gemm": _gemm,
    "LayerNormalization": _normalization,
    "RMSNormalization": _normalization,
}
