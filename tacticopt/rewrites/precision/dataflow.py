"""The float tensors of a model, and the paths between them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property

from onnx import GraphProto, ModelProto, NodeProto

from tacticopt.model.element_types import element_types, float_tensors
from tacticopt.model.graph import Flow, all_graphs, all_nodes, carries_values, constants, subgraphs
from tacticopt.model.nodes import DEFAULT_DOMAINS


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

Passes = Callable[[NodeProto, int], bool]
# What each tensor of a trace has left to spend.
Allowances = Mapping[str, float]


def kind(node: NodeProto | None) -> str:
    """The operator, or nothing for a plugin's."""
    return node.op_type if node is not None and node.domain in DEFAULT_DOMAINS else ""


def key(node: NodeProto) -> str:
    """Its first output. Nodes in a subgraph may have no names."""
    return next(filter(None, node.output), "")


class Dataflow:
    def __init__(self, model: ModelProto) -> None:
        graphs = list(all_graphs(model.graph))
        self.model = model
        self.nodes = list(all_nodes(model.graph))
        self.types = element_types(model)
        self.floats = float_tensors(model, self.types)
        self.stored = {name: each for graph in graphs for name, each in constants(graph).items()}
        self.makers = {name: node for node in self.nodes for name in node.output if name}
        # A loop body's own inputs count as data too.
        self.inputs = {value.name for graph in graphs for value in graph.input} - self.stored.keys()
        self.model_inputs = self.inputs & {value.name for value in model.graph.input}
        self._handed_from = _handovers(self.nodes)
        self._results = {value.name for graph in graphs for value in graph.output}
        self._flow = Flow(model.graph)
        self.data = self._flow.reach(self.inputs, carries_values)

    @cached_property
    def activations(self) -> set[str]:
        """The floats that a heavy node has had a part in."""
        made = (key(n) for n in self.nodes if kind(n) in HEAVY and key(n) in self.data)
        return self.downstream(made, lambda node, _: key(node) in self.floats)

    def operands(self, node: NodeProto) -> list[str]:
        """The floats whose values it reads."""
        read = (name for at, name in enumerate(node.input) if carries_values(node, at))
        return [name for name in read if name in self.floats]

    def data_operands(self, node: NodeProto) -> list[str]:
        return [name for name in self.operands(node) if name in self.data]

    def readers(self, name: str) -> Iterator[tuple[NodeProto, int]]:
        return (read for read in self._flow.readers([name]) if carries_values(*read))

    def downstream(self, starts: Iterable[str], passes: Passes) -> set[str]:
        return self._flow.reach(starts, lambda n, at: carries_values(n, at) and passes(n, at))

    def upstream(self, starts: Iterable[str], passes: Callable[[NodeProto], bool]) -> set[str]:
        """The keys of the nodes that lead to the starts, as far back as `passes` admits."""
        found: set[str] = set()
        frontier, handed_from = list(starts), dict(self._handed_from)
        while frontier:
            node = self.makers.get(name := frontier.pop())
            frontier += handed_from.pop(name, ())
            if node is not None and key(node) not in found and passes(node):
                found.add(key(node))
                frontier += self.operands(node)
        return found

    def trace(
        self, starts: Allowances, step: Callable[[NodeProto, Allowances], float]
    ) -> dict[str, float]:
        """The floats that come of the starts, in and out of branches and loops too.

        `step` says what a node's results have left, given the trace so far. Below 0 it ends.
        """
        found = dict(starts)

        def take_over(names: Iterable[str]) -> None:
            for name in names:
                if handed := [found[n] for n in self._handed_from.get(name, ()) if n in found]:
                    found[name] = min(handed)

        for node in _in_running_order(self.model.graph):
            take_over((*node.input, *node.output))
            if key(node) in self.floats and (left := step(node, found)) >= 0:
                found |= dict.fromkeys(self.floats.intersection(node.output), left)
        return found

    def computed_from(self, tensors: Iterable[str], steps: frozenset[str]) -> set[str]:
        """`tensors`, and the floats that such steps make of them with no other data."""

        def step(node: NodeProto, found: Allowances) -> float:
            is_reached = kind(node) in steps and any(name in found for name in self.operands(node))
            return 0 if is_reached and all(n in found for n in self.data_operands(node)) else -1

        return set(self.trace(dict.fromkeys(tensors, 0), step))

    def results_of(self, keys: Iterable[str]) -> set[str]:
        return {name for each in keys for name in self.makers[each].output if name}

    def feeding_only(self, ends: Passes, passes: Passes) -> set[str]:
        """The tensors from which every path comes to an end, by way of reads that pass."""
        found: set[str] = set()

        def leads_there(node: NodeProto, at: int) -> bool:
            return ends(node, at) or (passes(node, at) and found.issuperset(node.output))

        for node in reversed(self.nodes):
            for name in set(node.output) - self._results:
                if (reads := list(self.readers(name))) and all(leads_there(*r) for r in reads):
                    found.add(name)
        return found


def _in_running_order(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        for inner in subgraphs(node):
            yield from _in_running_order(inner)
        yield node


def _handovers(nodes: Iterable[NodeProto]) -> dict[str, list[str]]:
    """For the tensors at the borders of branches and loops, those whose values they take."""
    found = defaultdict(list)
    for node in nodes:
        for inner in subgraphs(node):
            inputs, outputs = ([v.name for v in side] for side in (inner.input, inner.output))
            pairs = [
                # A loop's body has its condition ahead of the node's own results.
                *zip(reversed(node.output), reversed(outputs), strict=False),
                *zip(inputs, node.input, strict=False),
                *zip(inputs[kind(node) == "Loop" :], outputs, strict=False),
            ]
            for taker, giver in pairs:
                found[taker].append(giver)
    return dict(found)
