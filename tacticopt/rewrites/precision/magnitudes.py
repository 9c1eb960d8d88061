"""What is known of each tensor: a constant's value, or else its size if the inputs are about 1.

The estimates only tell 1e-8 from 1 from 1e8. They say how far an extreme constant's effect reaches.
"""

import math
import warnings
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx import helper

from tacticopt.core.records.tensors import Array
from tacticopt.model.graph import attributes
from tacticopt.model.ir_model import Tensor, opset_in
from tacticopt.rewrites.precision.dataflow import (
    ARITHMETIC,
    HEAVY,
    MOVES,
    PRODUCTS,
    Dataflow,
    key,
    kind,
    operators,
)

_MOST_ELEMENTS = 1 << 16
# Those that could make a huge tensor of small ones are left to the estimates.
_EVALUATED = (ARITHMETIC | MOVES | operators("Exp Log ReduceProd ReduceSum")) - {"Expand", "Tile"}

NORMALIZATIONS = operators(
    """
    BatchNormalization GroupNormalization InstanceNormalization LayerNormalization RMSNormalization
    """
)
_ABOUT_ONE = operators("Cos Exp HardSigmoid Log LpNormalization Sigmoid Sign Softmax")
_AT_MOST_ONE = operators("Erf Sin Softsign Tanh")
# The sign of the values that each of these passes over.
_DROPS = dict.fromkeys(("GlobalMaxPool", "MaxPool", "ReduceMax", "Relu"), -1) | {"ReduceMin": 1}
_ROOTS = {"Sqrt": 0.5, "Reciprocal": -1.0}
# A layer's inputs count as about 1 within this factor, or errors would add up with depth.
_USUAL = 1e4
_FARTHEST = 1e100


