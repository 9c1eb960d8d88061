"""Clamping additive masks, the only constants whose exact value does not matter.

A mask is clamped where it joins the scores, so whatever computes or compares it sees it unchanged.
"""

from collections.abc import Iterator

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from tacticopt.core.tensors import Array
from tacticopt.model.graph import FreshNames, all_graphs, replace_nodes
from tacticopt.model.nodes import opset_of
from tacticopt.rewrites.precision.dataflow import MOVES, Dataflow, key, kind, operators
from tacticopt.rewrites.precision.known_values import KnownValues
from tacticopt.rewrites.precision.magnitudes import Magnitudes

_JOINS = operators("Add Max Sub Sum Where")
# A mask that is scaled with the scores must still drown them.
_SMALLEST_SCALE = 1 / 64
_BOUNDS_AS_INPUTS = 11


def clamp_masks(flow: Dataflow, values: KnownValues, sizes: Magnitudes, limit: float) -> bool:
    """Whether there were any. If so, the three views no longer hold for the model."""
    if not (reads := dict.fromkeys(_mask_reads(flow, values, sizes, limit))):
        return False
    fresh, opset = FreshNames(flow.model.graph), opset_of(flow.model)

    def store(graph: GraphProto, name: str, array: Array) -> str:
        graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def clamp(graph: GraphProto, name: str, nodes: list[NodeProto]) -> str:
        result = fresh(name, "clamped")
        if (array := values.get(name)) is not None:
            return store(graph, result, np.where(np.isinf(array), array, array.clip(-limit, limit)))
        bounds = {"min": -limit, "max": limit}
        if opset < _BOUNDS_AS_INPUTS:
            clip = helper.make_node("Clip", [name], [result], min=-limit, max=limit)
        else:
            ends = [store(graph, fresh(name, end), np.array(v, "f")) for end, v in bounds.items()]
            clip = helper.make_node("Clip", [name, *ends], [result])
        clip.name = result
        nodes.append(clip)
        return result

    # Innermost first, since a graph's nodes are copied as they are written back.
    for graph in reversed(list(all_graphs(flow.model.graph))):
        nodes: list[NodeProto] = []
        clamped: dict[str, str] = {}
        for node in graph.node:
            for position, name in enumerate(node.input):
                if (key(node), name) in reads:
                    clamped[name] = clamped.get(name) or clamp(graph, name, nodes)
                    node.input[position] = clamped[name]
            nodes.append(node)
        if len(nodes) > len(graph.node):
            replace_nodes(graph, nodes)
    return True


def _mask_reads(
    flow: Dataflow, values: KnownValues, sizes: Magnitudes, limit: float
) -> Iterator[tuple[str, str]]:
    """The key of each node that brings a mask in, with the mask's name."""

    def passes(node: NodeProto, position: int) -> bool:
        if kind(node) in ("Mul", "Div") and len(node.input) == 2:
            other = node.input[1 - position]
            scale = sizes[other].power(1 if kind(node) == "Mul" else -1)
            is_scaling = other not in flow.data and (kind(node) == "Mul" or position == 0)
            return is_scaling and _SMALLEST_SCALE <= scale.low <= scale.high <= 1
        return key(node) in flow.floats and kind(node) in MOVES | _JOINS | {"ReduceMax"}

    def is_mask(node: NodeProto, name: str) -> bool:
        if (array := values.get(name)) is None:
            meets_scores = not flow.activations.isdisjoint(node.input)
            return meets_scores and name not in flow.activations
        signed = -array if kind(node) == "Sub" and name == node.input[-1] else array
        # A bias that shifts every score alike masks none.
        spares_some = kind(node) in ("Max", "Where") or signed.max() >= -limit
        return bool(signed.max() <= limit and spares_some)

    scores = flow.feeding_only(lambda node, _: kind(node) == "Softmax", passes)
    masked: set[str] = set()
    for node in flow.nodes:
        if key(node) not in scores:
            continue
        large = [n for n in flow.operands(node) if sizes[n].high > limit and n not in masked]
        if large and not (kind(node) in _JOINS and all(is_mask(node, name) for name in large)):
            continue
        yield from ((key(node), name) for name in large)
        if large or not masked.isdisjoint(node.input):
            masked.update(node.output)
