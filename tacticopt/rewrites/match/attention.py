"""Finding an attention block's projections: MatMul by a weight, a bias, and a split into heads."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.tensors import Array
from tacticopt.rewrites.match.patterns import (
    attribute,
    constant,
    made_by,
    operand,
    small_constant,
    unscaled,
)

# From batch, tokens, heads, size. It is its own inverse.
HEADS_FIRST = (0, 2, 1, 3)


@dataclass(frozen=True)
class Projection:
    # From the MatMul to the Reshape and the Transpose, with any bias and constant scale between.
    nodes: tuple[ir.Node, ...]
    weight: ir.TensorProtocol
    bias: ir.TensorProtocol | None
    scale: float
    head_size: int

    @classmethod
    def ending_in(cls, value: ir.Value | None) -> "Projection | None":
        transpose = made_by(value, "Transpose")
        reshape = made_by(transpose.inputs[0], "Reshape") if transpose else None
        if not (transpose and reshape and len(reshape.inputs) == 2):
            return None
        flat, scale, scaling = unscaled(operand(reshape, 0))
        add = made_by(flat, "Add")
        for product, shift in (add.inputs, add.inputs[::-1]) if add else [(flat, None)]:
            matmul, bias = made_by(product, "MatMul"), constant(shift)
            weight = constant(matmul.inputs[1]) if matmul else None
            if matmul is None or weight is None or len(weight.shape) != 2:
                continue
            width = weight.shape.numpy()[1]
            size = _head_size(operand(reshape, 1), width)
            has_vector = add is None or (bias is not None and bias.shape.numpy() == (width,))
            if (
                has_vector
                and size > 0 == width % size
                and len(attribute(transpose, "perm", ())) == 4
            ):
                nodes = (matmul, *filter(None, [add]), *reversed(scaling), reshape, transpose)
                return cls(nodes, weight, bias, scale, size)
        return None

    @property
    def source(self) -> ir.Value:
        return operand(self.nodes[0], 0)

    @property
    def reshape(self) -> ir.Node:
        return self.nodes[-2]

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(attribute(self.nodes[-1], "perm"))

    @property
    def width(self) -> int:
        return self.weight.shape.numpy()[1]

    @property
    def heads(self) -> int:
        return self.width // self.head_size

    def read_weight(self) -> Array:
        return np.asarray(self.weight.numpy() * self.scale)

    def read_bias(self) -> Array:
        bias = np.zeros(self.width) if self.bias is None else self.bias.numpy() * self.scale
        return bias.astype(self.weight.dtype.numpy())


def _head_size(target: ir.Value, width: int) -> int:
    """The last size in a Reshape's target, which may be -1 after the heads. 0 if it is unknown."""
    concat = made_by(target, "Concat")
    sizes: list[int] = []
    for part in concat.inputs[-2:] if concat else [target]:
        unsqueeze = made_by(part, "Unsqueeze")
        values = small_constant(unsqueeze.inputs[0] if unsqueeze else part)
        sizes += [0] if values is None else values.ravel().tolist()
    heads, size = [0, 0, *sizes][-2:]
    return width // heads if size == -1 and heads > 0 else size
