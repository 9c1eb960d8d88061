"""Questions that the rewrites ask about nodes and values."""

from collections.abc import Iterator
from typing import Any, TypeGuard

import onnx_ir as ir

from tacticopt.core.tensors import Array
from tacticopt.model.graph import SMALL_ELEMENTS


def is_op(node: ir.Node | None, *operators: str) -> TypeGuard[ir.Node]:
    return node is not None and not node.domain and node.op_type in operators


def nodes_of(model: ir.Model, *operators: str) -> Iterator[ir.Node]:
    """The top-level nodes of these operators, as the graph stands now."""
    return iter([node for node in model.graph if is_op(node, *operators)])


def operand(node: ir.Node, position: int) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[position]
    assert value is not None
    return value


def made_by(value: ir.Value | None, *operators: str) -> ir.Node | None:
    producer = value.producer() if value is not None else None
    return producer if is_op(producer, *operators) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The stored tensor that a value is, also through Identity nodes. Nothing is read."""
    while identity := made_by(value, "Identity"):
        value = identity.inputs[0]
    return value.const_value if value is not None else None


def small_constant(value: ir.Value | None) -> Array | None:
    tensor = constant(value)
    return tensor.numpy() if tensor is not None and tensor.size <= SMALL_ELEMENTS else None


def opset_of(model: ir.Model) -> int:
    return max(model.opset_imports.get(domain, 0) for domain in ("", "ai.onnx"))
