"""The nodes of a spelled-out normalization. The square of 256 is beyond FP16."""

import onnx_ir as ir

from tacticopt.rewrites.precision.dataflow import (
    ARITHMETIC,
    MOVES,
    Dataflow,
    Tensor,
    key,
    kind,
    maker,
    operators,
    producer,
)
from tacticopt.rewrites.precision.known_values import KnownValues

_MEANS = operators("AveragePool GlobalAveragePool ReduceMean ReduceSum")
_NORMS = operators("GlobalLpPool ReduceL2 ReduceSumSquare")
_STEPS = ARITHMETIC | MOVES | {"Relu"}


def variance_nodes(flow: Dataflow, values: KnownValues) -> set[Tensor]:
    """Their keys, from the mean that is taken off to the division by the spread."""
    nodes = [node for node in flow.nodes if key(node) in flow.data]
    squares = {key(node) for node in nodes if is_square(node, values)}
    # Squares may be scaled, masked or added to each other before they are summed.
    squared = set(squares)
    for node in nodes:
        inside = [tensor in squared for tensor in flow.data_operands(node)]
        is_scaling = kind(node) in MOVES | {"Div", "Mul"} and any(inside)
        if is_scaling or (kind(node) in ("Add", "Sum") and inside and all(inside)):
            squared.update(node.outputs)
    sums = {
        key(node)
        for node in nodes
        if is_sum_of_squares(node) or (kind(node) in _MEANS and not squared.isdisjoint(node.inputs))
    }

    # What is computed from means alone. A spread has a sum of squares in it.
    statistics, spreads = set(sums), set(sums)
    for node in nodes:
        operands = flow.data_operands(node)
        is_derived = kind(node) in _STEPS and operands and statistics.issuperset(operands)
        if is_derived or kind(node) in _MEANS:
            statistics.update(node.outputs)
            spreads.update(() if spreads.isdisjoint(operands) else node.outputs)

    # An epsilon and its inverse are beyond FP16 too, so the spread is applied in FP32.
    uses = {key(n) for tensor in spreads for n, _ in flow.readers(tensor) if kind(n) in ARITHMETIC}
    summed = flow.upstream(sums, lambda node: key(node) in sums or key(node) in squared)
    centred = {
        tensor
        for square in summed & (squares | sums)
        for tensor in flow.data_operands(maker(square))
        if kind(source := producer(tensor)) == "Sub" and source and source.inputs[-1] in statistics
    }
    kept = summed | spreads | uses | centred
    read = (tensor for each in kept for tensor in flow.operands(maker(each)))
    return kept | flow.upstream(read, lambda node: key(node) in statistics)


def is_square(node: ir.Node, values: KnownValues) -> bool:
    if len(node.inputs) != 2:
        return False
    if kind(node) == "Pow":
        return (values.scalar(node.inputs[1]) or 0) >= 2
    return kind(node) == "Mul" and _spelling(node.inputs[0]) == _spelling(node.inputs[1])


def is_sum_of_squares(node: ir.Node) -> bool:
    """A norm, or an Einsum of a tensor with itself, index by index."""
    if kind(node) in _NORMS:
        return True
    if kind(node) != "Einsum" or len(node.inputs) != 2 or len(set(node.inputs)) != 1:
        return False
    terms = node.attributes.get_string("equation", "").replace(" ", "").partition("->")[0]
    return len(set(terms.split(","))) == 1


def _spelling(tensor: Tensor) -> tuple[Tensor, ...]:
    """Alike for two tensors that an exporter computed twice."""
    while (source := producer(tensor)) and kind(source) in ("Cast", "Identity") and source.inputs:
        tensor = source.inputs[0]
    return tuple(source.inputs) if source and kind(source) == "Sub" else (tensor,)
