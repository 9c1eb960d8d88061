"""Max calibration: find the quantizable nodes, and measure the ranges of their inputs."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from tacticopt.core.recipe import EIGHT_BITS, Calibration, Site, SiteKind
from tacticopt.core.saved_sets import Sets
from tacticopt.core.tensors import Array
from tacticopt.model.graph import constants, data_tensors
from tacticopt.model.node_names import read_with_node_names
from tacticopt.model.nodes import DEFAULT_DOMAINS, attributes
from tacticopt.model.weights import read_array
from tacticopt.quantization.rounding import noise, output_axis, scale_for, weight_scale
from tacticopt.reference.activations import watch

# With fewer input channels a convolution cannot fill an 8-bit tensor core.
_FEWEST_CHANNELS = 16


class _Place(NamedTuple):
    node: NodeProto
    kind: SiteKind
    position: int = 0
    partner: str | None = None

    @property
    def tensor(self) -> str:
        return str(self.node.input[self.position])


def calibrate(path: Path, sets: Sets) -> Calibration | None:
    """Return each quantization site's statistics, or None if ONNX Runtime cannot run the model."""
    model = read_with_node_names(path)
    stored, places = constants(model.graph), list(_places(model))
    if not places:
        return Calibration()
    weighted = [place.node for place in places if place.kind != "residual"]
    weight_noise = {
        node.name: _weight_noise(node, read_array(stored[node.input[1]], path.parent))
        for node in weighted
    }
    uses = {node.name: _uses(node, stored[node.input[1]].dims) for node in weighted}
    ranks = {node.name: len(stored[node.input[1]].dims) for node in weighted if _has_channels(node)}
    by_channel = [place for place in places if (place.partner or place.node.name) in ranks]
    tensors = list(dict.fromkeys(place.tensor for place in places))
    tensor_ranks = {place.tensor: ranks[place.partner or place.node.name] for place in by_channel}
    if (activity := watch(model, path.parent, tensors, sets, tensor_ranks)) is None:
        return None
    sites = []
    for place in places:
        seen, name = activity[place.tensor], place.node.name
        # No clipping: clipping errors add up over the layers, whereas rounding errors cancel.
        noises = {
            kind: noise(seen.sample, scale_for(seen.peak, kind), kind)
            + weight_noise.get(name, {}).get(kind, 0.0)
            for kind in (EIGHT_BITS if np.isfinite(seen.peak) else ())
        }
        has_channels = (
            (place.partner or name) in ranks and seen.means is not None and seen.means.ndim == 1
        )
        means, peaks = (
            tuple(values.tolist()) if values is not None and has_channels else ()
            for values in (seen.means, seen.peaks)
        )
        work = seen.size * uses.get(name, 0.0)
        kind, position, partner = place.kind, place.position, place.partner
        sites.append(
            Site(name, kind, position, seen.peak, noises, work, means, peaks, partner, seen.size)
        )
    return Calibration(tuple(site for site in sites if site.noise))


def _places(model: ModelProto) -> Iterator[_Place]:
    graph = model.graph
    stored = constants(graph)
    data = data_tensors(graph)
    # Each convolution's result, before and after a normalization that TensorRT folds into it.
    convolved: dict[str, tuple[int, str]] = {}
    for index, node in enumerate(graph.node):
        if node.domain not in DEFAULT_DOMAINS or not node.input or node.input[0] not in data:
            continue
        weight = stored.get(node.input[1]) if len(node.input) > 1 else None
        has_weight = weight is not None and weight.data_type == TensorProto.FLOAT
        if weight and has_weight and node.op_type == "Conv":
            convolved[node.output[0]] = index, node.name
            thin: SiteKind = "depthwise" if attributes(node).get("group", 1) > 1 else "stem"
            yield _Place(node, thin if weight.dims[1] < _FEWEST_CHANNELS else "convolution")
        elif weight and has_weight and node.op_type in ("Gemm", "MatMul") and len(weight.dims) == 2:
            yield _Place(node, "product")
        elif node.op_type == "BatchNormalization" and node.input[0] in convolved:
            convolved[node.output[0]] = convolved[node.input[0]]
        elif node.op_type == "Add" and node.input[1] in data:
            # The convolution's operand stays unquantized, so that Conv and Add fuse.
            fused = [(*convolved[n], at) for at, n in enumerate(node.input) if n in convolved]
            if fused and node.input[0] != node.input[1]:
                _, partner, position = min(fused)
                yield _Place(node, "residual", 1 - position, partner)


def _has_channels(node: NodeProto) -> bool:
    """Whether the node's input has its channels on axis 1."""
    return node.op_type in ("Conv", "Gemm") and not attributes(node).get("transA")


def _uses(node: NodeProto, dims: Sequence[int]) -> float:
    """The multiplications that each element of the input takes part in."""
    given = attributes(node)
    reach = math.prod(dims[2:]) / math.prod(given.get("strides", ()))
    return float(dims[output_axis(node)] * reach / given.get("group", 1))


def _weight_noise(node: NodeProto, weight: Array) -> dict[str, float]:
    # Every 16th row is enough to estimate the noise.
    rows = weight[:: max(1, min(16, len(weight) // 16))]
    return {kind: noise(rows, weight_scale(node, rows, kind), kind) for kind in EIGHT_BITS}
