"""The nodes that compute a position: where to sample, or an angle.

Across 2,560 pixels, FP16's step is over half of one. At 4,000 radians it counts in steps of two.
"""

import math
from collections.abc import Iterator

import onnx_ir as ir

from tacticopt.model.graph import attributes
from tacticopt.model.ir_model import Tensor
from tacticopt.rewrites.precision.dataflow import (
    ARITHMETIC,
    COORDINATES,
    MOVES,
    PRODUCTS,
    ROUNDINGS,
    Dataflow,
    key,
    kind,
    maker,
    operators,
    producer,
)
from tacticopt.rewrites.precision.magnitudes import KnownValues

# Which input of each holds coordinates.
_SAMPLERS = {"AffineGrid": 0, "DeformConv": 2, "GridSample": 1, "MaxRoiPool": 1, "RoiAlign": 1}
_LOOKUPS = operators("Gather GatherElements GatherND ScatterElements ScatterND")
_EXACT_STEPS = ARITHMETIC | MOVES | ROUNDINGS
_STEPS = _EXACT_STEPS | operators(
    """
    AffineGrid Asin Atan AveragePool Cos CumSum Exp Log Mean Range ReduceL2 ReduceMax ReduceMean
    ReduceMin ReduceSum Relu Resize Sigmoid Sign Sin Tan Tanh Upsample
    """
)

_PERIODIC = operators("Cos Sin Tan")
_ANGLE_STEPS = ARITHMETIC | MOVES | ROUNDINGS | operators("CumSum Exp Log ReduceSum Resize")


def grid_nodes(flow: Dataflow, values: KnownValues) -> set[Tensor]:
    """Their keys, from the layers that predict a displacement to the nodes that sample."""
    samplers = [node for node in flow.nodes if kind(node) in _SAMPLERS]
    grids = [tensor for node in samplers for tensor in node.inputs[_SAMPLERS[kind(node)] :][:1]]

    def is_step(node: ir.Node) -> bool:
        if kind(node) == "Conv":
            return _transforms_grid(node, flow, values)
        return kind(node) in _STEPS or (kind(node) in PRODUCTS and _is_geometry(node, flow, values))

    kept = flow.upstream([*grids, *_cast_to_places(flow)], is_step)
    read = {tensor for each in kept for tensor in flow.operands(maker(each))}
    # The weights of an interpolation are differences of coordinates.
    derived = flow.computed_from(flow.results_of(kept) & flow.data, _EXACT_STEPS)
    derived |= _fractions(flow, kept, read)
    # DeformConv is a layer, and its offsets are relative.
    ends = {key(node) for node in samplers if kind(node) != "DeformConv"}
    return kept | derived | ends | _regressors(flow, kept)


def _cast_to_places(flow: Dataflow) -> Iterator[Tensor]:
    """The floats that become the indices of a lookup, as in sampling that is written by hand."""
    others = flow.data - flow.floats
    casts = (node for node in flow.nodes if kind(node) == "Cast" and key(node) in others)
    for cast in (node for node in casts if flow.operands(node)):
        integers = flow.downstream(
            cast.outputs,
            lambda node, _: kind(node) in _EXACT_STEPS and key(node) not in flow.floats,
        )
        reads = (read for tensor in integers for read in flow.readers(tensor))
        if any(kind(node) in _LOOKUPS and position == 1 for node, position in reads):
            yield from cast.inputs


def _fractions(flow: Dataflow, kept: set[Tensor], read: set[Tensor]) -> set[Tensor]:
    """What is left of coordinates that come straight from an input or a layer, once rounded."""
    return {
        key(node)
        for tensor in read
        for node, _ in flow.readers(tensor)
        if kind(node) == "Sub" and not kept.isdisjoint(node.inputs)
    }


def _regressors(flow: Dataflow, kept: set[Tensor]) -> set[Tensor]:
    """The layers that predict a transform's matrix, whose bias holds the identity."""
    transforms = (maker(k) for k in kept if kind(maker(k)) in PRODUCTS | {"AffineGrid"})
    operands = [tensor for node in transforms for tensor in flow.data_operands(node)]
    moved = flow.upstream(operands, lambda node: kind(node) in MOVES)
    operands += [tensor for each in moved for tensor in flow.operands(maker(each))]
    return {tensor for tensor in operands if kind(producer(tensor)) == "Gemm"}


def _transforms_grid(node: ir.Node, flow: Dataflow, values: KnownValues) -> bool:
    """Whether a convolution turns or smooths a map of points that has had its base added."""
    weight = values.get(node.inputs[1]) if len(node.inputs) > 1 else None
    if weight is None or max(weight.shape[:2], default=1) > COORDINATES:
        return False
    steps = flow.upstream(node.inputs[:1], lambda each: kind(each) in _STEPS)
    bases = (
        tensor
        for each in steps
        if kind(maker(each)) == "Add"
        for tensor in maker(each).inputs
        if tensor not in flow.data
    )
    return any((base := values.get(tensor)) is None or base.size > COORDINATES for tensor in bases)


def _is_geometry(node: ir.Node, flow: Dataflow, values: KnownValues) -> bool:
    for position, tensor in enumerate(node.inputs[:2]):
        if (weight := values.get(tensor)) is not None and weight.ndim:
            is_turned = attributes(node).get(("transA", "transB")[position], 0)
            summed = weight.shape[-2:][0 if position != is_turned else -1]
            terms: int = min(weight.shape[-2:]) if kind(node) == "Einsum" else summed
            return terms <= COORDINATES
        is_moved = kind(producer(tensor)) in ("Cast", "Transpose")
        if is_moved and (stored := [each for each in maker(tensor).inputs if each in flow.stored]):
            # Too large to have been evaluated.
            return min(flow.stored[stored[0]].shape.numpy(), default=1) <= COORDINATES
    return True


def angle_nodes(flow: Dataflow) -> set[Tensor]:
    """Their keys, back to the integers or inputs that the angles come from."""
    found = {key(node) for node in flow.nodes if kind(node) in _PERIODIC}
    exact = _exact_tensors(flow) if found else set()
    for node in reversed(flow.nodes):
        wanted = [
            key(reader) in found for tensor in node.outputs for reader, _ in flow.readers(tensor)
        ]
        if key(node) in exact:
            is_needed = any(wanted)
        else:
            # A layer has rounded it already, so only the steps that serve the angle alone count.
            is_needed = kind(node) in _ANGLE_STEPS and bool(wanted) and all(wanted)
        if is_needed and key(node) in flow.floats:
            found.add(key(node))
    return found


def _exact_tensors(flow: Dataflow) -> set[Tensor]:
    """Those that come of inputs or integers by arithmetic, and not by way of a network."""
    # How many more products each may pass. One projects coordinates, and two make a network.
    products_left: dict[Tensor, float] = dict.fromkeys(flow.inputs, 1)
    for node in flow.nodes:
        if kind(node) in _ANGLE_STEPS | PRODUCTS:
            operands = flow.data_operands(node)
            # What is looked up in a table is no longer a position.
            start = math.inf if operands or kind(node) == "Cast" else 1
            left = min((products_left.get(tensor, -1) for tensor in operands), default=start)
            products_left |= dict.fromkeys(node.outputs, left - (kind(node) in PRODUCTS))
    return {tensor for tensor, left in products_left.items() if left >= 0}
