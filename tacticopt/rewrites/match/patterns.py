"""Questions that the rewrites ask about nodes and values."""

from collections.abc import Iterator
from typing import Any, TypeGuard

import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import Array
from tacticopt.model.graph import SMALL_ELEMENTS
from tacticopt.model.ir_model import reads_values
from tacticopt.model.reading import NAMELESS

# A dynamic size is its name.
Size = int | str

RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
ELEMENTWISE = """
    Add Cast Clip Div Elu Erf Exp Gelu HardSigmoid HardSwish Identity LeakyRelu Max Min Mul Neg Pow
    Reciprocal Relu Sigmoid Softplus Sqrt Sub Tanh
""".split()  # noqa: SIM905
_WITH_SELECTIONS = (*ELEMENTWISE, "IsNaN", "Where")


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


def only_reader(value: ir.Value, *operators: str, but_for_shape: bool = False) -> ir.Node | None:
    """The one node that needs a value, if it is in the same graph and of any given operators."""
    readers = [node for node in value.consumers() if reads_values(node) or not but_for_shape]
    if len(readers) != 1 or value.is_graph_output() or readers[0].graph is not value.graph:
        return None
    return readers[0] if not operators or is_op(readers[0], *operators) else None


def other_operand(node: ir.Node, value: ir.Value | None) -> ir.Value:
    """Of a node with two inputs."""
    return operand(node, 1 if node.inputs[0] is value else 0)


def constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The stored tensor that a value is, also through Identity. No weight is read."""
    while identity := made_by(value, "Identity"):
        value = identity.inputs[0]
    return value.const_value if value is not None else None


def small_constant(value: ir.Value | None) -> Array | None:
    """A lazy one is made of a weight, which may not be there while patterns are looked for."""
    tensor = constant(value)
    if tensor is None or tensor.size > SMALL_ELEMENTS or isinstance(tensor, ir.LazyTensor):
        return None
    return tensor.numpy()


def scalar(value: ir.Value | None) -> float | None:
    tensor = constant(value)
    array = small_constant(value) if tensor is not None and tensor.size == 1 else None
    return None if array is None else float(array.item())


def sizes_of(value: ir.Value | None) -> tuple[Size, ...] | None:
    """Equal names mean equal sizes."""
    if value is None or value.shape is None:
        return None

    def named(axis: int, dim: int | ir.SymbolicDim) -> Size:
        # Some exporters spell an input's dynamic size as -1 or 0.
        if isinstance(dim, int) and (dim > 0 or not value.is_graph_input()):
            return dim
        name = "" if isinstance(dim, int) else str(dim)
        return f"{value.name}/size{axis}" if name in NAMELESS else name

    return tuple(named(*each) for each in enumerate(value.shape))


def order_of(node: ir.Node) -> list[int] | None:
    """A Transpose's permutation."""
    if node.op_type != "Transpose":
        return None
    rank = len(sizes_of(node.inputs[0]) or ())
    return list(attribute(node, "perm", range(rank)[::-1])) or None


def unscaled(value: ir.Value) -> tuple[ir.Value, float, list[ir.Node]]:
    """A value as another one times a constant number, with the nodes that apply the number."""
    factor, nodes = 1.0, []
    while node := made_by(value, "Mul", "Div", "Neg"):
        first, last = scalar(node.inputs[0]), scalar(node.inputs[-1])
        if node.op_type == "Neg":
            value, factor = operand(node, 0), -factor
        elif last:
            value, factor = operand(node, 0), factor * (last if node.op_type == "Mul" else 1 / last)
        elif first and node.op_type == "Mul":
            value, factor = operand(node, 1), factor * first
        else:
            break
        nodes.append(node)
    return value, factor, nodes


def known_size(value: ir.Value | None, axis: int) -> int | None:
    shape = value.shape if value is not None and value.shape is not None else ()
    size = shape[axis] if -len(shape) <= axis < len(shape) else None
    return size if isinstance(size, int) and size > 0 else None


def fixed_sizes(value: ir.Value, request: Request) -> list[int | None]:
    """An input's dimensions, with None for each that neither the model nor the request fixes."""
    sizes = [size if isinstance(size, int) and size > 0 else None for size in value.shape or ()]
    ranges = request.shapes.get(value.name or "")
    # The range of an input that holds a shape is of its values, and its own shape is fixed.
    if ranges is None or None not in sizes:
        return sizes
    return [low if low == high else None for low, high in zip(ranges.min, ranges.max, strict=True)]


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
    return is_op(node, *_WITH_SELECTIONS)


def token_operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that may have tokens, and not a weight or the axes."""
    inputs = node.inputs if node.op_type in _WITH_SELECTIONS else node.inputs[:1]
    return [value for value in inputs if value is not None]
