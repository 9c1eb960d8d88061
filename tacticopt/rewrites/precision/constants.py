"""Constants beyond the lower type's range, and the nodes that need FP32 to keep their effect.

Additive masks are clamped instead, as the only constants whose exact value does not matter.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from tacticopt.model.graph import attributes
from tacticopt.model.ir_model import Tensor, add_before, add_initializer, fresh_name, opset_in
from tacticopt.rewrites.precision.dataflow import (
    HEAVY,
    MOVES,
    Dataflow,
    key,
    kind,
    maker,
    operators,
)
from tacticopt.rewrites.precision.magnitudes import NORMALIZATIONS, KnownValues, Magnitudes

# How far among the subnormal numbers a factor still has quantization, and one channel of it six.
_FACTOR_SLACK, _CHANNEL_SLACK = 4, 16
_FLOORS = operators("Add Clip Max Sub Sum Where")
_POLES = operators("Div Log Pow Reciprocal")
_BATCH_NORM_EPSILON = 1e-5
# How many standard deviations an activation reaches.
_TAIL = 4
# From here on, an operand makes something of a faint factor.
_LARGE = 100

_JOINS = operators("Add Max Sub Sum Where")
# A mask that is scaled with the scores must still drown them.
_SMALLEST_SCALE = 1 / 64
_BOUNDS_AS_INPUTS, _MAX_BROADCASTS = 11, 8
# In FP32, nothing is left of a score that is added to a mask of this size.
_SWALLOWING = 5e8
# The key, in a node's `meta`, that says to compute it in whichever type its input has.
FOLLOWS = "tacticopt.follows"


class ExtremeConstants:
    def __init__(
        self, flow: Dataflow, values: KnownValues, sizes: Magnitudes, tiny: float, huge: float
    ) -> None:
        """The lower type's normal numbers run from `tiny` to `huge`."""
        self._flow = flow
        self._values = values
        self._sizes = sizes
        self._tiny = tiny
        self._huge = huge
        # What no layer has worked on yet may have any size.
        self._raw = flow.downstream(
            flow.inputs & flow.floats,
            lambda node, _: key(node) in flow.floats and kind(node) not in HEAVY | NORMALIZATIONS,
        )
        self._raw -= flow.activations

    def needing_fp32(self) -> set[Tensor]:
        """The keys of their readers, and of the nodes around those whose tensors are as extreme."""
        flow = self._flow
        nodes = [node for node in flow.nodes if key(node) in flow.data and kind(node)]
        readers = [node for node in nodes if self._reads_extreme(node)]
        kept = {key(node) for node in readers}
        return kept | self._after(readers) | self._before(readers) | self._floors(nodes)

    def _reads_extreme(self, node: ir.Node) -> bool:
        operator = kind(node)
        for position, tensor in enumerate(node.inputs):
            if tensor in self._flow.data or tensor not in self._flow.floats:
                continue
            low, high = self._sizes[tensor]
            is_factor = operator in ("Div", "Mul") or (operator in NORMALIZATIONS and position == 1)
            is_weight = (operator in HEAVY and position < 2) or operator.startswith("Gather")
            least = self._tiny / _FACTOR_SLACK if is_factor else self._tiny if is_weight else 0
            if high > self._huge or 0 < high < least:
                return True
            if is_factor and 0 < low < self._tiny / _CHANNEL_SLACK and not self._is_muted(node):
                return True
        if operator in ("Clip", "Pad"):
            given = (each for each in attributes(node).values() if isinstance(each, float))
            return any(self._huge < abs(each) < np.inf for each in given)
        return self._least_variance(node) < self._tiny / _CHANNEL_SLACK

    def _is_muted(self, node: ir.Node) -> bool:
        """Training leaves dead channels, whose gain of nearly 0 vanishes beside their bias."""
        flow = self._flow
        if kind(node) in NORMALIZATIONS:
            return len(flow.operands(node)) > 2
        operands = flow.data_operands(node)
        is_ordinary = all(n not in self._raw and self._sizes[n].high < _LARGE for n in operands)
        readers = {kind(reader) for reader, _ in flow.readers(key(node))}
        return kind(node) == "Mul" and is_ordinary and readers == {"Add"}

    def _after(self, readers: list[ir.Node]) -> set[Tensor]:
        """Until something brings the result back into range."""
        flow = self._flow

        def carries(node: ir.Node, position: int) -> bool:
            return position >= 0 and self._is_extreme(node.inputs[position])

        def carries_to_a_layer(node: ir.Node, position: int) -> bool:
            return kind(node) not in HEAVY and carries(node, position)

        # A factor on a model's input is more likely there to bring that input into range.
        on_inputs = {
            key(node) for node in readers if kind(node) in ("Div", "Mul") and key(node) in self._raw
        }
        others = (each for node in readers if key(node) not in on_inputs for each in node.outputs)
        return flow.downstream(others, carries) | flow.downstream(on_inputs, carries_to_a_layer)

    def _before(self, readers: list[ir.Node]) -> set[Tensor]:
        """An extreme factor may be there to undo an extreme operand."""
        flow, sizes = self._flow, self._sizes

        def is_large(node: ir.Node) -> bool:
            return key(node) in self._raw or sizes[key(node)].high > self._huge / _TAIL

        def is_small(node: ir.Node) -> bool:
            return 0 < sizes[key(node)].low < self._tiny

        operands = (tensor for node in readers for tensor in flow.data_operands(node))
        magnified = (n for node in readers if self._magnifies(node) for n in flow.operands(node))
        return flow.upstream(operands, is_large) | flow.upstream(magnified, is_small)

    def _magnifies(self, node: ir.Node) -> bool:
        if kind(node) == "BatchNormalization":
            return self._least_variance(node) < self._tiny
        sizes = [self._sizes[n] for n in self._flow.operands(node) if n not in self._flow.data]
        if kind(node) == "Div":
            return any(size.low < self._tiny for size in sizes)
        return any(size.high > self._huge for size in sizes)

    def _floors(self, nodes: list[ir.Node]) -> set[Tensor]:
        """From an epsilon to the division or logarithm that it keeps away from zero."""
        flow = self._flow

        def has_epsilon(node: ir.Node) -> bool:
            given = [self._sizes[n].high for n in flow.operands(node) if n not in flow.data]
            given += [each for each in attributes(node).values() if isinstance(each, float)]
            return any(0 < abs(each) < self._tiny for each in given)

        floors = (key(node) for node in nodes if kind(node) in _FLOORS and has_epsilon(node))
        floored = flow.downstream(floors, lambda node, _: kind(node) in MOVES | {"Sqrt"})
        poles = {
            key(node): tensor
            for tensor in floored
            for node, position in flow.readers(tensor)
            if kind(node) in _POLES and position == (kind(node) == "Div")
        }
        # The inverse of an epsilon is huge, until it has been multiplied.
        inverses = [tensor for tensor in poles if len(flow.data_operands(maker(tensor))) == 1]
        products = {key(n) for each in inverses for n, _ in flow.readers(each) if kind(n) == "Mul"}
        return {*poles, *products} | flow.upstream(poles.values(), lambda n: key(n) in floored)

    def _is_extreme(self, tensor: Tensor) -> bool:
        high = self._sizes[tensor].high
        return high > self._huge or 0 < high < self._tiny

    def _least_variance(self, node: ir.Node) -> float:
        is_batch_norm = kind(node) == "BatchNormalization" and node.inputs
        variance = self._values.get(node.inputs[-1]) if is_batch_norm else None
        if variance is None:
            return np.inf
        epsilon: float = attributes(node).get("epsilon", _BATCH_NORM_EPSILON)
        return float(variance.min(initial=np.inf)) + epsilon


