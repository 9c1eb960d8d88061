"""The mean of a large feature map in two stages, down its columns and then along the one row left.

In one stage a whole map is one thread block's work.
"""

from collections.abc import Sequence

import onnx_ir as ir

from tacticopt.rewrites.forms.parts.layout import Layout, fixed_shape
from tacticopt.rewrites.match.patterns import attribute, is_op, operand, small_constant

_FEWEST_POSITIONS = 400


def values(node: ir.Node) -> Sequence[int]:
    if not is_op(node, "GlobalAveragePool", "ReduceMean"):
        return ()
    shape = fixed_shape(operand(node, 0))
    if len(shape) != 4 or (shape[2] or 0) * (shape[3] or 0) < _FEWEST_POSITIONS:
        return ()
    given = small_constant([*node.inputs, None][1])
    axes = attribute(node, "axes", ()) if given is None else given.tolist()
    is_spatial = node.op_type != "ReduceMean" or sorted(axis % 4 for axis in axes) == [2, 3]
    return (1,) if is_spatial else ()


def apply(node: ir.Node, value: int) -> None:
    source, new = operand(node, 0), Layout(node)
    row = new.add("AveragePool", source, kernel_shape=[fixed_shape(source)[2], 1])
    new.substitute(node.outputs[0], new.copy(node, row, *node.inputs[1:]))
