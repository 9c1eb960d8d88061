"""One view of the layers with a constant weight: Conv, ConvTranspose, Gemm and MatMul."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.tensors import Array, Shape
from tacticopt.rewrites.match.patterns import (
    attribute,
    constant,
    made_by,
    nodes_of,
    only_reader,
    operand,
    other_operand,
)

CONVOLUTIONS = ("Conv", "ConvTranspose")


@dataclass(frozen=True)
class LinearLayer:
    node: ir.Node
    weight: ir.TensorProtocol
    # A MatMul has none of its own.
    bias: ir.TensorProtocol | None

    @classmethod
    def of(cls, node: ir.Node) -> "LinearLayer | None":
        weight, given = constant(node.inputs[1]), next(filter(None, node.inputs[2:]), None)
        if weight is None or not weight.dtype.is_floating_point():
            return None
        has_rank = len(weight.shape) > 2 if node.op_type in CONVOLUTIONS else len(weight.shape) == 2
        if not has_rank or not attribute(node, "alpha", 1.0) == attribute(node, "beta", 1.0) == 1:
            return None
        layer = cls(node, weight, bias := constant(given))
        is_vector = bias is not None and bias.shape.numpy() in (
            (layer.channels,),
            (1, layer.channels),
        )
        return layer if given is None or is_vector else None

    @property
    def weight_shape(self) -> Shape:
        return tuple(self.weight.shape.numpy())

    @property
    def channels(self) -> int:
        """Of the output."""
        if self.node.op_type == "ConvTranspose":
            return self.weight_shape[1] * int(attribute(self.node, "group", 1))
        return self.weight_shape[0 if self._has_channels_first else 1]

    def read_bias(self) -> Array:
        dtype = self.weight.dtype.numpy()
        return np.zeros(self.channels, dtype) if self.bias is None else self.bias.numpy().ravel()

    @property
    def channel_axis(self) -> int:
        """Of the output, counted from the last."""
        return 1 - len(self.weight_shape) if self.node.op_type in CONVOLUTIONS else -1

    def scaled_weight(self, scales: Array) -> Array:
        """The weight that gives each output channel multiplied by its scale."""
        weight = self.weight.numpy()
        # Narrower types would round the scales, and wider ones double a large weight's memory.
        scales = scales.astype(np.result_type(np.float32, weight.dtype))
        if self.node.op_type == "ConvTranspose":
            groups = attribute(self.node, "group", 1)
            grouped = weight.reshape(groups, -1, weight.shape[1], weight[0, 0].size)
            return np.asarray(grouped * scales.reshape(groups, 1, -1, 1)).reshape(weight.shape)
        trailing = weight.ndim - 1 if self._has_channels_first else 0
        return np.asarray(weight * scales.reshape(-1, *[1] * trailing))

    @property
    def _has_channels_first(self) -> bool:
        return self.node.op_type == "Conv" or bool(attribute(self.node, "transB"))


@dataclass(frozen=True)
class Linear:
    """A MatMul by a weight, with the Add of its bias if it has one."""

    nodes: tuple[ir.Node, ...]
    weight: ir.TensorProtocol
    bias: ir.TensorProtocol | None = None

    @classmethod
    def starting_at(cls, matmul: ir.Node) -> "Linear | None":
        if not (layer := LinearLayer.of(matmul)):
            return None
        add = only_reader(matmul.outputs[0], "Add", but_for_shape=True)
        bias = constant(other_operand(add, matmul.outputs[0])) if add else None
        if add and bias is not None and bias.shape.numpy() == (layer.channels,):
            return cls((matmul, add), layer.weight, bias)
        return cls((matmul,), layer.weight)

    @classmethod
    def ending_in(cls, value: ir.Value) -> "Linear | None":
        add = made_by(value, "Add")
        products = filter(
            None, (made_by(each, "MatMul") for each in (add.inputs if add else [value]))
        )
        found = filter(None, map(cls.starting_at, products))
        return next((each for each in found if each.result is value), None)

    @property
    def source(self) -> ir.Value:
        return operand(self.nodes[0], 0)

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def width(self) -> int:
        return self.weight.shape.numpy()[1]

    def read_bias(self) -> Array:
        dtype = self.weight.dtype.numpy()
        return np.zeros(self.width, dtype) if self.bias is None else self.bias.numpy()


def linear_layers(model: ir.Model, *operators: str) -> Iterator[LinearLayer]:
    """Those of these operators, or of all four."""
    nodes = nodes_of(model, *(operators or (*CONVOLUTIONS, "Gemm", "MatMul")))
    return filter(None, map(LinearLayer.of, nodes))