class KnownValues:
    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._computed: dict[Tensor, Array] = {}
        # Shape arithmetic is most of what could be computed, and of no interest.
        needed = flow.floats - flow.data
        for node in reversed(flow.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
        for node in flow.nodes:
            is_wanted = key(node) in needed and key(node) not in flow.stored
            if is_wanted and kind(node) in _EVALUATED and all(map(self._is_small, node.inputs)):
                self._evaluate(node)

    def get(self, tensor: Tensor) -> Array | None:
        if tensor in self._flow.stored:
            return self._flow.stored[tensor].numpy()
        return self._computed.get(tensor)

    def scalar(self, tensor: Tensor) -> float | None:
        """The one value that a small tensor holds throughout."""
        array = self.get(tensor) if self._is_small(tensor) else None
        if array is None or not array.size or (array != array.flat[0]).any():
            return None
        return float(array.flat[0])

    def _is_small(self, tensor: Tensor) -> bool:
        if tensor in self._flow.stored:
            return self._flow.stored[tensor].size <= _MOST_ELEMENTS
        return not tensor or (
            tensor in self._computed and self._computed[tensor].size <= _MOST_ELEMENTS
        )

    def _evaluate(self, node: ir.Node) -> None:
        from onnx.reference import ReferenceEvaluator

        feeds = {each.name: self.get(each) for each in node.inputs if each and each.name}
        proto = ir.serde.serialize_node(node)
        ends = [list(map(helper.make_empty_tensor_value_info, e)) for e in (feeds, proto.output)]
        graph = helper.make_graph([proto], "constant", ends[0], ends[1])
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                evaluator = ReferenceEvaluator(graph, opsets={"": opset_in(self._flow.model.graph)})
                results = evaluator.run(None, feeds)
        except Exception:  # a malformed node is for the back end to refuse, by name
            return
        self._computed.update(zip(node.outputs, map(np.asarray, results), strict=False))


class Magnitude(NamedTuple):
    # Of the smallest channel that is not zero, and of the largest finite value.
    low: float
    high: float

    @property
    def is_uneven(self) -> bool:
        return self.high > _USUAL * self.low

    def times(self, other: "Magnitude") -> "Magnitude":
        """Two factors whose channels both lie far apart are taken to undo each other."""
        paired = other[::-1] if self.is_uneven and other.is_uneven else other
        return Magnitude(*sorted(min(a * b, _FARTHEST) for a, b in zip(self, paired, strict=True)))

    def power(self, exponent: float) -> "Magnitude":
        with np.errstate(all="ignore"):
            ends = np.minimum(np.power(self, exponent), _FARTHEST) if self.low else self
        return Magnitude(float(min(ends)), float(max(ends)))


ONE = Magnitude(1.0, 1.0)


def measure(array: Array) -> Magnitude:
    if not array.size or array.dtype.kind in "OSUc":
        return ONE
    # Without a copy, since one table may be most of a model.
    high = max(float(array.max()), -float(array.min()))
    if not math.isfinite(high):
        high = float(np.abs(array[np.isfinite(array)]).max(initial=0))
    if high and array.size == max(array.shape, default=1):
        return Magnitude(float(np.nanmin(np.abs(array[array != 0].astype(float)))), high)
    return Magnitude(high, high)


class Magnitudes:
    def __init__(self, flow: Dataflow, values: KnownValues) -> None:
        self._flow = flow
        self._values = values
        self._found: dict[Tensor, Magnitude] = {}
        # Tensors that are large only where they were padded or masked: with which sign, or 0.
        self._filled: dict[Tensor, float] = {}
        for node in flow.nodes:
            if key(node) in flow.floats and key(node) not in flow.stored:
                estimate = self._estimate(node)
                if estimate.high > _USUAL and kind(node) in MOVES | {"Add", "Sub"}:
                    self._note_fill(node)
                for tensor in node.outputs:
                    known = values.get(tensor)
                    self._found[tensor] = estimate if known is None else measure(known)

    def __getitem__(self, tensor: Tensor) -> Magnitude:
        if tensor not in self._found:
            known = self._values.get(tensor)
            self._found[tensor] = ONE if known is None else measure(known)
        return self._found[tensor]

    def _note_fill(self, node: ir.Node) -> None:
        large = [tensor for tensor in self._flow.operands(node) if self[tensor].high > _USUAL]
        if all(tensor in self._filled or tensor not in self._flow.activations for tensor in large):
            signs = {self._filled.get(n, np.sign(self._values.scalar(n) or 0)) for n in large}
            is_known = len(signs) == 1 and kind(node) != "Sub"
            sign = (is_known and signs.pop()) or 0
            self._filled.update((each, sign) for each in node.outputs)

    def _estimate(self, node: ir.Node) -> Magnitude:
        operator, flow = kind(node), self._flow
        sizes = [self[tensor] for tensor in flow.operands(node)]
        if operator == "Cast" and node.inputs:
            return self[node.inputs[0]]
        fill = attributes(node).get("value") if operator in ("ConstantOfShape", "Pad") else None
        if fill is not None and (operator != "Pad" or fill):
            sizes += [measure(np.array(fill) if operator == "Pad" else fill.numpy())]
        if not sizes or not operator or operator in _ABOUT_ONE:
            return ONE
        if operator in _DROPS and self._filled.get(node.inputs[0]) in (0, _DROPS[operator]):
            return ONE
        if operator in HEAVY:
            return self._of_layer(node)
        if operator in NORMALIZATIONS:
            return _largest(sizes[1:3] or [ONE])
        if operator in _AT_MOST_ONE:
            return Magnitude(min(sizes[0].low, 1.0), min(sizes[0].high, 1.0))
        if operator == "Mul":
            return reduce(Magnitude.times, sizes)
        if operator == "Div":
            low, high = sizes[-1]
            divisor = Magnitude(high if node.inputs[-1] in flow.data else low, high)
            return sizes[0].times(divisor.power(-1))
        if operator in _ROOTS or operator == "Pow":
            return sizes[0].power(_ROOTS.get(operator) or self._values.scalar(node.inputs[-1]) or 1)
        if operator == "Clip" and (bounds := self._bounds(node)):
            return Magnitude(min(sizes[0].low, bounds), min(sizes[0].high, bounds))
        if operator in ("Clip", "Max", "Min", "Resize"):
            # A bound that lies far out is seldom reached.
            return _largest([self[tensor] for tensor in flow.data_operands(node)] or sizes[:1])
        return _largest(sizes)

    def _bounds(self, node: ir.Node) -> float:
        """The farther of a Clip's bounds, or 0 if it is open on one side."""
        bounds = [*map(self._values.scalar, node.inputs[1:]), *attributes(node).values()]
        known = [abs(bound) for bound in bounds if isinstance(bound, float)]
        return max(known) if len(known) == 2 else 0.0

    def _of_layer(self, node: ir.Node) -> Magnitude:
        result, factors = ONE, node.inputs[:2]
        data = [self[tensor] for tensor in factors if tensor in self._flow.data]
        for position, tensor in enumerate(factors):
            if tensor in self._flow.data:
                continue
            if data and data[0].is_uneven and (rows := self._gain(node, position, True)).is_uneven:
                data[0] = data[0].times(rows)
            else:
                result = result.times(self._gain(node, position, False))
        for _, high in data:
            if not 1 / _USUAL < high < _USUAL:
                result = result.times(Magnitude(high, high))
        return _largest([result, *(self[tensor] for tensor in node.inputs[2:3] if tensor)])

    def _gain(self, node: ir.Node, position: int, by_input: bool) -> Magnitude:
        """What a weight multiplies by, in its weakest and its strongest input or output channel."""
        weight = self._values.get(node.inputs[position])
        if weight is None or weight.ndim < 2 or not weight.size or weight.dtype != np.float32:
            return self[node.inputs[position]]
        axes = list(range(weight.ndim))
        pair = axes[-2:] if kind(node) in PRODUCTS else axes[:2]
        outputs_first = kind(node) == "Conv" or not position or attributes(node).get("transB")
        axis = pair[bool(outputs_first) == by_input]
        return measure(np.sqrt(np.einsum(weight, axes, weight, axes, [axis], dtype=float)))


def _largest(sizes: list[Magnitude]) -> Magnitude:
    return Magnitude(max(size.low for size in sizes), max(size.high for size in sizes))
