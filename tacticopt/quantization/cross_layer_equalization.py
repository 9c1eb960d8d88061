"""Cross-layer equalization: rescale channels between convolutions, so one INT8 scale fits all.

A channel is scaled up in the weights that produce it, and down in the weights that consume it.
ReLU, pooling and residual additions pass the factor through unchanged.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto

from tacticopt.core.tensors import Array
from tacticopt.model.graph import Flow, carries_values, constants
from tacticopt.model.nodes import attributes
from tacticopt.quantization.rounding import output_axis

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

    def scaled_weight(self, node: NodeProto, weight: Array) -> Array:
        rows = np.moveaxis(weight, output_axis(node), 0)
        shape, groups = rows.shape, attributes(node).get("group", 1)
        grouped = rows.reshape(groups, shape[0] // groups, shape[1], -1)
        if self.read is not None:
            grouped = grouped / self.read.reshape(groups, 1, -1, 1)
        if self.written is not None:
            grouped = grouped * self.written.reshape(groups, -1, 1, 1)
        return np.moveaxis(grouped.reshape(shape), 0, output_axis(node))


@dataclass
class _Stream:
    """Tensors that must all be scaled alike."""

    tensors: set[str] = field(default_factory=set)
    writers: list[NodeProto] = field(default_factory=list)


def equalizing_factors(graph: GraphProto, peaks: Mapping[str, Array]) -> dict[str, Factors]:
    """Return each node's factors, given the per-channel peaks of the tensors to be quantized.

    A channel's gain is the square root of its gap to the largest channel, since closing the whole
    gap would widen the weights' range. No tensor's overall peak rises.
    """
    stored, flow = constants(graph), Flow(graph)
    results = {value.name for value in graph.output}
    top_level = {node.output[0] for node in graph.node}
    factors: dict[str, Factors] = defaultdict(Factors)
    for stream in _streams(graph, stored):
        readers = [
            (node, position)
            for node, position in flow.readers(sorted(stream.tensors))
            # A convolution may write into the very stream that it reads.
            if (node.op_type == "Conv" or node.output[0] not in stream.tensors)
            and carries_values(node, position)
        ]
        shares = [
            peaks[n] / peaks[n].max() for n in stream.tensors if n in peaks and peaks[n].any()
        ]
        # An addition may broadcast one channel over many, or a vector over a feature map.
        shapes = {(w.dims[0], len(w.dims)) for w in (stored[n.input[1]] for n in stream.writers)}
        is_closed = results.isdisjoint(stream.tensors) and all(
            position == 0 and node.output[0] in top_level and _is_weighted(node, stored)
            for node, position in readers
        )
        if shares and is_closed and len(shapes) == 1:
            gains = np.maximum(np.max(shares, axis=0), _FAINTEST) ** -0.5
            for writer in stream.writers:
                factors[writer.name].written = gains
            for reader, _ in readers:
                factors[reader.name].read = gains
    return dict(factors)


def _streams(graph: GraphProto, stored: Mapping[str, TensorProto]) -> Iterator[_Stream]:
    stream_of: dict[str, _Stream] = {}
    pooled = set()
    for node in graph.node:
        result = node.output[0]
        flattens = node.op_type == "Flatten" and attributes(node).get("axis", 1) == 1
        hands_on = node.op_type in _HANDING_ON or (flattens and node.input[0] in pooled)
        if node.op_type == "Conv" and _is_weighted(node, stored):
            stream_of[result] = _Stream({result}, [node])
        elif hands_on and not node.domain and all(name in stream_of for name in node.input):
            small, large = sorted(
                (stream_of[node.input[0]], stream_of[node.input[-1]]), key=lambda s: len(s.tensors)
            )
            if small is not large:
                large.tensors |= small.tensors
                large.writers += small.writers
                stream_of |= dict.fromkeys(small.tensors, large)
            large.tensors.add(result)
            stream_of[result] = large
            if node.op_type in _GLOBAL_POOLS:
                pooled.add(result)
    yield from {id(stream): stream for stream in stream_of.values()}.values()


def _is_weighted(node: NodeProto, stored: Mapping[str, TensorProto]) -> bool:
    is_plain = node.op_type in ("Conv", "Gemm") and not attributes(node).get("transA")
    return is_plain and not node.domain and all(n in stored for n in node.input[1:] if n)
