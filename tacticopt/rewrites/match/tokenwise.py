"""Operators that work on each token by itself: along the last axis, or element by element."""

import onnx_ir as ir

from tacticopt.rewrites.match.patterns import attribute, constant, is_op, operand, small_constant

_ELEMENTWISE = """
    Add Cast Clip Div Elu Erf Exp Gelu HardSigmoid HardSwish Identity LeakyRelu Max Min Mul Neg Pow
    Reciprocal Relu Sigmoid Softplus Sqrt Sub Tanh
""".split()  # noqa: SIM905


def is_tokenwise(node: ir.Node) -> bool:
    if len(node.outputs) > 1:
        return False
    if is_op(node, "MatMul"):
        weight = constant(node.inputs[1])
        return weight is not None and len(weight.shape) == 2
    if is_op(node, "LayerNormalization", "RMSNormalization", "ReduceMean"):
        shape, listed = operand(node, 0).shape, small_constant(node.inputs[-1])
        axes = [attribute(node, "axis", -1)]
        if node.op_type == "ReduceMean":
            axes = list(attribute(node, "axes", () if listed is None else listed.tolist()))
        is_last = axes == [-1] or (shape is not None and axes == [len(shape) - 1])
        return is_last and bool(attribute(node, "keepdims", 1))
    return is_op(node, *_ELEMENTWISE)


def token_operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that may have tokens, and not a weight or the axes."""
    inputs = node.inputs if node.op_type in _ELEMENTWISE else node.inputs[:1]
    return [value for value in inputs if value is not None]
