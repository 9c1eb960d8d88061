"""The float tensors of a model, and the paths between them."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from onnx import ModelProto, NodeProto

from tacticopt.model.element_types import float_tensors
from tacticopt.model.graph import Flow, all_graphs, all_nodes, carries_values, constants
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

Passes = Callable[[NodeProto, int], bool]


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
        self.floats = float_tensors(model)
        self.stored = {name: each for graph in graphs for name, each in constants(graph).items()}
        self.makers = {name: node for node in self.nodes for name in node.output if name}
        # A loop body's own inputs count as data too.
        self.inputs = {value.name for graph in graphs for value in graph.input} - self.stored.keys()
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
        frontier = list(starts)
        while frontier:
            node = self.makers.get(frontier.pop())
            if node is not None and key(node) not in found and passes(node):
                found.add(key(node))
                frontier += self.operands(node)
        return found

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
