"""Maps each layer of an engine to the ONNX nodes that it came from."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tacticopt.core.records.layers import with_named_nodes
from tacticopt.core.records.timing import Layer
from tacticopt.diagnose.subgraphs import SubgraphExtractor

# TensorRT 8 lists nodes only in a layer's name: `conv + relu`, `PWN(a, b)`, `{ForeignNode[a...z]}`.
_JOINERS = re.compile(r" \+ | \|\| |PWN\(|, |\)")
_SPAN = re.compile(r"ForeignNode\[(.+?)\.\.\.(.+?)\]\}")
_SPAN_OF_ONE = re.compile(r"ForeignNode\[(.+?)\]\}")
# Prefixes and suffixes that runtimes add to a node's or a tensor's name.
_DECORATION = re.compile(r"^node_of_|^fused |(_nchwc|_token_\d+|_myl\d+_\d+|/\w+Fusion/?)+$")
_FUSED_DEPTH = 3


def attach_nodes(layers: Sequence[Layer], extractor: SubgraphExtractor | None) -> list[Layer]:
    """Fill in each layer's ONNX nodes. Without the model, use the names that the engine reports."""
    if extractor is None:
        return with_named_nodes(layers)
    by_tensor = {name: i for i, node in enumerate(extractor.nodes) for name in node.output}
    known = by_tensor | {extractor.label(index): index for index in range(len(extractor.nodes))}
    attached = []
    for layer in layers:
        indices = set(_indices(layer, known))
        indices |= _fused_producers(layer, indices, extractor)
        nodes = (extractor.label(i) for i in sorted(indices) if extractor.computes_on_data(i))
        attached.append(replace(layer, nodes=tuple(nodes)))
    return attached


def _indices(layer: Layer, known: dict[str, int]) -> Iterator[int]:
    def find(text: str) -> list[int]:
        pieces = [text] if text in known else [piece.strip() for piece in _JOINERS.split(text)]
        names = (piece if piece in known else _DECORATION.sub("", piece) for piece in pieces)
        return [known[name] for name in names if name in known]

    if layer.nodes:
        for name in layer.nodes:
            yield from find(name)
    elif span := _SPAN.search(layer.name) or _SPAN_OF_ONE.search(layer.name):
        ends = [index for end in span.groups() for index in find(end)]
        yield from range(min(ends), max(ends) + 1) if ends else ()
    elif not layer.name.startswith("Reformat"):
        yield from find(layer.name)


def _fused_producers(layer: Layer, indices: set[int], extractor: SubgraphExtractor) -> set[int]:
    """Walk back to a fused Conv, Gemm or MatMul: ONNX Runtime names a fusion by its last output."""
    operator = (layer.kind or "").removeprefix("Fused")
    if len(indices) != 1 or operator not in ("Conv", "Gemm", "MatMul"):
        return set()
    wanted = ("Gemm", "MatMul") if operator == "Gemm" else (operator,)
    paths = [list(indices)]
    for _ in range(_FUSED_DEPTH + 1):
        # Where two paths lead back, the node computed last is the fused node.
        for path in sorted(paths, key=lambda path: -path[-1]):
            if extractor.nodes[path[-1]].op_type in wanted:
                return set(path)
        producers = (
            (p, extractor.producer(n)) for p in paths for n in extractor.nodes[p[-1]].input
        )
        paths = [[*path, index] for path, index in producers if index is not None]
    return set()
