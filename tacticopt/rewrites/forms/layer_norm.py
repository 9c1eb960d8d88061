"""InstanceNormalization as LayerNormalization over the spatial axes, then a scale and a shift."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tacticopt.model.ir_model import opset_in
from tacticopt.rewrites.forms.layout import Layout, fixed_shape
from tacticopt.rewrites.match.patterns import attribute, constant, is_op, operand

_OLDEST_OPSET = 17


def values(node: ir.Node) -> Sequence[int]:
    if not is_op(node, "InstanceNormalization") or node.graph is None:
        return ()
    is_stored = all(constant(each) is not None for each in node.inputs[1:])
    has_rank = len(fixed_shape(operand(node, 0))) > 2
    return (1,) if is_stored and has_rank and opset_in(node.graph) >= _OLDEST_OPSET else ()


def apply(node: ir.Node, value: int) -> None:
    source, new = operand(node, 0), Layout(node)
    spatial = [1] * (len(fixed_shape(source)) - 2)
    scale, shift = (each.numpy() for each in map(constant, node.inputs[1:]) if each is not None)
    ones = new.constant(np.ones(spatial, scale.dtype))
    epsilon = attribute(node, "epsilon", 1e-5)
    result = new.add("LayerNormalization", source, ones, heir_of=node, axis=2, epsilon=epsilon)
    result = new.add("Mul", result, new.constant(scale.reshape(-1, *spatial)))
    result = new.add("Add", result, new.constant(shift.reshape(-1, *spatial)))
    new.substitute(node.outputs[0], result)
