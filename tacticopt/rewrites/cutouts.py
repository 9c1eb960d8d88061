"""A layer with its neighbours as a small model of its own, on which its forms are timed.

TensorRT picks a layer's layout and fusions by what comes before and after it. So a cut-out reaches
to the nearest other product on each side, and every form pays for its own copies.

An engine keeps feature maps channels-last, but not its inputs and outputs, and a kernel that
converts between the two is slow. So a small convolution makes each map that comes in, and a pool
reads each that goes out.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tacticopt.core.serial import digest
from tacticopt.model.ir_model import add_initializer, named_node, subgraphs_of
from tacticopt.rewrites.forms.applying import nodes_taken
from tacticopt.rewrites.forms.parts.convolution import ALIGNMENT
from tacticopt.rewrites.match.patterns import ELEMENTWISE, constant, is_op

# In a cut-out, the name of the node that has the forms.
LAYER = "layer"

_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "LSTM", "MatMul")
_ON_MAPS = ("AveragePool", "Conv", "ConvTranspose", "InstanceNormalization", "MaxPool", "Resize")
_KEEP_LAYOUT = (*ELEMENTWISE, "BatchNormalization", "Concat", "Pad", "PRelu", "Slice", "Split")
# In nodes. A spelled-out normalization or GELU fits.
_FARTHEST = 14
# Longer integer constants are tables, whose values do not choose a kernel.
_MOST_SIZES = 16
_POOLED = 4

Step = Callable[[ir.Node], Iterable[ir.Node]]


@dataclass(frozen=True)
class Cutout:
    layer: ir.Node
    forms: tuple[str, ...]
    # In the graph's order.
    nodes: tuple[ir.Node, ...]
    # The whole graph's feature maps, less its own inputs and outputs.
    maps: Collection[ir.Value]

    def __str__(self) -> str:
        shapes = (str(value.shape) for value in self.layer.inputs[:2] if value)
        return f"{self.layer.op_type} of {' and '.join(shapes)}"

    @cached_property
    def signature(self) -> str:
        """The same for layers that differ only in their names, weights and activations."""
        numbers: dict[ir.Value | None, int] = {}

        def described(value: ir.Value | None) -> object:
            if value is None or value in numbers:
                return numbers.get(value)
            numbers[value] = len(numbers)
            stored = constant(value)
            is_sizes = stored and stored.dtype.is_integer() and stored.size <= _MOST_SIZES
            content = stored.numpy().tolist() if stored and is_sizes else stored is not None
            place = self._is_output(value), value in self.maps
            return [str(value.dtype), str(value.shape), content, place]

        return digest(
            [
                [
                    node.op_type,
                    self.forms if node is self.layer else (),
                    sorted(f"{name}={each.value}" for name, each in node.attributes.items()),
                    [described(value) for value in (*node.inputs, *node.outputs)],
                ]
                for node in self.nodes
                if not is_op(node, *ELEMENTWISE)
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
                    graph.inputs.append(_made_from(copy, graph) if value in self.maps else copy)
            return copies[value]

        for number, node in enumerate(self.nodes):
            inputs = [value and copy_of(value) for value in node.inputs]
            outputs = [copy_of(value) for value in node.outputs]
            name = LAYER if node is self.layer else f"n{number}"
            graph.append(ir.node(node.op_type, inputs, node.attributes, outputs=outputs, name=name))
        for value in filter(self._is_output, copies):
            copy = copies[value]
            graph.outputs.append(_pooled(copy, graph) if value in self.maps else copy)
        ir.save(ir.Model(graph, ir_version=10), path)

    def _is_output(self, value: ir.Value) -> bool:
        is_needed = value.is_graph_output() or any(n not in self.nodes for n in value.consumers())
        return is_needed and value.producer() in self.nodes


class Cutter:
    def __init__(self, graph: ir.Graph) -> None:
        """The graph's shapes are inferred."""
        self._places = {node: place for place, node in enumerate(graph)}
        self._maps = _feature_maps(graph)

    def around(self, layer: ir.Node, forms: Sequence[str]) -> Cutout | None:
        """None unless every shape and type in the layer is known."""
        chosen = {node for form in forms for node in nodes_taken(layer, form)}
        if not all(map(self._can_be_cut, chosen)):
            return None
        forwards, backwards = ir.Node.successors, ir.Node.predecessors
        chosen |= self._reached(chosen, backwards, True) | self._reached(chosen, forwards, True)
        # What lies between two chosen nodes comes too, as the long branch of a GELU does.
        chosen |= self._reached(chosen, backwards) & self._reached(chosen, forwards)
        nodes = sorted(chosen, key=self._places.__getitem__)
        return Cutout(layer, tuple(forms), tuple(nodes), self._maps)

    def _reached(self, start: set[ir.Node], step: Step, to_product: bool = False) -> set[ir.Node]:
        """The light nodes nearby. With `to_product`, just the way to the nearest product if any."""
        levels, seen = [set(start)], set(start)
        for _ in range(_FARTHEST):
            level = {n for node in levels[-1] for n in step(node) if self._can_be_cut(n)} - seen
            products = {node for node in level if is_op(node, *_PRODUCTS)}
            if products and to_product:
                way = {min(products, key=self._places.__getitem__)}
                for earlier in reversed(levels):
                    way |= {node for node in earlier if not way.isdisjoint(step(node))}
                return way
            levels.append(level - products)
            seen |= levels[-1]
        return seen

    def _can_be_cut(self, node: ir.Node) -> bool:
        values = [value for value in (*node.inputs, *node.outputs) if value and value.name]
        is_known = all(v.dtype and v.shape is not None and v.shape.is_static() for v in values)
        is_plain = node in self._places and not node.domain and not subgraphs_of(node)
        return is_known and is_plain and constant(node.outputs[0]) is None


