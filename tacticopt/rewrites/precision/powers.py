"""The nodes from a power to the logarithm or root that compresses it.

A log-mel front end has them, as does a decomposed normalization. The square of 256 is beyond FP16.

A loud note's power is beyond FP16's largest number, and a quiet one's is below its smallest.
"""

import onnx_ir as ir

from tacticopt.model.ir_model import Tensor
from tacticopt.rewrites.precision.dataflow import (
    ARITHMETIC,
    HEAVY,
    MOVES,
    PRODUCTS,
    Allowances,
    Dataflow,
    key,
    kind,
    maker,
    operators,
    producer,
)
from tacticopt.rewrites.precision.magnitudes import KnownValues

_MAGNITUDES = operators("Abs LpPool ReduceL1")
_COMPRESSIONS = operators("Asinh Log ReduceLogSum Sqrt")
_AVERAGES = operators("AveragePool CumSum GlobalAveragePool ReduceMean ReduceSum Resize")
_SUMS = operators("Add Mean Sub Sum")
_STEPS = ARITHMETIC | MOVES | _SUMS | _AVERAGES | _COMPRESSIONS
_STEPS |= operators("BatchNormalization GlobalMaxPool MaxPool ReduceMax ReduceMin")
_STEPS |= operators("Elu LeakyRelu PRelu Relu Softplus")
_LINEAR = MOVES | _SUMS | _AVERAGES | operators("DFT Div Mul Neg STFT")
# Framing, pre-emphasis and the transform may each be a layer.
_FRONT_END_LAYERS = 3

_MEANS = operators("AveragePool GlobalAveragePool ReduceMean ReduceSum")
_NORMS = operators("GlobalLpPool ReduceL2 ReduceSumSquare")
_VARIANCE_STEPS = ARITHMETIC | MOVES | {"Relu"}


def power_nodes(flow: Dataflow, values: KnownValues, variances: set[Tensor]) -> set[Tensor]:
    """Their keys, with those of the linear transform that takes an input to its spectrum.

    The roots among `variances` belong to normalizations, which say nothing of the layers before.
    """
    ends = {key(n) for n in flow.nodes if key(n) in flow.data and _compresses(n, values)}
    if not (ends := ends - variances):
        return set()
    linear = _linear_in_inputs(flow)

    def squares(node: ir.Node) -> bool:
        data = flow.data_operands(node)
        # Exporters slice the real part out once for each of its factors.
        is_product = len(data) == 2 and kind(node) in PRODUCTS | {"Mul"} and linear.issuperset(data)
        is_power = is_square(node, values) or is_sum_of_squares(node)
        return is_product or is_power or kind(node) in _MAGNITUDES

    def step(node: ir.Node, found: Allowances) -> float:
        """How many more layers, other than filter banks, it may pass. Two make a network."""
        data = flow.data_operands(node)
        if data and (squares(node) or kind(node) == "Exp"):
            return 1
        if kind(node) in HEAVY:
            left = max((found.get(tensor, -1) for tensor in data), default=-1)
            may_pass = left >= 0 and all(n in found for n in flow.activations.intersection(data))
            return left - (not _is_filter_bank(node, values)) if may_pass else -1
        # What is divided by a power is normalized, and no power itself.
        if kind(node) not in _STEPS or (_exponent(node, values) or 0) < 0:
            return -1
        lefts = [
            found.get(tensor, -1) for tensor in (node.inputs[:1] if kind(node) == "Div" else data)
        ]
        # A mask or a gain leaves a power what it is.
        return (min if kind(node) in _SUMS else max)(lefts, default=-1)

    # An input may be a power spectrum already.
    powers = flow.trace(dict.fromkeys(flow.model_inputs & flow.floats, 0), step)
    read = [tensor for end in ends for tensor in flow.data_operands(maker(end))]
    kept = flow.upstream(read, lambda node: key(node) in powers)
    kept |= {end for end in ends if powers.keys() & flow.data_operands(maker(end))}
    # Rounding a loud note, or the transform's weights, would drown the quiet bins beside it.
    spectra = flow.feeding_only(
        lambda node, _: key(node) in kept and squares(node), lambda node, _: key(node) in linear
    )
    return kept | flow.upstream(spectra & linear, lambda node: key(node) in linear)


def _compresses(node: ir.Node, values: KnownValues) -> bool:
    # An exponent that differs by band is a learned compression.
    is_root = kind(node) == "Pow" and (_exponent(node, values) or 0) < 1
    return is_root or kind(node) in _COMPRESSIONS


def _exponent(node: ir.Node, values: KnownValues) -> float | None:
    if kind(node) == "Pow" and node.inputs:
        return values.scalar(node.inputs[-1])
    return -1 if kind(node) == "Reciprocal" else None


def _is_filter_bank(node: ir.Node, values: KnownValues) -> bool:
    weights = map(values.get, node.inputs[:2])
    return any(each is not None and each.min(initial=0) >= 0 for each in weights)


def _linear_in_inputs(flow: Dataflow) -> set[Tensor]:
    def step(node: ir.Node, found: Allowances) -> float:
        data = flow.data_operands(node)
        # Samples may come as integers.
        start = _FRONT_END_LAYERS if kind(node) == "Cast" else -1
        left = min((found.get(tensor, -1) for tensor in data), default=start)
        if kind(node) in HEAVY:
            return left - 1
        return left if kind(node) in _LINEAR else -1

    return set(flow.trace(dict.fromkeys(flow.model_inputs & flow.floats, _FRONT_END_LAYERS), step))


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
        is_derived = kind(node) in _VARIANCE_STEPS and operands and statistics.issuperset(operands)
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
