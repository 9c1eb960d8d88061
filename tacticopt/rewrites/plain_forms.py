"""Operators in simpler ones, where ONNX has no function for them that TensorRT can use.

ONNX's normalizations compute their axes, which the parser needs as constants. Each form here reads
`in0`, `in1`, ... and writes `out0`, `out1`, ...
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, TypeProto, helper, numpy_helper

from tacticopt.model.nodes import attributes

# The opsets that brought these.
_OPTIONAL_BIAS, _AXES_AS_INPUT = 11, 18
_EPSILON = 1e-5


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