def _feature_maps(graph: ir.Graph) -> set[ir.Value]:
    """The tensors with channels on their second axis."""
    found: set[ir.Value] = set()
    frontier = [node for node in graph if is_op(node, *_ON_MAPS)]
    while frontier:
        node = frontier.pop()
        for value in filter(None, (*node.inputs, *node.outputs)):
            is_map = len(value.shape or ()) > 2 and value.dtype and value.dtype.is_floating_point()
            if is_map and value not in found and constant(value) is None:
                found.add(value)
                touching = value.producer(), *value.consumers()
                frontier += (each for each in touching if is_op(each, *_KEEP_LAYOUT))
    return found - {*graph.inputs, *graph.outputs}


def _made_from(value: ir.Value, graph: ir.Graph) -> ir.Value:
    """A new input of few channels, from which `value` is made."""
    assert value.shape is not None
    assert value.dtype is not None
    batch, channels, *sizes = value.shape.numpy()
    given = ir.val(f"{value.name}/input", value.dtype, [batch, ALIGNMENT, *sizes])
    noise = np.random.default_rng(0).standard_normal((channels, ALIGNMENT, *[1] * len(sizes)))
    weight = (noise / ALIGNMENT**0.5).astype(value.dtype.numpy())
    operands = [given, add_initializer(graph, f"{value.name}/weight", weight)]
    graph.append(widening := named_node("Conv", operands, f"{value.name}/Conv"))
    # TensorRT fuses nothing with a pool, and would multiply this weight into the next layer's.
    more = [int(size > 1) for size in sizes]
    window = {"kernel_shape": [1 + each for each in more], "pads": [0] * len(more) + more}
    operator, attributes = ("MaxPool", window) if any(more) else ("Relu", {})
    name = f"{value.name}/{operator}"
    graph.append(ir.node(operator, widening.outputs, attributes, outputs=[value], name=name))
    return given


def _pooled(value: ir.Value, graph: ir.Graph) -> ir.Value:
    """A new output, which is a sample of `value`."""
    assert value.shape is not None
    batch, channels, *sizes = value.shape.numpy()
    kernel = [min(2, size) for size in sizes]
    if max(kernel) == 1:
        return value
    steps = {"kernel_shape": kernel, "strides": [_POOLED] * len(sizes)}
    graph.append(pool := named_node("MaxPool", [value], f"{value.name}/MaxPool", **steps))
    pooled = ((size - own) // _POOLED + 1 for size, own in zip(sizes, kernel, strict=True))
    (result,) = pool.outputs
    result.type, result.shape = value.type, ir.Shape([batch, channels, *pooled])
    return result
