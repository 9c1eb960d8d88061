"""Sizes to advise for dynamic dimensions, the likeliest to run first.

The graph tells which dimensions a weight fixes, which are spatial, and which are a cache's.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from tacticopt.core.records.tensors import TensorSpec
from tacticopt.data.shapes.dimensions import Symbol, symbols_of
from tacticopt.data.shapes.missing import USUAL_EXTENTS, Guess, MissingSizes
from tacticopt.model.graph import all_graphs, all_nodes, attributes, constants, inferred_types

# A tensor's axes: each a size, an input's dynamic dimension, or None where it is unknown.
_Axes = Sequence[int | Symbol | None]

_SLIDING = frozenset({"AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool"})
_BROADCASTING = frozenset({"Add", "Div", "Max", "Min", "Mul", "PRelu", "Pow", "Sub", "Where"})
_BY_CHANNEL = frozenset({"BatchNormalization", "ConvTranspose", "InstanceNormalization"})
_BY_FEATURE = frozenset({"LayerNormalization", "RMSNormalization"})
_RECURRENT = frozenset({"GRU", "LSTM", "RNN"})

_CACHE_LENGTH = 64
_CACHE_NAME = re.compile(r"(?i)past|cache")
_TOTAL_NAME = re.compile(r"(?i)mask|total")
_COMMON_SIZES = (128, 64, 32, 16, 8, 4, 3, 2, 1, 28, 96, 224, 256, 299, 384, 512, 640, 1024, 16000)
_LARGEST_SCANNED = 1024
_MOST_SCANNED_ALONE = 4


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
    """Give each dynamic dimension a label, and let shape inference carry it through the graph."""
    graph, labelled = model.graph, {}
    declared = {value.name: value.type.tensor_type.shape.dim for value in graph.input}
    for spec in (each for each in inputs if each.is_dynamic):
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


def guesses(missing_sizes: MissingSizes, hints: SizeHints) -> Iterator[Guess]:
    """The graph's own suggestion, and then that with some dimensions at every other size."""
    missing = missing_sizes.missing
    free = [symbol for symbol in missing if symbol not in hints.fixed]
    spatial = [symbol for symbol in free if symbol in hints.spatial]
    every = [*dict.fromkeys([*missing, *missing_sizes.sizes, *missing_sizes.formulas])]
    named = _named_like(_CACHE_NAME, missing_sizes, every)
    caches = [
        symbol
        for symbol in dict.fromkeys([*hints.caches, *named])
        if symbol not in (*hints.fixed, *hints.spatial, *missing_sizes.formulas)
    ]
    others = [symbol for symbol in free if symbol not in (*spatial, *caches)]
    # A decoder's mask covers the cache and the new tokens, whatever its length is named.
    masks = _named_like(_TOTAL_NAME, missing_sizes, every) if caches else []
    totals = [symbol for symbol in others if symbol in masks]
    misnamed = [text for text in missing_sizes.formulas if text in masks]
    steps = [symbol for symbol in others if symbol not in totals]
    open_caches = [symbol for symbol in caches if symbol in missing]

    first = {symbol: hints.fixed.get(symbol, size) for symbol, size in missing.items()}
    for symbol in spatial:
        usual = USUAL_EXTENTS.get(hints.spatial[symbol], min(USUAL_EXTENTS.values()))
        first[symbol] = math.ceil(usual / hints.stride) * hints.stride
    if caches:
        first |= dict.fromkeys(open_caches, _CACHE_LENGTH) | dict.fromkeys(steps, 1)

    def with_totals(guess: dict[Symbol, int], symbols: Sequence[Symbol]) -> Guess:
        if not symbols:
            return guess
        sizes = {**missing_sizes.sizes, **{symbol: (n, n, n) for symbol, n in guess.items()}}
        step = hints.caches.get(caches[0]) or 1
        added = (step,) * 3 if isinstance(step, int) else sizes.get(step, (1, 1, 1))
        low, best, high = map(sum, zip(sizes.get(caches[0], (0, 0, 0)), added, strict=True))
        return {**guess, **dict.fromkeys(symbols, (low, best, high))}

    yield with_totals(first, totals)
    if misnamed:
        yield with_totals(first, [*totals, *misnamed])
    alone = [[symbol] for symbol in missing] if len(missing) <= _MOST_SCANNED_ALONE else []
    groups = [spatial, open_caches, others, free, *alone]
    distinct = [*dict.fromkeys(map(tuple, filter(None, groups)))]
    # A model that was traced on its first step may take only an empty cache.
    for size in dict.fromkeys(chain(_COMMON_SIZES, [0], range(1, _LARGEST_SCANNED))):
        for group in distinct if size else filter(None, [tuple(open_caches)]):
            guess = first | dict.fromkeys(group, size)
            yield with_totals(guess, totals)
            if set(totals) & set(group):
                yield guess


def _named_like(
    pattern: re.Pattern[str], missing_sizes: MissingSizes, symbols: Sequence[Symbol]
) -> list[Symbol]:
    """The symbols whose name matches, or that occur only in inputs whose names do."""

    def matches(symbol: Symbol) -> bool:
        owners = [spec.name for spec in missing_sizes.inputs if symbol in symbols_of(spec)]
        is_named = isinstance(symbol, str) and pattern.search(symbol)
        return bool(is_named or (owners and all(map(pattern.search, owners))))

    return list(filter(matches, symbols))
