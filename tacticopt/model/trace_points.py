"""Where a graph can be observed with its usual fusions left whole, and the blocks in between.

A trace point is the result of a layer with weights, or of a normalization, taken behind the bias
and activation that fuse into it. So nothing inside an attention is one.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from tacticopt.model.element_types import float_tensors
from tacticopt.model.ir_model import as_written, downstream, reads, reads_values
from tacticopt.model.node_names import origins_of, read_with_node_names

# With two operands that depend on the inputs, these are part of an attention.
_PRODUCTS = {"Einsum", "Gemm", "MatMul"}
_LINEAR = {"Conv", "ConvTranspose", *_PRODUCTS}
_BIASES = ("Add", "BatchNormalization")
_LAYERS = set(
    """
    Attention Conv ConvTranspose GRU GroupNormalization If InstanceNormalization LayerNormalization
    Loop LSTM RMSNormalization RNN Scan
    """.split()  # noqa: SIM905
)
_POINTWISE = set(
    """
    Add BatchNormalization Cast Clip Div Elu Erf Gelu HardSigmoid HardSwish Identity LeakyRelu Max
    Min Mish Mul Neg Pow PRelu Relu Selu Sigmoid Softplus Sub Sum Swish Tanh
    """.split()  # noqa: SIM905
)
# Rounding may reorder what these pick, so the tensors behind them cannot be compared by position.
_SELECTIONS = {"ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK"}


@dataclass(frozen=True)
class Block:
    """What computes one observed tensor from the observed tensors before it."""

    # The user's nodes, in the graph's order.
    nodes: tuple[str, ...]
    sources: tuple[str, ...]
    # In words, for a sentence.
    name: str


@dataclass(frozen=True, eq=False)
class _Node:
    operator: str
    description: str
    origins: tuple[str, ...]
    # Only those that depend on the values of the model's inputs.
    operands: tuple[str, ...]
    results: tuple[str, ...]


class TracePoints:
    """Keeps the graph's structure alone, and none of its weights."""

    def __init__(self, path: Path) -> None:
        proto = read_with_node_names(path)
        floats, graph = float_tensors(proto), as_written(proto, path.parent).graph
        data = downstream(graph.inputs)
        self._nodes = [
            _Node(
                node.op_type,
                _describe(node),
                tuple(origins_of(written)),
                tuple({str(x.name): 0 for x in reads(node) if x in data and reads_values(node)}),
                tuple(each.name for each in node.outputs if each.name),
            )
            for node, written in zip(graph, proto.graph.node, strict=True)
        ]
        self._places = {name: at for at, node in enumerate(self._nodes) for name in node.results}
        self._readers: dict[str, list[str]] = defaultdict(list)
        for each in self._nodes:
            for name in each.operands:
                self._readers[name].append(each.operator)
        picks = (each for node in graph if node.op_type in _SELECTIONS for each in node.outputs)
        comparable = floats & {each.name for each in data - downstream(picks) if each}
        self.outputs = [str(each.name) for each in graph.outputs if each.name in comparable]
        # By trace point, in the graph's order.
        self._layers = {
            end: layer
            for end, layer in self._ends_of_layers().items()
            if end in comparable and end not in self.outputs and self._readers[end]
        }

    @property
    def tensors(self) -> list[str]:
        return list(self._layers)

    def blocks(self, observed: Collection[str]) -> dict[str, Block]:
        """By tensor, in the graph's order."""
        made = dict.fromkeys(name for name in self._places if name in observed)
        return {name: self._block(name, made) for name in made}

    def fusions(self, tensors: Collection[str]) -> dict[str, tuple[str, ...]]:
        """The user's nodes that write these trace points, by the kind of fusion across them.

        The likeliest faults come first. TensorRT-RTX multiplies the weights of two linear layers in
        a row, in their narrow type. Next is a bare layer whose only reader is pointwise.
        """
        kinds: dict[str, list[str]] = defaultdict(list)
        for name in sorted((t for t in self._layers if t in tensors), key=self._unlikeliness):
            kinds[self._kind(name)] += self._maker(name).origins
        return {kind: tuple(dict.fromkeys(nodes)) for kind, nodes in kinds.items()}

    def _ends_of_layers(self) -> dict[str, _Node]:
        layer_of: dict[str, _Node] = {}
        for node in self._nodes:
            operator, layers = node.operator, {layer_of.get(name) for name in node.operands}
            layer = layers.pop() if operator in _POINTWISE and len(layers) == 1 else None
            if operator in _LAYERS or (operator in _PRODUCTS and len(node.operands) == 1):
                layer = node
            if layer and node.results:
                layer_of[node.results[0]] = layer
        ends = {layer: name for name, layer in layer_of.items()}
        return {name: layer for name, layer in layer_of.items() if ends[layer] == name}

    def _block(self, tensor: str, observed: Collection[str]) -> Block:
        places, sources, frontier = set[int](), dict[str, None](), [tensor]
        while frontier:
            if (at := self._places.get(frontier.pop())) is not None and at not in places:
                places.add(at)
                operands = self._nodes[at].operands
                sources |= dict.fromkeys(name for name in operands if name in observed)
                frontier += (name for name in operands if name not in observed)
        nodes = [self._nodes[at] for at in sorted(places)]
        operators = [node.operator for node in nodes]
        is_attention = "Softmax" in operators and sum(map(_PRODUCTS.__contains__, operators)) > 1
        what = "attention" if is_attention or "Attention" in operators else "block"
        return Block(
            tuple(dict.fromkeys(name for node in nodes for name in node.origins)),
            tuple(sources),
            f"the {what} that ends at {self._layers.get(tensor, nodes[-1]).origins[0]!r}",
        )

    def _kind(self, tensor: str) -> str:
        layer, last = self._layers[tensor], self._maker(tensor)
        if self._is_chained(tensor):
            return "two linear layers in a row"
        epilogue = f" and its {last.operator}" * (last is not layer)
        readers = " and ".join(sorted(set(self._readers[tensor])))
        return f"a {layer.description}{epilogue} with the {readers} behind it"

    def _unlikeliness(self, tensor: str) -> tuple[bool, ...]:
        readers = self._readers[tensor]
        is_chained, is_bare = self._is_chained(tensor), self._is_bare(tensor)
        return not is_chained, len(readers) > 1, readers[0] not in _POINTWISE, not is_bare

    def _is_chained(self, tensor: str) -> bool:
        ends = [self._layers[tensor].operator, *self._readers[tensor]]
        return len(ends) == 2 and _LINEAR.issuperset(ends) and self._is_bare(tensor)

    def _is_bare(self, tensor: str) -> bool:
        """Whether the layer has no activation."""
        return self._maker(tensor).operator in (*_BIASES, self._layers[tensor].operator)

    def _maker(self, tensor: str) -> _Node:
        return self._nodes[self._places[tensor]]


def _describe(node: ir.Node) -> str:
    grouped = "grouped " * ((node.attributes.get_int("group") or 1) > 1)
    kernel = node.attributes.get_ints("kernel_shape") or ()
    return f"{grouped}{'x'.join(map(str, kernel)) + ' ' if len(kernel) > 1 else ''}{node.op_type}"


def thinned(sizes: Mapping[str, float], most: int, most_bytes: float) -> list[str]:
    """Drop every second tensor, of the largest if it is the bytes that are too many."""
    kept = list(sizes)
    while (is_large := sum(map(sizes.__getitem__, kept)) > most_bytes) or len(kept) > most:
        least = max(map(sizes.__getitem__, kept)) / 2 if is_large else 0
        dropped = set([name for name in kept if sizes[name] >= least][::2])
        kept = [name for name in kept if name not in dropped]
    return kept
