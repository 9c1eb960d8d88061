"""Putting new nodes in the place of old ones, with unique names and the old nodes' origins."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass

from tacticopt.core.records.tensors import Array
from tacticopt.model.ir_model import add_initializer, fresh_name, opset_in, top_graph
from tacticopt.model.node_names import ORIGINS

# The first opset in which Split takes its sizes as an input.
_SIZES_AS_INPUT = 13


class Replacement:
    """The nodes that do the work of `replaced`. They are inserted before the first of those."""

    def __init__(self, *replaced: ir.Node) -> None:
        self._anchor = replaced[0]
        self._graph = top_graph(self._anchor)
        self._stem = self._anchor.name or self._anchor.op_type
        names = dict.fromkeys(name for node in replaced for name in _origins(node))
        # The metadata of each new node.
        self.origins = {ORIGINS: json.dumps(list(names))}
        self.nodes: list[ir.Node] = []

    @property
    def opset(self) -> int:
        return opset_in(self._graph)

    def node(
        self,
        operator: str,
        *inputs: ir.Value | None,
        outputs: int = 1,
        heir_of: ir.Node | None = None,
        **attributes: Any,
    ) -> ir.Node:
        """`heir_of` hands its name on, so that profiles and calibrations show the user's name."""
        name: str | None = self._fresh(operator)
        results = [ir.Value(name=self._fresh(f"{operator}_output")) for _ in range(outputs)]
        if heir_of is not None:
            name, heir_of.name = heir_of.name, name
        origins = dict(self.origins)
        made = ir.node(
            operator, inputs, attributes, outputs=results, name=name, metadata_props=origins
        )
        self._anchor.prepend(made)
        self.nodes.append(made)
        return made

    def add(self, operator: str, *inputs: ir.Value | None, **options: Any) -> ir.Value:
        """The output of a new node that has one."""
        return self.node(operator, *inputs, **options).outputs[0]

    def constant(self, array: Array | ir.TensorProtocol) -> ir.Value:
        return add_initializer(self._graph, self._fresh("constant"), array)

    def integers(self, values: Sequence[int]) -> ir.Value:
        return self.constant(np.array(values, np.int64))

    def number(self, value: object, dtype: ir.DataType) -> ir.Value:
        return self.constant(np.array(value, dtype.numpy()))

    def split(self, value: ir.Value, sizes: Sequence[int], axis: int) -> Sequence[ir.Value]:
        if self.opset < _SIZES_AS_INPUT:
            return self.node("Split", value, outputs=len(sizes), axis=axis, split=sizes).outputs
        return self.node(
            "Split", value, self.integers(sizes), outputs=len(sizes), axis=axis
        ).outputs

    def copy(self, node: ir.Node, *inputs: ir.Value | None) -> ir.Value:
        """The same operation as `node`, under its name, on other inputs."""
        attributes: dict[str, Any] = dict(node.attributes)
        return self.add(node.op_type, *inputs, heir_of=node, **attributes)

    def weight(
        self, compute: Callable[[], Array], dtype: ir.DataType, shape: Sequence[int]
    ) -> ir.Value:
        """A constant that is computed only as it is saved, so that one is in memory at a time."""

        def tensor() -> ir.Tensor[Any]:
            return ir.Tensor(np.ascontiguousarray(compute(), dtype.numpy()).reshape(shape))

        lazy = ir.LazyTensor(tensor, dtype, ir.Shape(shape))
        return add_initializer(self._graph, self._fresh("constant"), lazy)

    def substitute(self, old: ir.Value, new: ir.Value) -> None:
        """Every reader of `old` reads `new`, which takes over its name."""
        old.name, new.name = self._fresh("replaced"), old.name
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def stand_for(self, node: ir.Node, results: Sequence[ir.Value | None]) -> None:
        """`substitute` for each result that the node has."""
        for old, result in zip(node.outputs, results, strict=False):
            if old.name and result is not None:
                self.substitute(old, result)

    def _fresh(self, suffix: str) -> str:
        return fresh_name(self._graph, self._stem, suffix)


def bypass(node: ir.Node, *sources: ir.Value) -> None:
    """Every reader of one of the node's results reads its source, which is equal to it."""
    for result, source in zip((each for each in node.outputs if each.name), sources, strict=False):
        for reader, position in tuple(result.uses()):
            reader.replace_input_with(position, source)
        if result.is_graph_output():
            # The output keeps its name, which only a node's result that is no output yet can take.
            new = Replacement(node)
            is_free = source.producer() and source.graph is node.graph
            is_free = is_free and not source.is_graph_output()
            new.substitute(result, source if is_free else new.add("Identity", source))


def infer_shapes(model: ir.Model) -> None:
    ShapeInferencePass(check_type=False, strict_mode=False)(model)


def tidy(model: ir.Model) -> None:
    """Sort the nodes, and remove the nodes and weights that nothing reads any more."""
    model.graph.sort()
    RemoveUnusedNodesPass()(model)


def _origins(node: ir.Node) -> list[str]:
    listed = node.metadata_props.get(ORIGINS)
    return json.loads(listed) if listed else [node.name or ""]
