"""The nodes that compute with indices, ids and counts as floats. FP16 has no 2,049."""

import numpy as np
import onnx_ir as ir

from tacticopt.model.ir_model import Tensor
from tacticopt.rewrites.precision.dataflow import (
    ARITHMETIC,
    COORDINATES,
    HEAVY,
    MOVES,
    PRODUCTS,
    ROUNDINGS,
    Allowances,
    Dataflow,
    key,
    kind,
    maker,
    operators,
)
from tacticopt.rewrites.precision.magnitudes import KnownValues, Magnitudes

_SELECTIONS = MOVES | operators("Compress MaxPool ReduceMax ReduceMin Resize TopK")
_STEPS = ARITHMETIC | ROUNDINGS | _SELECTIONS | operators("CumSum Mean ReduceMean ReduceSum Relu")
_COUNTS = ROUNDINGS | operators("CumSum Range")
_COMPARISONS = operators("Equal Greater GreaterOrEqual Less LessOrEqual")
# These need every digit of their operands.
_DISCRETE = ROUNDINGS | _COMPARISONS | operators("NonMaxSuppression OneHot")
# Every value of these types survives as a float of 16 bits.
_SMALL_TYPES = frozenset(
    {ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.FLOAT16}
)
# How often activations may join an index, as an offset and a box's size do. A position that is
# added to a residual stream soon runs out.
_MOST_JOINS = 3


class Indices:
    def __init__(
        self, flow: Dataflow, values: KnownValues, sizes: Magnitudes, whole: float
    ) -> None:
        """The lower type has every whole number up to `whole`."""
        self._flow = flow
        self._values = values
        self._sizes = sizes
        self._whole = whole
        self._tables = set(filter(self._is_table_of_ids, flow.stored.keys() & flow.floats))
        # What layers pick, and places that are counted out. The rest may be masks or sizes.
        self._places = flow.downstream(flow.activations, lambda *_: True) | flow.downstream(
            self._tables.union(key(node) for node in flow.nodes if kind(node) == "Range"),
            lambda node, _: kind(node) in _STEPS,
        )
        made = [n for n in flow.nodes if key(n) in flow.floats and not flow.operands(n)]
        starts = {key(node) for node in made if kind(node) == "Cast"}
        starts |= {key(node) for node in flow.nodes if kind(node) in _COUNTS}
        # No activation has been mixed into these.
        self._pure = flow.computed_from(
            (starts | flow.model_inputs | self._tables) & flow.floats, _STEPS
        )
        self._indices = flow.trace(dict.fromkeys(self._tables, _MOST_JOINS), self._step)

    def needing_fp32(self) -> set[Tensor]:
        """Their keys, up to an output, an integer, or the step that makes small numbers of them."""
        flow, indices, pure = self._flow, self._indices, self._pure
        outputs: list[Tensor] = list(flow.model.graph.outputs)
        nodes = [node for node in flow.nodes if key(node) in flow.data]
        discrete = [tensor for n in nodes if self._is_discrete(n) for tensor in flow.operands(n)]
        shrunk = [key(node) for node in nodes if self._shrinks(node)]
        kept = flow.upstream([*outputs, *discrete, *shrunk], lambda node: key(node) in indices)
        # Nothing tells a float input's ids from its features, except how they are used.
        kept |= flow.upstream(discrete, lambda node: key(node) in pure)
        exact = flow.results_of(kept) & pure & flow.data
        return kept | flow.computed_from(exact, _STEPS) | self._handed_through(outputs)

    def _step(self, node: ir.Node, found: Allowances) -> float:
        """How many more activations may join its result."""
        flow, operator = self._flow, kind(node)
        if self._makes_whole_numbers(node):
            return _MOST_JOINS
        own = [tensor for tensor in flow.operands(node) if tensor in found]
        if not own or operator not in _STEPS | PRODUCTS:
            return -1
        left = min(found[tensor] for tensor in own)
        others = [n for n in flow.data_operands(node) if n not in found and n not in self._pure]
        if operator in PRODUCTS:
            # A table is looked up by a one-hot code.
            is_lookup = not self._tables.isdisjoint(own)
            return (
                left if is_lookup or (not others and self._transforms_points(node, found)) else -1
            )
        if others and operator in ("Div", "Mul") and self._places.isdisjoint(own):
            # A mask, or a scale that comes of a shape.
            return -1
        return left - bool(others and operator not in _SELECTIONS)

    def _makes_whole_numbers(self, node: ir.Node) -> bool:
        if kind(node) == "Cast" and not self._flow.operands(node):
            types = (self._flow.types.get(tensor, set()) for tensor in node.inputs)
            return all(map(_SMALL_TYPES.isdisjoint, types))
        return kind(node) in _COUNTS or (kind(node) == "ReduceSum" and key(node) in self._pure)

    def _is_table_of_ids(self, tensor: Tensor) -> bool:
        if self._sizes[tensor].high <= self._whole or self._values.scalar(tensor) is not None:
            return False
        table = self._values.get(tensor)
        # Beyond FP32's own whole numbers, it is a mask. The centres of pixels are halves.
        return table is not None and self._sizes[tensor].high <= 2**24 and not np.any(table % 0.5)

    def _transforms_points(self, node: ir.Node, found: Allowances) -> bool:
        others = [tensor for tensor in self._flow.operands(node) if tensor not in found]
        matrices = (self._values.get(tensor) for tensor in others if tensor not in self._flow.data)
        is_small = all(m is not None and max(m.shape, default=1) <= COORDINATES for m in matrices)
        return is_small and bool(others)

    def _is_discrete(self, node: ir.Node) -> bool:
        is_integer = self._flow.types.get(key(node), set()).isdisjoint(_SMALL_TYPES)
        is_cast = kind(node) == "Cast" and key(node) not in self._flow.floats and is_integer
        return is_cast or kind(node) in _DISCRETE

    def _shrinks(self, node: ir.Node) -> bool:
        """Whether its result may suit the lower type though its operands do not."""
        if key(node) not in self._indices or key(node) not in self._pure:
            return False
        operands = self._flow.operands(node)
        if kind(node) in ("Add", "Sub"):
            # 1 - x turns a mask over.
            return all(self._values.scalar(tensor) not in (-1, 1) for tensor in operands)
        if kind(node) == "Mul":
            return any(self._sizes[tensor].low < 1 for tensor in operands)
        return kind(node) in ("Div", "Pow", "Reciprocal", "Sqrt")

    def _handed_through(self, outputs: list[Tensor]) -> set[Tensor]:
        """Inputs that go around the layers on their way out, as ids do. A cache does not."""
        flow = self._flow
        layers = [node for node in flow.nodes if kind(node) in HEAVY]
        read = {tensor for node in layers for tensor in node.inputs}
        read.update(*(maker(each).inputs for each in flow.upstream(read, lambda _: True)))

        def passes(node: ir.Node, position: int) -> bool:
            if node.inputs[position] not in flow.floats:
                return kind(node) == "Cast" and key(node) in flow.floats
            return kind(node) in MOVES or (bool(layers) and self._counts_on(node))

        picked = flow.downstream(flow.model_inputs, passes)
        # A Split may part the ids from the features.
        return flow.upstream(outputs, lambda n: key(n) in picked and not read.issuperset(n.outputs))

    def _counts_on(self, node: ir.Node) -> bool:
        """Whether it makes whole numbers of whole inputs."""
        if kind(node) not in ("Add", "Mul", "Sub") or key(node) not in self._pure:
            return False
        constants = map(self._values.get, self._flow.operands(node))
        return not any(each is not None and np.any(each % 1) for each in constants)
