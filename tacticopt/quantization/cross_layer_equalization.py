"""Cross-layer equalization: rescale channels between convolutions, so one INT8 scale fits all.

A channel is scaled up in the weights that produce it, and down in the weights that consume it.
ReLU, pooling, residual additions and concatenations pass the factor through unchanged.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.recipe import Equalization
from tacticopt.core.records.tensors import Array
from tacticopt.model.graph import attributes
from tacticopt.model.ir_model import Stored, Tensor, name_of, readers, reads_values, stored_tensors
from tacticopt.quantization.scales import output_axis

_GLOBAL_POOLS = frozenset({"GlobalAveragePool", "GlobalMaxPool"})
_HANDING_ON = _GLOBAL_POOLS | {"Add", "AveragePool", "Identity", "LeakyRelu", "MaxPool", "Relu"}
# Caps the gain: a channel that is near zero in calibration may be larger on other inputs.
_FAINTEST = 0.02


@dataclass
class Factors:
    """One node's per-channel equalization factors."""

    # The factors already applied to the node's input, and the factors to apply to its output.
    read: Array | None = None
    written: Array | None = None

    def scaled_weight(self, node: ir.Node, weight: Array) -> Array:
        rows = np.moveaxis(weight, output_axis(node), 0)
        shape, groups = rows.shape, attributes(node).get("group", 1)
        grouped = rows.reshape(groups, shape[0] // groups, shape[1], -1)
        if self.read is not None:
            grouped = grouped / self.read.reshape(groups, 1, -1, 1)
        if self.written is not None:
            grouped = grouped * self.written.reshape(groups, -1, 1, 1)
        return np.moveaxis(grouped.reshape(shape), 0, output_axis(node))


@dataclass(eq=False)
class _Stream:
    """Channels that must be scaled alike in every tensor that holds them."""

    writers: list[ir.Node]
    width: int
    tensors: set[Tensor] = field(default_factory=set)


# For each tensor, the streams that lie one after another along its channels.
_Layouts = dict[Tensor, tuple[_Stream, ...]]


def equalizing_factors(
    model: ir.Model, peaks: Mapping[str, Array], how: Equalization
) -> dict[str, Factors]:
    """Return each node's factors, given the per-channel peaks of the tensors to be quantized.

    A channel's gain is a power of its gap to the largest channel. Closing the whole gap suits the
    activations best, but widens the weights' range. No tensor's overall peak rises.
    """
    graph, stored = model.graph, stored_tensors(model)
    layouts = _layouts(graph, stored, how.crosses_concat)
    exposed = _exposed(graph, stored, layouts)
    shares: dict[_Stream, Array] = {}
    for tensor, streams in layouts.items():
        if (
            (name := name_of(tensor)) in peaks
            and peaks[name].any()
            and not exposed.issuperset(streams)
        ):
            ends = np.cumsum([stream.width for stream in streams])
            parts = np.split(peaks[name] / peaks[name].max(), ends[:-1])
            for stream, part in zip(streams, parts, strict=True):
                shares[stream] = np.maximum(shares.get(stream, _FAINTEST), part)
    gains = {s: share**-how.strength for s, share in shares.items() if s not in exposed}
    factors: dict[str, Factors] = defaultdict(Factors)
    for stream, own in gains.items():
        for writer in stream.writers:
            factors[name_of(writer)].written = own
    for reader in (node for node in graph if _is_weighted(node, stored)):
        if not gains.keys().isdisjoint(streams := layouts.get(reader.inputs[0], ())):
            parts = [gains.get(stream, np.ones(stream.width, np.float32)) for stream in streams]
            factors[name_of(reader)].read = np.concatenate(parts)
    return dict(factors)


def _exposed(graph: ir.Graph, stored: Stored, layouts: _Layouts) -> set[_Stream]:
    """The streams that reach an output, or a node that can neither undo nor pass on a factor."""

    def takes_factors(node: ir.Node) -> bool:
        return node.graph is graph and (node.outputs[0] in layouts or _is_weighted(node, stored))

    return {
        stream
        for tensor, streams in layouts.items()
        if tensor in graph.outputs
        or any(reads_values(n, at) and not takes_factors(n) for n, at in readers([tensor]))
        for stream in streams
    }


def _layouts(graph: ir.Graph, stored: Stored, crosses_concat: bool) -> _Layouts:
    layouts: _Layouts = {}
    ranks: dict[Tensor, int] = {}
    pooled = set()
    for node in graph:
        result = node.outputs[0]
        operands = [layouts.get(tensor, ()) for tensor in node.inputs]
        if node.op_type == "Conv" and _is_weighted(node, stored):
            dims = stored[node.inputs[1]].shape.numpy()
            streams: tuple[_Stream, ...] = (_Stream([node], dims[0]),)
            ranks[result] = len(dims)
        elif node.domain or not operands or not all(operands):
            continue
        elif node.op_type == "Concat" and crosses_concat and _is_on_channels(node, ranks):
            streams = sum(operands, ())
        elif (
            node.op_type == "Flatten" and _is_on_channels(node, ranks) and node.inputs[0] in pooled
        ):
            streams, ranks[result] = operands[0], 2
        elif node.op_type in _HANDING_ON:
            # An addition may broadcast one channel over many, or a vector over a feature map.
            if len({(ranks[n], *(s.width for s in layouts[n])) for n in node.inputs}) > 1:
                continue
            for index in range(len(operands[0])):
                _merge(
                    layouts,
                    *(layouts[tensor][index] for tensor in (node.inputs[0], node.inputs[-1])),
                )
            streams = layouts[node.inputs[0]]
        else:
            continue
        layouts[result] = streams
        ranks[result] = ranks.get(result) or ranks[node.inputs[0]]
        for stream in streams:
            stream.tensors.add(result)
        if node.op_type in _GLOBAL_POOLS:
            pooled.add(result)
    return layouts


def _merge(layouts: _Layouts, first: _Stream, second: _Stream) -> None:
    small, large = sorted((first, second), key=lambda stream: len(stream.tensors))
    if small is not large:
        large.tensors |= small.tensors
        large.writers += small.writers
        for tensor in small.tensors:
            layouts[tensor] = tuple(large if each is small else each for each in layouts[tensor])


def _is_on_channels(node: ir.Node, ranks: Mapping[Tensor, int]) -> bool:
    return attributes(node).get("axis", 1) in (1, 1 - ranks[node.inputs[0]])


def _is_weighted(node: ir.Node, stored: Stored) -> bool:
    is_plain = node.op_type in ("Conv", "Gemm") and not attributes(node).get("transA")
    return is_plain and not node.domain and all(n in stored for n in node.inputs[1:] if n)
