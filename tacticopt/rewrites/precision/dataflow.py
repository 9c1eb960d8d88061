"""The float tensors of a model, and the paths between them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property

import onnx_ir as ir

from tacticopt.model.ir_model import (
    Passes,
    Tensor,
    downstream,
    graphs_of,
    readers,
    reads_values,
    stored_tensors,
    subgraphs_of,
)


def operators(names: str) -> frozenset[str]:
    return frozenset(names.split())


PRODUCTS = operators("Einsum Gemm MatMul")
# Where the time goes.
HEAVY = PRODUCTS | operators("Attention Conv ConvTranspose")
# These pick and arrange values, and compute none.
MOVES = operators(
    """
    Cast Concat DepthToSpace Dropout Expand Flatten Gather GatherElements GatherND Identity Pad
    Reshape ScatterElements ScatterND Slice SpaceToDepth Split Squeeze Tile Transpose Trilu
    Unsqueeze Where
    """
)
ARITHMETIC = operators("Abs Add Clip Div Max Min Mul Neg Pow Reciprocal Sqrt Sub Sum")
ROUNDINGS = operators("Ceil Floor Mod Round")
# A product over no more terms than a point has homogeneous coordinates is geometry, not a layer.
COORDINATES = 4

# What each tensor of a trace has left to spend.
Allowances = Mapping[Tensor, float]


def kind(node: ir.Node | None) -> str:
    """The operator, or nothing for a plugin's."""
    return node.op_type if node is not None and not node.domain else ""


def key(node: ir.Node) -> Tensor:
    """Its first output, which stands for the node in sets of tensors."""
    return next((each for each in node.outputs if each.name), None)


def producer(tensor: Tensor) -> ir.Node | None:
    return tensor.producer() if tensor else None


def maker(tensor: Tensor) -> ir.Node:
    """The producer of a tensor that is known to have one."""
    node = producer(tensor)
    assert node is not None
    return node


class Dataflow:
    def __init__(self, model: ir.Model, types: Mapping[str, set[int]], floats: set[str]) -> None:
        """`types` and `floats` are what ONNX infers, by name."""
        graphs = graphs_of(model)
        self.model = model
        self.nodes = [node for graph in graphs for node in graph]
        self.stored = stored_tensors(model)
        # A loop body's own inputs count as data too.
        self.inputs: set[Tensor] = {value for graph in graphs for value in graph.inputs}
        self.model_inputs: set[Tensor] = set(model.graph.inputs)
        made = (value for node in self.nodes for value in node.outputs)
        names = {v: v.name for v in (*self.inputs, *self.stored, *made) if v and v.name}
        self.types: dict[Tensor, set[int]] = {v: types.get(n, set()) for v, n in names.items()}
        self.floats: set[Tensor] = {
            v for v, n in names.items() if n in floats or v.dtype == ir.DataType.FLOAT
        }
        self._handed_from = _handovers(self.nodes)
        self.data = downstream(self.inputs)

    @cached_property
    def activations(self) -> set[Tensor]:
        """The floats that a heavy node has had a part in."""
        made = (key(n) for n in self.nodes if kind(n) in HEAVY and key(n) in self.data)
        return self.downstream(made, lambda node, _: key(node) in self.floats)

    def operands(self, node: ir.Node) -> list[Tensor]:
        """The floats whose values it reads."""
        return [each for each in node.inputs if each in self.floats and reads_values(node)]

    def data_operands(self, node: ir.Node) -> list[Tensor]:
        return [tensor for tensor in self.operands(node) if tensor in self.data]

    def readers(self, tensor: Tensor) -> Iterator[tuple[ir.Node, int]]:
        return (read for read in readers([tensor]) if reads_values(*read))

    def downstream(self, starts: Iterable[Tensor], passes: Passes) -> set[Tensor]:
        return downstream(starts, lambda node, at: reads_values(node) and passes(node, at))

    def upstream(self, starts: Iterable[Tensor], passes: Callable[[ir.Node], bool]) -> set[Tensor]:
        """The keys of the nodes that lead to the starts, as far back as `passes` admits."""
        found: set[Tensor] = set()
        frontier, handed_from = list(starts), dict(self._handed_from)
        while frontier:
            node = producer(tensor := frontier.pop())
            frontier += handed_from.pop(tensor, ())
            if node is not None and key(node) not in found and passes(node):
                found.add(key(node))
                frontier += self.operands(node)
        return found

    def trace(
        self, starts: Allowances, step: Callable[[ir.Node, Allowances], float]
    ) -> dict[Tensor, float]:
        """The floats that come of the starts, in and out of branches and loops too.

        `step` says what a node's results have left, given the trace so far. Below 0 it ends.
        """
        found = dict(starts)

        def take_over(tensors: Iterable[Tensor]) -> None:
            for tensor in tensors:
                if handed := [found[n] for n in self._handed_from.get(tensor, ()) if n in found]:
                    found[tensor] = min(handed)

        for node in _in_running_order(self.model.graph):
            take_over((*node.inputs, *node.outputs))
            if key(node) in self.floats and (left := step(node, found)) >= 0:
                found |= dict.fromkeys(self.floats.intersection(node.outputs), left)
        return found

    def computed_from(self, tensors: Iterable[Tensor], steps: frozenset[str]) -> set[Tensor]:
        """`tensors`, and the floats that such steps make of them with no other data."""

        def step(node: ir.Node, found: Allowances) -> float:
            is_reached = kind(node) in steps and any(
                tensor in found for tensor in self.operands(node)
            )
            return 0 if is_reached and all(n in found for n in self.data_operands(node)) else -1

        return set(self.trace(dict.fromkeys(tensors, 0), step))

    def results_of(self, keys: Iterable[Tensor]) -> set[Tensor]:
        return {tensor for each in keys for tensor in maker(each).outputs if tensor.name}

    def feeding_only(self, ends: Passes, passes: Passes) -> set[Tensor]:
        """The tensors from which every path comes to an end, by way of reads that pass."""
        found: set[Tensor] = set()

        def leads_there(node: ir.Node, at: int) -> bool:
            return ends(node, at) or (passes(node, at) and found.issuperset(node.outputs))

        for node in reversed(self.nodes):
            for tensor in (each for each in node.outputs if not each.is_graph_output()):
                if (reads := list(self.readers(tensor))) and all(leads_there(*r) for r in reads):
                    found.add(tensor)
        return found


def _in_running_order(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph:
        for inner in subgraphs_of(node):
            yield from _in_running_order(inner)
        yield node


def _handovers(nodes: Iterable[ir.Node]) -> dict[Tensor, list[Tensor]]:
    """For the tensors at the borders of branches and loops, those whose values they take."""
    found: dict[Tensor, list[Tensor]] = defaultdict(list)
    for node in nodes:
        for inner in subgraphs_of(node):
            inputs, outputs = list(inner.inputs), list(inner.outputs)
            pairs = [
                # A loop's body has its condition ahead of the node's own results.
                *zip(reversed(node.outputs), reversed(outputs), strict=False),
                *zip(inputs, node.inputs, strict=False),
                *zip(inputs[kind(node) == "Loop" :], outputs, strict=False),
            ]
            for taker, giver in pairs:
                found[taker].append(giver)
    return dict(found)
