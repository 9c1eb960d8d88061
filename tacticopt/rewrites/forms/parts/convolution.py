"""A convolution with stored weights, and what each of its outputs reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.tensors import Array
from tacticopt.rewrites.forms.parts.layout import Layout, Size, fixed_shape
from tacticopt.rewrites.match.linear_layers import LinearLayer
from tacticopt.rewrites.match.patterns import attribute, is_op, operand

# Tensor cores load FP16 channels eight at a time.
ALIGNMENT = 8
# No form is offered whose weights would have more elements, since reading them takes longer.
MOST_WEIGHTS = 1 << 26


@dataclass(frozen=True)
class Axis:
    """One spatial axis of a convolution."""

    # Of the input. None where it is dynamic.
    size: int | None
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def in_blocks(self, outputs: int) -> "Pattern":
        """A Conv along this axis, seen as so many outputs at a time."""
        reads = tuple(
            (phase, phase * self.stride + tap * self.dilation - self.before, tap)
            for phase in range(outputs)
            for tap in range(self.kernel)
        )
        added = self.before + self.after - self.reach + self.stride
        return Pattern(outputs, outputs * self.stride, reads, (1, added, self.stride))


POINT = Axis(1, 1, 1, 1, 0, 0)


@dataclass(frozen=True)
class Pattern:
    """What the outputs read along one axis. It repeats every `period` outputs and `step` inputs."""

    period: int
    step: int
    # An output's phase, an input's offset, and the tap of the kernel that joins them.
    reads: tuple[tuple[int, int, int], ...]
    # The number of outputs is the number of inputs times the first, plus the second, by the third.
    scaling: tuple[int, int, int]
    # Outputs that come before the first real one, and are cropped.
    skipped: int = 0

    @property
    def first(self) -> int:
        return min(offset for _, offset, _ in self.reads)

    @property
    def last(self) -> int:
        return max(offset for _, offset, _ in self.reads)

    def end(self, new: Layout, inputs: Size) -> Size:
        """The number of outputs, the skipped ones included."""
        times, plus, by = self.scaling
        scaled = new.compute("Add", new.compute("Mul", inputs, times), plus + self.skipped * by)
        return new.compute("Div", scaled, by)


@dataclass(frozen=True)
class Convolution:
    layer: LinearLayer
    source: ir.Value
    axes: tuple[Axis, ...]
    groups: int
    # The channels of one group.
    inputs: int
    outputs: int

    @classmethod
    def of(cls, node: ir.Node | None, operator: str = "Conv") -> "Convolution | None":
        layer = LinearLayer.of(node) if is_op(node, operator) else None
        if layer is None or attribute(layer.node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
            return None
        node, (rows, columns, *kernel) = layer.node, layer.weight_shape
        rank, groups, source = len(kernel), attribute(node, "group", 1), operand(node, 0)
        if len(shape := fixed_shape(source)) != rank + 2 or "output_shape" in node.attributes:
            return None
        pads = attribute(node, "pads", [0] * 2 * rank)
        steps = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
        axes = tuple(map(Axis, shape[2:], kernel, *steps, pads[:rank], pads[rank:]))
        channels = (columns, rows // groups) if operator == "Conv" else (rows // groups, columns)
        return cls(layer, source, axes, groups, *channels)

    @property
    def node(self) -> ir.Node:
        return self.layer.node

    @property
    def taps(self) -> int:
        return math.prod(axis.kernel for axis in self.axes)

    def read_weight(self) -> Array:
        """By group, output, input and then the kernel's axes."""
        weight = self.layer.weight.numpy()
        grouped = weight.reshape(self.groups, -1, *weight.shape[1:])
        return grouped if self.node.op_type == "Conv" else grouped.swapaxes(1, 2)

    def spread_weight(self, patterns: Sequence[Pattern], spans: Sequence[range]) -> Array:
        """The Toeplitz form: each axis of the kernel becomes a phase and an offset in its span.

        Offsets beyond the span must read only padding.
        """
        weight = self.read_weight()
        for axis, pattern, span in zip(self.axes, patterns, spans, strict=True):
            places = np.zeros((axis.kernel, pattern.period, len(span)), weight.dtype)
            for phase, offset, tap in pattern.reads:
                if offset in span:
                    places[tap, phase, span.index(offset)] = 1
            weight = np.tensordot(weight, places, (3, 0))
        return weight

    def written(
        self, new: Layout, source: ir.Value, weight: Array, bias: Array, axes: Sequence[Axis]
    ) -> ir.Value:
        """A Conv that takes this one's name. Its weight has the axes of `read_weight`."""
        return new.add(
            "Conv",
            source,
            new.constant(np.ascontiguousarray(weight.reshape(-1, *weight.shape[2:]))),
            new.constant(bias.ravel()),
            heir_of=self.node,
            group=len(weight),
            kernel_shape=weight.shape[3:],
            strides=[axis.stride for axis in axes],
            dilations=[axis.dilation for axis in axes],
            pads=[*(axis.before for axis in axes), *(axis.after for axis in axes)],
        )

    def reading(self, source: ir.Value) -> "Convolution":
        sizes = zip(self.axes, fixed_shape(source)[2:], strict=True)
        return replace(self, source=source, axes=tuple(replace(a, size=s) for a, s in sizes))


def convolution(node: ir.Node, operator: str = "Conv") -> Convolution:
    """Of a node that a form has offered values for."""
    found = Convolution.of(node, operator)
    assert found is not None
    return found


def rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
