"""Nodes that read only constants become constants. A weight is not read until it is saved."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from tacticopt.model.graph import SMALL_ELEMENTS
from tacticopt.model.ir_model import Tensor, downstream, subgraphs_of
from tacticopt.rewrites.canonical.evaluation import Kernel, anonymous
from tacticopt.rewrites.match.patterns import is_op, small_constant

# A larger result that is no rearranged weight would bloat the engine.
_MOST_ELEMENTS = 1 << 22
# Rearranging a weight holds it twice in memory, which no pattern is worth for a larger one.
_LARGEST_WEIGHT = 1 << 26
# Folding Q/DQ would undo the quantization.
_NEVER = ("Bernoulli", "DequantizeLinear", "Dropout", "Multinomial", "QuantizeLinear", "Random")
# A delayed result is computed anew for each reader, which a long chain would multiply.
_MOST_DELAYS = 6


def is_foldable(node: ir.Node) -> bool:
    is_kept = node.op_type.startswith(_NEVER) and not is_integer_bias(node)
    return not (node.domain or is_kept or subgraphs_of(node)) and all(
        value.const_value is not None for value in node.inputs if value
    )


def is_integer_bias(node: ir.Node) -> bool:
    """ONNX Runtime's quantizer stores biases as int32, where TensorRT wants floats."""
    stored = node.inputs[0] if is_op(node, "DequantizeLinear") and node.inputs else None
    tensor = stored and ir.convenience.get_const_tensor(stored)
    return tensor is not None and tensor.dtype == ir.DataType.INT32


class Constants:
    def __init__(self, graph: ir.Graph, opset: int, has_weights: bool) -> None:
        self._opset, self._has_weights = opset, has_weights
        self._data = downstream(graph.inputs)
        self._delays: dict[Tensor, int] = {}
        self._first: dict[object, Sequence[ir.Value]] = {}

    def twins(self, node: ir.Node) -> Sequence[ir.Value] | None:
        """What a like node was folded to. Layers that shared a weight then still do."""
        return self._first.get(_signature(node))

    def note(self, node: ir.Node, results: Sequence[ir.Value]) -> None:
        self._first[_signature(node)] = results
        depth = 1 + max((self._delays.get(value, 0) for value in node.inputs), default=0)
        self._delays |= {v: depth for v in results if isinstance(v.const_value, ir.LazyTensor)}

    def results(self, node: ir.Node) -> Sequence[ir.TensorProtocol] | None:
        """Of a foldable node, or None if it stays."""
        given = [value for value in node.inputs if value]
        tensors = [value.const_value for value in given if value.const_value is not None]
        outputs = [value for value in node.outputs if value.name]
        counts = [_count(value) for value in outputs]
        size = sum(filter(None, counts))
        if size > max(_MOST_ELEMENTS, min(_LARGEST_WEIGHT, sum(map(self._freed, given)))):
            return None
        if not (kernel := Kernel(node, self._opset)).exists or not all(
            map(_is_plain, given + outputs)
        ):
            return None
        is_cheap = size <= SMALL_ELEMENTS and all(small_constant(v) is not None for v in given)
        if not is_cheap and None not in counts and self._should_wait(node, size):
            return [kernel.later(tensors, value, at) for at, value in enumerate(outputs)]
        arrays = kernel.run([t.numpy() for t in tensors]) if is_cheap or self._has_weights else None
        return None if arrays is None else [ir.Tensor(array) for array in arrays]

    def _should_wait(self, node: ir.Node, size: int) -> bool:
        is_near = all(self._delays.get(value, 0) < _MOST_DELAYS for value in node.inputs)
        return not self._has_weights or (size > SMALL_ELEMENTS and is_near)

    def _freed(self, value: ir.Value) -> int:
        """Its elements, unless a layer reads it as it is, as with an embedding tied to the head."""
        if (count := _count(value) or 0) <= SMALL_ELEMENTS:
            return count
        return 0 if any(node.outputs[0] in self._data for node in value.consumers()) else count


def _signature(node: ir.Node) -> object:
    """Floats count by identity, so that the graph does not depend on what training made of them."""

    def identity(value: ir.Value | None) -> object:
        array = small_constant(value)
        if array is None or array.dtype.kind not in "biu":
            return value
        return array.dtype, array.shape, array.tobytes()

    return anonymous(node).SerializeToString(), *map(identity, node.inputs)


def _count(value: ir.Value) -> int | None:
    shape = value.shape
    return math.prod(shape.numpy()) if shape is not None and shape.is_static() else None


def _is_plain(value: ir.Value) -> bool:
    """Whether ONNX Runtime takes and gives it as an array."""
    return (
        isinstance(value.type, ir.TensorType) and value.type.dtype.numpy().char in "?bBhHiIlLqQefd"
    )
