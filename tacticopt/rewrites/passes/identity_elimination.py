"""Identity elimination: nodes read a shared weight directly, and not through an Identity.

PyTorch stores equal weights once, and spells each further use as an Identity. TensorRT then copies
the weight in every inference, and cannot fold it into the layer that reads it.
"""

import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.rewrites.match.patterns import constant, nodes_of, operand


def matches(model: ir.Model) -> bool:
    return bool(_aliases(model))


def apply(model: ir.Model, request: Request) -> None:
    for alias in _aliases(model):
        alias.outputs[0].replace_all_uses_with(operand(alias, 0))


def _aliases(model: ir.Model) -> list[ir.Node]:
    return [
        node
        for node in nodes_of(model, "Identity")
        if constant(node.inputs[0]) is not None and not node.outputs[0].is_graph_output()
    ]
