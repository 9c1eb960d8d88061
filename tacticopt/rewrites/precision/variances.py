"""The nodes of a spelled-out normalization. The square of 256 is beyond FP16."""

from onnx import NodeProto

from tacticopt.rewrites.precision.dataflow import ARITHMETIC, MOVES, Dataflow, key, kind, operators
from tacticopt.rewrites.precision.known_values import KnownValues

_MEANS = operators("AveragePool GlobalAveragePool ReduceMean ReduceSum")
_NORMS = operators("GlobalLpPool ReduceL2 ReduceSumSquare")
_STEPS = ARITHMETIC | MOVES | {"Relu"}


def variance_nodes(flow: Dataflow, values: KnownValues) -> set[str]:
    """Their keys, from the mean that is taken off to the division by the spread."""
    nodes = [node for node in flow.nodes if key(node) in flow.data]
    squares = {key(node) for node in nodes if is_square(node, flow, values)}
    # Squares may be scaled, masked or added to each other before they are summed.
    squared = set(squares)
    for node in nodes:
        inside = [name in squared for name in flow.data_operands(node)]
        is_scaling = kind(node) in MOVES | {"Div", "Mul"} and any(inside)
        if is_scaling or (kind(node) in ("Add", "Sum") and inside and all(inside)):
            squared.update(node.output)
    sums = {
        key(node)
        for node in nodes
        if is_sum_of_squares(node) or (kind(node) in _MEANS and not squared.isdisjoint(node.input))
    }

    # What is computed from means alone. A spread has a sum of squares in it.
    statistics, spreads = set(sums), set(sums)
    for node in nodes:
        operands = flow.data_operands(node)
        is_derived = kind(node) in _STEPS and operands and statistics.issuperset(operands)
        if is_derived or kind(node) in _MEANS:
            statistics.update(node.output)
            spreads.update(() if spreads.isdisjoint(operands) else node.output)

    # An epsilon and its inverse are beyond FP16 too, so the spread is applied in FP32.
    uses = {key(n) for name in spreads for n, _ in flow.readers(name) if kind(n) in ARITHMETIC}
    summed = flow.upstream(sums, lambda node: key(node) in sums or key(node) in squared)
    centred = {
        name
        for square in summed & (squares | sums)
        for name in flow.data_operands(flow.makers[square])
        if kind(maker := flow.makers.get(name)) == "Sub" and maker and maker.input[-1] in statistics
    }
    kept = summed | spreads | uses | centred
    read = (name for each in kept for name in flow.operands(flow.makers[each]))
    return kept | flow.upstream(read, lambda node: key(node) in statistics)


def is_square(node: NodeProto, flow: Dataflow, values: KnownValues) -> bool:
    if len(node.input) != 2:
        return False
    if kind(node) == "Pow":
        return (values.scalar(node.input[1]) or 0) >= 2
    return kind(node) == "Mul" and _spelling(node.input[0], flow) == _spelling(node.input[1], flow)


def is_sum_of_squares(node: NodeProto) -> bool:
    """A norm, or an Einsum of a tensor with itself, index by index."""
    if kind(node) in _NORMS:
        return True
    if kind(node) != "Einsum" or len(node.input) != 2 or len(set(node.input)) != 1:
        return False
    equations = (each.s.replace(b" ", b"") for each in node.attribute)
    return any(len(set(each.partition(b"->")[0].split(b","))) == 1 for each in equations)


def _spelling(name: str, flow: Dataflow) -> tuple[str, ...]:
    """Alike for two tensors that an exporter computed twice."""
    while (maker := flow.makers.get(name)) and kind(maker) in ("Cast", "Identity") and maker.input:
        name = maker.input[0]
    return ("Sub", *maker.input) if maker and kind(maker) == "Sub" else (name,)
