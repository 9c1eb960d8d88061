"""The values of stored tensors, and of small ones that are computed from nothing else."""

import warnings

import numpy as np
import onnx_ir as ir
from onnx import helper

from tacticopt.core.records.tensors import Array
from tacticopt.model.ir_model import opset_in
from tacticopt.rewrites.precision.dataflow import (
    ARITHMETIC,
    MOVES,
    Dataflow,
    Tensor,
    key,
    kind,
    operators,
)

_MOST_ELEMENTS = 1 << 16
# Those that could make a huge tensor of small ones are left to the estimates.
_EVALUATED = (ARITHMETIC | MOVES | operators("Exp Log ReduceProd ReduceSum")) - {"Expand", "Tile"}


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
