"""Shape specialization: the canonical form, with the sizes that the request fixes.

These make the graph's shape arithmetic constant, and with it masks and position embeddings.
"""

import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.rewrites.canonical.constants import is_foldable
from tacticopt.rewrites.canonical.sweep import canonicalize
from tacticopt.rewrites.match.patterns import is_op


def matches(model: ir.Model) -> bool:
    nodes = model.graph.all_nodes()
    return any(
        is_op(node, "Shape", "Size") or (node.inputs and is_foldable(node)) for node in nodes
    )


def apply(model: ir.Model, request: Request) -> None:
    canonicalize(model, request)
