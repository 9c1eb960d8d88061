"""Tanh GELU: replace 0.5 x (1 + erf(x / sqrt 2)) with its tanh approximation.

The GPU has an instruction for tanh and none for erf, and GELU runs in the epilogue of a block's
largest MatMul. The two forms differ by at most 0.0005, so this rewrite is inexact.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.rewrites.match.editing import Replacement
from tacticopt.rewrites.match.patterns import (
    attribute,
    constant,
    nodes_of,
    only_reader,
    operand,
    other_operand,
    scalar,
    unscaled,
)

_SLOPE = math.sqrt(2 / math.pi)
_CUBIC = 0.044715


@dataclass(frozen=True)
class _Gelu:
    """The last of `nodes` gives `factor` times the GELU of `source`."""

    source: ir.Value
    nodes: list[ir.Node]
    dtype: ir.DataType
    factor: float = 1.0


def matches(model: ir.Model) -> bool:
    return any(_gelus(model))


def apply(model: ir.Model, request: Request) -> None:
    for gelu in list(_gelus(model)):
        _replace(gelu)


def _replace(gelu: _Gelu) -> None:
    new, x = Replacement(*gelu.nodes), gelu.source

    def number(value: float) -> ir.Value:
        return new.constant(np.array(value, gelu.dtype.numpy()))

    # TensorRT fuses this spelling into the MatMul before it, and not a shorter one. Where the cube
    # overflows FP16, tanh takes the infinity to the right 1 or -1.
    cubic = new.add("Mul", new.add("Mul", x, new.add("Mul", x, x)), number(_CUBIC))
    tanh = new.add("Tanh", new.add("Mul", new.add("Add", x, cubic), number(_SLOPE)))
    half = new.add("Mul", x, number(0.5 * gelu.factor))
    result = new.add("Mul", half, new.add("Add", tanh, number(1)))
    new.substitute(gelu.nodes[-1].outputs[0], result)


def _gelus(model: ir.Model) -> Iterator[_Gelu]:
    for node in nodes_of(model, "Gelu", "Erf"):
        if node.op_type == "Erf":
            yield from filter(None, [_around(node)])
        elif attribute(node, "approximate", "none") == "none":
            source = operand(node, 0)
            yield _Gelu(source, [node], source.dtype or ir.DataType.FLOAT)


def _around(erf: ir.Node) -> _Gelu | None:
    """Exporters order the three factors in every way, and Keras writes 1 - erf(-x / sqrt 2)."""
    source, slope, scaling = unscaled(operand(erf, 0))
    shifted = only_reader(erf.outputs[0], "Add", "Sub")
    one = other_operand(shifted, erf.outputs[0]) if shifted else None
    if (
        shifted is None
        or scalar(one) != 1
        or (shifted.op_type == "Sub" and shifted.inputs[0] is not one)
    ):
        return None
    if not math.isclose(
        slope if shifted.op_type == "Add" else -slope, math.sqrt(0.5), rel_tol=1e-3
    ):
        return None
    nodes, factor, has_source = [*scaling, erf, shifted], 2.0, False
    while not (has_source and math.isclose(factor, 1)):
        product = only_reader(nodes[-1].outputs[0], "Mul", "Div")
        if product is None:
            break
        other = other_operand(product, nodes[-1].outputs[0])
        base, multiple, multiplying = unscaled(other)
        if product.op_type == "Mul" and base is source and not has_source:
            nodes, factor, has_source = [*nodes, *multiplying, product], factor * multiple, True
        elif (number := scalar(other)) and (product.op_type == "Mul" or product.inputs[1] is other):
            nodes.append(product)
            factor *= number if product.op_type == "Mul" else 1 / number
        else:
            break
    tensor = constant(one)
    return _Gelu(source, nodes, tensor.dtype, factor) if has_source and tensor else None
