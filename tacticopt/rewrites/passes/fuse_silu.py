"""SiLU fusion: apply a SiLU to a product's rows, where TensorRT-RTX fuses it with the product.

It computes a MatMul on two axes, and leaves a Sigmoid on more in a kernel of its own.
"""

from collections.abc import Iterator

import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.rewrites.match.editing import Replacement
from tacticopt.rewrites.match.linear_layers import LinearLayer, linear_layers
from tacticopt.rewrites.match.patterns import (
    constant,
    is_op,
    only_reader,
    operand,
    other_operand,
    scalar,
    sizes_of,
)
from tacticopt.rewrites.match.token_moves import fixed_form, reshaped


def matches(model: ir.Model) -> bool:
    return any(_gated_products(model))


def apply(model: ir.Model, request: Request) -> None:
    for layer, nodes in list(_gated_products(model)):
        source, result = operand(layer.node, 0), nodes[-1].outputs[0]
        new = Replacement(*nodes)
        rows = {source: reshaped(new, source, [-1, layer.weight_shape[0]])}
        for node in nodes:
            inputs = (rows.get(value, value) for value in node.inputs if value)
            rows[node.outputs[0]] = new.copy(node, *inputs)
        new.substitute(result, reshaped(new, rows[result], sizes_of(nodes[0].outputs[0]) or ()))


def _gated_products(model: ir.Model) -> Iterator[tuple[LinearLayer, list[ir.Node]]]:
    """Each with its nodes: the MatMul, its bias, any factor as in QuickGELU, Sigmoid and Mul."""
    for layer in linear_layers(model, "MatMul"):
        product = layer.node.outputs[0]
        sizes, add = fixed_form(sizes_of(product) or ()), only_reader(product, "Add")
        bias = constant(other_operand(add, product)) if add else None
        if len(sizes) < 3 or sizes.count(-1) > 1 or not add or not bias or len(bias.shape) != 1:
            continue
        value = add.outputs[0]
        for reader in value.consumers() if len(value.consumers()) == 2 else ():
            is_factor = is_op(reader, "Mul") and scalar(other_operand(reader, value)) is not None
            gate = only_reader(reader.outputs[0]) if is_factor else reader
            last = only_reader(gate.outputs[0], "Mul") if is_op(gate, "Sigmoid") else None
            if gate and last and value in last.inputs:
                yield layer, list(dict.fromkeys([layer.node, add, reader, gate, last]))
