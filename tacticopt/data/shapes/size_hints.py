"""What a graph says about its inputs' open dimensions: fixed by a weight, spatial, or a cache."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from tacticopt.core.records.tensors import TensorSpec
from tacticopt.data.shapes.dimensions import Symbol, symbols_of
from tacticopt.model.graph import all_graphs, all_nodes, constants, inferred_types
from tacticopt.model.nodes import attributes

# A tensor's axes: each a size, an input's open dimension, or None where it is unknown.
_Axes = Sequence[int | Symbol | None]

_SLIDING = frozenset({"AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool"})
_BROADCASTING = frozenset({"Add", "Div", "Max", "Min", "Mul", "PRelu", "Pow", "Sub", "Where"})
_BY_CHANNEL = frozenset({"BatchNormalization", "ConvTranspose", "InstanceNormalization"})
_BY_FEATURE = frozenset({"LayerNormalization", "RMSNormalization"})
_RECURRENT = frozenset({"GRU", "LSTM", "RNN"})


@dataclass
class SizeHints:
    # Sizes that a weight or another tensor dictates, such as the first layer's channels.
    fixed: dict[Symbol, int] = field(default_factory=dict)
    # Dimensions that a convolution or a pooling slides along, each with that layer's spatial rank.
    spatial: dict[Symbol, int] = field(default_factory=dict)
    # Dimensions along which an input is appended to, each with the appended length if known.
    caches: dict[Symbol, int | Symbol | None] = field(default_factory=dict)
    # The most that the model shrinks a spatial axis. Skip connections need a multiple of it.
    stride: int = 1


def size_hints(stripped: ModelProto, inputs: Sequence[TensorSpec]) -> SizeHints:
    """`stripped` is a model without its large weights, and is changed."""
    shapes = _traced_shapes(stripped, inputs)
    hints = SizeHints(stride=_total_stride(stripped.graph))
    for node in all_nodes(stripped.graph):
        operands = [shapes.get(name, ()) for name in node.input]
        # An operand of unknown rank says nothing, and a malformed node is refused later.
        with suppress(IndexError, KeyError, TypeError):
            for first, second in _equal_axes(node, operands):
                for symbol, size in ((first, second), (second, first)):
                    if isinstance(symbol, str | tuple) and isinstance(size, int):
                        hints.fixed.setdefault(symbol, size)
            if node.op_type in _SLIDING:
                for axis in operands[0][2:]:
                    if isinstance(axis, str | tuple):
                        hints.spatial.setdefault(axis, len(operands[0]) - 2)
            if node.op_type == "Concat" and any(spec.name == node.input[0] for spec in inputs):
                along = attributes(node)["axis"]
                if isinstance(grown := operands[0][along], str | tuple):
                    hints.caches.setdefault(grown, operands[1][along] if operands[1] else None)
    return hints


def _traced_shapes(model: ModelProto, inputs: Sequence[TensorSpec]) -> dict[str, _Axes]:
    """Give each open dimension a label, and let shape inference carry it through the graph."""
    graph, labelled = model.graph, {}
    declared = {value.name: value.type.tensor_type.shape.dim for value in graph.input}
    for spec in (each for each in inputs if each.is_open):
        for dim, symbol in zip(declared[spec.name], symbols_of(spec), strict=True):
            if symbol is not None:
                dim.dim_param = f"open {symbol!r}"
                labelled[dim.dim_param] = symbol
    # The exporter's own names would hide the labels.
    graph.ClearField("value_info")
    for output in graph.output:
        output.type.tensor_type.ClearField("shape")
    shapes: dict[str, _Axes] = {
        name: [d.dim_value or labelled.get(d.dim_param) for d in value.type.tensor_type.shape.dim]
        for name, value in inferred_types(model).items()
    }
    return shapes | {n: list(t.dims) for g in all_graphs(graph) for n, t in constants(g).items()}


def _equal_axes(node: NodeProto, operands: Sequence[_Axes]) -> Iterator[tuple[object, object]]:
    """Pairs of axes that the node needs to be of one size."""
    kind, given = node.op_type, attributes(node)
    if kind == "Conv" and isinstance(per_group := operands[1][1], int):
        yield operands[0][1], per_group * given.get("group", 1)
    elif kind in _BY_CHANNEL:
        yield operands[0][1], operands[1][0]
    elif kind in _RECURRENT:
        yield operands[0][2], operands[1][2]
    elif kind == "MatMul":
        yield operands[0][-1], operands[1][-2:][0]
    elif kind == "Gemm":
        yield operands[0][1 - given.get("transA", 0)], operands[1][given.get("transB", 0)]
    elif kind in _BROADCASTING or kind in _BY_FEATURE:
        pairs = zip(reversed(operands[0]), reversed(operands[1]), strict=False)
        yield from (pair for pair in pairs if 1 not in pair)
    elif kind == "Concat":
        for other in operands[1:]:
            pairs = zip(operands[0], other, strict=False)
            yield from (p for axis, p in enumerate(pairs) if axis != given["axis"] % len(other))


def _total_stride(graph: GraphProto) -> int:
    stored = constants(graph)
    strides: dict[str, int] = {}
    for node in graph.node:
        if node.op_type in ("Shape", "Size"):
            continue
        before = max((strides.get(name, 1) for name in node.input), default=1)
        after = before
        with suppress(TypeError, ValueError, onnx.checker.ValidationError):
            after = _stride_after(node, before, stored)
        strides |= dict.fromkeys(filter(None, node.output), max(1, after))
    return max(strides.values(), default=1)


def _stride_after(node: NodeProto, before: int, stored: Mapping[str, TensorProto]) -> int:
    given = attributes(node)
    step = max(1, math.lcm(*given.get("strides", [given.get("blocksize", 1)])))
    if node.op_type in ("ConvTranspose", "DepthToSpace"):
        return before // step
    if node.op_type in ("Resize", "Upsample"):
        scales = [stored[name] for name in node.input[1:3] if name in stored][-1:]
        factors = [float(f) for tensor in scales for f in numpy_helper.to_array(tensor).ravel()]
        # Where the scale is computed, the usual one is taken.
        return before // max(1, round(max(factors, default=2)))
    return before * step if node.op_type in _SLIDING or node.op_type == "SpaceToDepth" else before
