"""An engine's profile, joined with its graph: each layer's nodes, its form and its least time."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from tacticopt.core.records.timing import Layer
from tacticopt.gpu.limits import Limits
from tacticopt.rewrites.forms.parts.layout import fixed_shape
from tacticopt.rewrites.match.patterns import attribute, constant, is_op

# TensorRT 8 lists nodes only in a layer's name: `conv + relu`, `PWN(a, b)`, `{ForeignNode[a...z]}`.
_JOINERS = re.compile(r" \+ | \|\| |PWN\(|, |\)")
_SPAN = re.compile(r"ForeignNode\[(.+?)\.\.\.(.+?)\]\}")
_SPAN_OF_ONE = re.compile(r"ForeignNode\[(.+?)\]\}")
# Prefixes and suffixes that runtimes add to a node's or a tensor's name.
_DECORATION = re.compile(r"^node_of_|^fused |(_nchwc|_token_\d+|_myl\d+_\d+|/\w+Fusion/?)+$")


def node_indices(layer: Layer, known: Mapping[str, int]) -> Iterator[int]:
    """The places of a layer's nodes in the graph. `known` has them by node's or tensor's name."""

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


def nodes_by_layer(layers: Sequence[Layer], graph: ir.Graph) -> list[list[ir.Node]]:
    nodes = list(graph)
    known = {node.name or "": index for index, node in enumerate(nodes)}
    return [[nodes[i] for i in sorted(set(node_indices(layer, known)))] for layer in layers]


def with_costs(
    layers: Sequence[Layer], graph: ir.Graph, limits: Limits | None, forms: Mapping[str, str]
) -> tuple[Layer, ...]:
    """`graph` has the shapes that were timed, and no forms, whose added work is not useful."""
    nodes = nodes_by_layer(layers, graph)
    # Of several layers that name a node, the slowest does its arithmetic.
    ranked = sorted(zip(layers, nodes, strict=True), key=lambda pair: pair[0].ms)
    owners = {node: layer for layer, own in ranked for node in own}

    def costed(layer: Layer, own: list[ir.Node]) -> Layer:
        form = next((forms[node.name or ""] for node in own if node.name in forms), None)
        own = [node for node in own if owners[node] is layer]
        weights = (
            constant(value) for node in own if multiplications(node) for value in node.inputs
        )
        work = sum(map(multiplications, own)), sum(w.size for w in weights if w), layer.tensor_bytes
        floor_ms = limits.floor_ms(*work, layer.precision) if limits and any(work) else None
        return replace(layer, floor_ms=floor_ms, form=form)

    return tuple(map(costed, layers, nodes))


def multiplications(node: ir.Node) -> int:
    """Of a convolution or a product whose shapes are known, and otherwise 0."""
    if not is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul"):
        return 0
    source, other, result = (
        [size or 0 for size in fixed_shape(value)] or [0]
        for value in (*node.inputs[:2], node.outputs[0])
        if value
    )
    if is_op(node, "Conv", "ConvTranspose"):
        return math.prod(result if node.op_type == "Conv" else source) * math.prod(other[1:])
    return math.prod(result) * source[0 if attribute(node, "transA") else -1]
