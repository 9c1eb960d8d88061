"""A layer with its neighbours as a small model of its own, on which its forms are timed.

TensorRT picks a layer's layout and fusions by what comes before and after it. So a cut-out reaches
to the nearest other product on each side, and every form pays for its own copies.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from tacticopt.core.serial import digest
from tacticopt.model.ir_model import subgraphs_of
from tacticopt.rewrites.forms.applying import nodes_taken
from tacticopt.rewrites.match.patterns import constant, is_op

# In a cut-out, the name of the node that has the forms.
LAYER = "layer"

_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
# In nodes. A spelled-out normalization or GELU fits.
_FARTHEST = 14
# Longer integer constants are tables, whose values do not choose a kernel.
_MOST_SIZES = 16


@dataclass(frozen=True)
class Cutout:
    layer: ir.Node
    # In the graph's order.
    nodes: tuple[ir.Node, ...]

    @classmethod
    def around(cls, layer: ir.Node, forms: Iterable[str]) -> "Cutout | None":
        """None unless every shape and type in the layer is known."""
        own = {node for form in forms for node in nodes_taken(layer, form)}
        if not all(map(_can_be_cut, own)):
            return None
        before = _up_to_a_product(own, ir.Node.predecessors, ir.Node.successors)
        after = _up_to_a_product(own, ir.Node.successors, ir.Node.predecessors)
        chosen = own | before | after
        return cls(layer, tuple(node for node in layer.graph or () if node in chosen))

    @cached_property
    def signature(self) -> str:
        """The same for layers that differ only in their names and weights."""
        numbers: dict[ir.Value | None, int] = {}

        def described(value: ir.Value | None) -> object:
            if value is None or value in numbers:
                return numbers.get(value)
            numbers[value] = len(numbers)
            stored = constant(value)
            is_sizes = stored and stored.dtype.is_integer() and stored.size <= _MOST_SIZES
            content = stored.numpy().tolist() if stored and is_sizes else stored is not None
            return [str(value.dtype), str(value.shape), content, self._is_output(value)]

        return digest(
            [
                [
                    node.op_type,
                    node is self.layer,
                    sorted(f"{name}={each.value}" for name, each in node.attributes.items()),
                    [described(value) for value in (*node.inputs, *node.outputs)],
                ]
                for node in self.nodes
            ]
        )

    def save(self, path: Path) -> None:
        """As one file, with the model's own weights."""
        assert self.layer.graph is not None
        graph = ir.Graph([], [], nodes=[], opset_imports=self.layer.graph.opset_imports, name=LAYER)
        copies: dict[ir.Value, ir.Value] = {}

        def copy_of(value: ir.Value) -> ir.Value:
            if value not in copies:
                copy = ir.Value(name=f"t{len(copies)}", type=value.type, shape=value.shape)
                copies[value] = copy
                if (stored := constant(value)) is not None:
                    copy.const_value = ir.Tensor(stored.numpy(), stored.dtype)
                    graph.register_initializer(copy)
                elif value.producer() not in self.nodes:
                    graph.inputs.append(copy)
                elif self._is_output(value):
                    graph.outputs.append(copy)
            return copies[value]

        for number, node in enumerate(self.nodes):
            inputs = [value and copy_of(value) for value in node.inputs]
            outputs = [copy_of(value) for value in node.outputs]
            name = LAYER if node is self.layer else f"n{number}"
            graph.append(ir.node(node.op_type, inputs, node.attributes, outputs=outputs, name=name))
        ir.save(ir.Model(graph, ir_version=10), path)

    def _is_output(self, value: ir.Value) -> bool:
        is_needed = value.is_graph_output() or any(n not in self.nodes for n in value.consumers())
        return is_needed and value.producer() in self.nodes


Step = Callable[[ir.Node], Iterable[ir.Node]]


def _up_to_a_product(own: Collection[ir.Node], onwards: Step, backwards: Step) -> set[ir.Node]:
    """The nearest products in one direction, and the nodes on the way, or all if there are none."""
    seen, frontier = set(own), set(own)
    for _ in range(_FARTHEST):
        frontier = {n for node in frontier for n in onwards(node) if _can_be_cut(n)} - seen
        seen |= frontier
        if ends := {node for node in frontier if is_op(node, *_PRODUCTS)}:
            way = set(ends)
            while ends := seen.intersection(n for node in ends for n in backwards(node)) - way:
                way |= ends
            return way
    return seen


def _can_be_cut(node: ir.Node) -> bool:
    values = [value for value in (*node.inputs, *node.outputs) if value and value.name]
    is_known = all(v.dtype and v.shape is not None and v.shape.is_static() for v in values)
    is_plain = not node.domain and not subgraphs_of(node)
    return is_known and is_plain and constant(node.outputs[0]) is None
