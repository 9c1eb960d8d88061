"""Clamping additive masks, the only constants whose exact value does not matter.

A mask is clamped where it joins the scores, so whatever computes or compares it sees it unchanged.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from tacticopt.model.ir_model import add_before, add_initializer, fresh_name, opset_in
from tacticopt.rewrites.precision.dataflow import (
    MOVES,
    Dataflow,
    Tensor,
    key,
    kind,
    operators,
)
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
    top = flow.model.graph

    def clamp(mask: ir.Value, reader: ir.Node, graph: ir.Graph) -> ir.Value:
        name = fresh_name(top, mask.name, "clamped")
        if (array := values.get(mask)) is not None:
            clipped = np.where(np.isinf(array), array, array.clip(-limit, limit))
            return add_initializer(graph, name, clipped)
        bounds = {"min": -limit, "max": limit}
        if opset_in(top) < _BOUNDS_AS_INPUTS:
            result = add_before(reader, "Clip", [mask], name, **bounds)
        else:
            ends = [
                add_initializer(graph, fresh_name(top, mask.name, end), np.array(bound, "f"))
                for end, bound in bounds.items()
            ]
            result = add_before(reader, "Clip", [mask, *ends], name)
        result.dtype = ir.DataType.FLOAT
        return result

    clamped: dict[tuple[ir.Graph, ir.Value], ir.Value] = {}
    for node, mask in reads:
        assert mask is not None
        assert node.graph is not None
        if (place := (node.graph, mask)) not in clamped:
            clamped[place] = clamp(mask, node, node.graph)
        for position in (at for at, each in enumerate(node.inputs) if each is mask):
            node.replace_input_with(position, clamped[place])
    return True


def _mask_reads(
    flow: Dataflow, values: KnownValues, sizes: Magnitudes, limit: float
) -> Iterator[tuple[ir.Node, Tensor]]:
    """Each node that brings a mask in, with the mask."""

    def passes(node: ir.Node, position: int) -> bool:
        if kind(node) in ("Mul", "Div") and len(node.inputs) == 2:
            other = node.inputs[1 - position]
            scale = sizes[other].power(1 if kind(node) == "Mul" else -1)
            is_scaling = other not in flow.data and (kind(node) == "Mul" or position == 0)
            return is_scaling and _SMALLEST_SCALE <= scale.low <= scale.high <= 1
        return key(node) in flow.floats and kind(node) in MOVES | _JOINS | {"ReduceMax"}

    def is_mask(node: ir.Node, tensor: Tensor) -> bool:
        if (array := values.get(tensor)) is None:
            meets_scores = not flow.activations.isdisjoint(node.inputs)
            return meets_scores and tensor not in flow.activations
        signed = -array if kind(node) == "Sub" and tensor == node.inputs[-1] else array
        # A bias that shifts every score alike masks none.
        spares_some = kind(node) in ("Max", "Where") or signed.max() >= -limit
        return bool(signed.max() <= limit and spares_some)

    scores = flow.feeding_only(lambda node, _: kind(node) == "Softmax", passes)
    masked: set[Tensor] = set()
    for node in flow.nodes:
        if key(node) not in scores:
            continue
        large = [n for n in flow.operands(node) if sizes[n].high > limit and n not in masked]
        if large and not (kind(node) in _JOINS and all(is_mask(node, tensor) for tensor in large)):
            continue
        yield from ((node, tensor) for tensor in large)
        if large or not masked.isdisjoint(node.inputs):
            masked.update(node.outputs)