# A mask is clamped where it joins the scores, so what computes or compares it sees it unchanged.
def clamp_masks(
    flow: Dataflow, values: KnownValues, sizes: Magnitudes, limit: float, evens_rows: bool
) -> bool:
    """Whether there were any. If so, the three views no longer hold for the model."""
    if not (reads := dict.fromkeys(_mask_reads(flow, values, sizes, limit))):
        return False
    top = flow.model.graph
    if evens_rows and limit < _SWALLOWING and opset_in(top) >= _MAX_BROADCASTS:
        _even_masked_rows(reads, flow, values, sizes, limit)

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


def _even_masked_rows(
    reads: Iterable[tuple[ir.Node, Tensor]],
    flow: Dataflow,
    values: KnownValues,
    sizes: Magnitudes,
    limit: float,
) -> None:
    """A wholly masked row has equal weights in FP32. A floor under the scores keeps them equal."""

    def may_fill_a_row(mask: Tensor) -> bool:
        array = values.get(mask)
        return array is None or bool(np.all(np.atleast_1d(abs(array)) > limit, axis=-1).any())

    joins = {n for n, mask in reads if sizes[mask].high >= _SWALLOWING and may_fill_a_row(mask)}
    top, floors, added = flow.model.graph, dict[Tensor, float](), set[Tensor]()
    for node in flow.nodes:
        masked = [tensor for tensor in flow.operands(node) if tensor in floors]
        if not (masked or node in joins):
            continue
        floor = max((floors[tensor] for tensor in masked), default=-limit / 2)
        if kind(node) == "Softmax":
            if (scores := masked[0]) in added:
                bound = add_initializer(
                    top, fresh_name(top, node.name, "floor"), np.array(floor, "f")
                )
                evened = add_before(
                    node, "Max", [scores, bound], fresh_name(top, node.name, "evened")
                )
                evened.dtype, maker(evened).meta[FOLLOWS] = ir.DataType.FLOAT, True
                node.replace_input_with(0, evened)
            continue
        if kind(node) in ("Div", "Mul"):
            (factor,) = (sizes[tensor] for tensor in node.inputs if tensor not in masked)
            floor *= factor.power(1 if kind(node) == "Mul" else -1).low
        floors |= dict.fromkeys(node.outputs, floor)
        if kind(node) in ("Add", "Sub", "Sum") or not added.isdisjoint(masked):
            added.update(node.outputs)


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
