"""Bringing a graph into its canonical form, in one pass from its inputs to its outputs.

Afterwards every tensor has the shape that can be known, whatever needs no input's values is a
stored constant, no node is idle, no If has a known condition, and like moves in a row are one node.
"""

from collections.abc import Sequence
from contextlib import suppress

import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.model.ir_model import fresh_name, lift_constant, opset_in, subgraphs_of
from tacticopt.rewrites.canonical.constants import Constants, is_foldable
from tacticopt.rewrites.canonical.moves import shortened, unchanged_source
from tacticopt.rewrites.canonical.shapes import Shapes
from tacticopt.rewrites.canonical.synonyms import SYNONYMS
from tacticopt.rewrites.match.editing import Replacement, bypass, tidy
from tacticopt.rewrites.match.patterns import attribute, fixed_sizes, is_op, scalar

# The key, in a model's `meta`, that tells that it has been swept.
_SWEPT = "tacticopt.canonical"


def canonicalize(model: ir.Model, request: Request | None = None, has_weights: bool = True) -> None:
    """With a `request`, the sizes that it fixes are written into the graph.

    Without weights, no large tensor is read, and the result is only good for matching.
    """
    graph = model.graph
    if request is not None:
        fix_sizes(graph, request)
    elif _SWEPT in model.meta:
        # The rewrites leave chains of moves that TensorRT needs as they are.
        return
    model.meta[_SWEPT] = True
    declared = [value.shape for value in graph.outputs]
    _Sweep(graph, has_weights).visit_graph(graph)
    tidy(model)
    # Our names for dynamic sizes are no part of the model's interface.
    for value, shape in zip(graph.outputs, declared, strict=True):
        if value.shape is None or not value.shape.is_static():
            value.shape = shape


def fix_sizes(graph: ir.Graph, request: Request) -> None:
    for value in graph.inputs:
        sizes = zip(fixed_sizes(value, request), value.shape or (), strict=True)
        # Some exporters spell a dynamic size as -1 or 0.
        value.shape = ir.Shape([n or (None if isinstance(dim, int) else dim) for n, dim in sizes])


class _Sweep:
    def __init__(self, top: ir.Graph, has_weights: bool) -> None:
        self._top = top
        self._shapes = Shapes(top.inputs, opset_in(top))
        self._constants = Constants(top, opset_in(top), has_weights)

    def visit_graph(self, graph: ir.Graph) -> None:
        for node in list(graph):
            self._visit(node)

    def _visit(self, node: ir.Node) -> None:
        if is_op(node, "Constant") and lift_constant(node, self._top):
            return
        if is_op(node, "If") and (condition := scalar(node.inputs[0])) is not None:
            self._inline(node, attribute(node, "then_branch" if condition else "else_branch"))
            return
        for inner in subgraphs_of(node):
            # What a loop carries may change its sizes from turn to turn.
            declared = [value.shape for value in (*inner.inputs, *inner.outputs)]
            for value in inner.inputs:
                self._shapes.forget(value)
            self.visit_graph(inner)
            for value, shape in zip((*inner.inputs, *inner.outputs), declared, strict=True):
                value.shape = value.shape if is_op(node, "If") else shape
        # A malformed node is for the back end to refuse, by name.
        with suppress(AssertionError, IndexError, TypeError, ValueError):
            self._shapes.infer(node)
            self._simplify(node)

    def _simplify(self, node: ir.Node) -> None:
        is_last = is_op(node, "Identity") and node.outputs[0].is_graph_output()
        if node.domain or is_last or not node.inputs:
            return
        has_one_result = not any(v.uses() or v.is_graph_output() for v in node.outputs[1:])
        if has_one_result and (source := unchanged_source(node, self._shapes)):
            bypass(node, source)
        elif (arrays := self._shapes.follow(node)) is not None:
            self._store(node, [ir.Tensor(array) for array in arrays])
        elif is_foldable(node) and (twins := self._constants.twins(node)):
            bypass(node, *twins)
        elif is_foldable(node) and (tensors := self._constants.results(node)):
            self._constants.note(node, self._store(node, tensors))
        elif made := shortened(node, self._shapes):
            self._simplify(made)
        elif node.op_type in SYNONYMS:
            self._respell(node)

    def _respell(self, node: ir.Node) -> None:
        new = Replacement(node)
        if results := SYNONYMS[node.op_type](node, new):
            new.stand_for(node, results)
            for each in new.nodes:
                self._visit(each)

    def _store(self, node: ir.Node, tensors: Sequence[ir.TensorProtocol]) -> list[ir.Value]:
        new = Replacement(node)
        bypass(node, *(stored := [new.constant(tensor) for tensor in tensors]))
        return stored

    def _inline(self, node: ir.Node, branch: ir.Graph) -> None:
        new = Replacement(node)
        copies = {
            v: new.constant(v.const_value) for v in branch.initializers.values() if v.const_value
        }
        for old, copy in copies.items():
            old.replace_all_uses_with(copy, replace_graph_outputs=False)
        nodes, results = list(branch), [copies.get(value, value) for value in branch.outputs]
        branch.outputs.clear()
        branch.remove(nodes)
        for each in nodes:
            # Two branches may use the same names.
            each.name = fresh_name(self._top, node.name, each.op_type)
            each.metadata_props.update(new.origins)
            for value in (value for value in each.outputs if value.name):
                value.name = fresh_name(self._top, value.name, "inlined")
        node.prepend(nodes)
        bypass(node, *results)
        for each in nodes:
            self._visit(each)
