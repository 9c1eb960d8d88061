"""The values of stored tensors, and of small ones that are computed from nothing else."""

import math
import warnings
from pathlib import Path

import numpy as np
from onnx import NodeProto, helper

from tacticopt.core.tensors import Array
from tacticopt.model.nodes import opset_of
from tacticopt.model.weights import read_array
from tacticopt.rewrites.precision.dataflow import ARITHMETIC, MOVES, Dataflow, key, kind, operators

_MOST_ELEMENTS = 1 << 16
# Those that could make a huge tensor of small ones are left to the estimates.
_EVALUATED = (ARITHMETIC | MOVES | operators("Exp Log ReduceProd ReduceSum")) - {"Expand", "Tile"}


class KnownValues:
    def __init__(self, flow: Dataflow, folder: Path) -> None:
        self._flow = flow
        self._folder = folder
        self._computed: dict[str, Array] = {}
        # Shape arithmetic is most of what could be computed, and of no interest.
        needed = flow.floats - flow.data
        for node in reversed(flow.nodes):
            if not needed.isdisjoint(node.output):
                needed.update(node.input)
        for node in flow.nodes:
            is_wanted = key(node) in needed and key(node) not in flow.stored
            if is_wanted and kind(node) in _EVALUATED and all(map(self._is_small, node.input)):
                self._evaluate(node)

    def get(self, name: str) -> Array | None:
        if name in self._flow.stored:
            return read_array(self._flow.stored[name], self._folder)
        return self._computed.get(name)

    def scalar(self, name: str) -> float | None:
        """The one value that a small tensor holds throughout."""
        array = self.get(name) if self._is_small(name) else None
        if array is None or not array.size or (array != array.flat[0]).any():
            return None
        return float(array.flat[0])

    def _is_small(self, name: str) -> bool:
        if name in self._flow.stored:
            return math.prod(self._flow.stored[name].dims) <= _MOST_ELEMENTS
        return not name or (name in self._computed and self._computed[name].size <= _MOST_ELEMENTS)

    def _evaluate(self, node: NodeProto) -> None:
        from onnx.reference import ReferenceEvaluator

        feeds = {name: self.get(name) for name in node.input if name}
        ends = [list(map(helper.make_empty_tensor_value_info, e)) for e in (feeds, node.output)]
        graph = helper.make_graph([node], "constant", ends[0], ends[1])
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                evaluator = ReferenceEvaluator(graph, opsets={"": opset_of(self._flow.model)})
                results = evaluator.run(None, feeds)
        except Exception:  # a malformed node is for the back end to refuse, by name
            return
        self._computed.update(zip(node.output, map(np.asarray, results), strict=False))
