"""`profile`: an engine's layers with their times and ONNX nodes, and two engines layer by layer."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tacticopt.core.records.timing import Counterparts, Layer, pair_layers, with_named_nodes
from tacticopt.core.text import format_ms
from tacticopt.diagnose.findings import Finding
from tacticopt.diagnose.subgraphs import SubgraphExtractor
from tacticopt.diagnose.subjects import Subject
from tacticopt.measure.sampling import launches_within, screen

_PROFILING_MS = 300.0
_DOMINANT = 0.5
_FEWEST_LAYERS = 3
_REFORMATTING = 0.25

# TensorRT 8 lists nodes only in a layer's name: `conv + relu`, `PWN(a, b)`, `{ForeignNode[a...z]}`.
_JOINERS = re.compile(r" \+ | \|\| |PWN\(|, |\)")
_SPAN = re.compile(r"ForeignNode\[(.+?)\.\.\.(.+?)\]\}")
_SPAN_OF_ONE = re.compile(r"ForeignNode\[(.+?)\]\}")
# Prefixes and suffixes that runtimes add to a node's or a tensor's name.
_DECORATION = re.compile(r"^node_of_|^fused |(_nchwc|_token_\d+|_myl\d+_\d+|/\w+Fusion/?)+$")
_FUSED_DEPTH = 3


@dataclass(frozen=True)
class Profile:
    label: str
    # Without the profiler, whose own events lengthen every layer a little.
    latency_ms: float
    layers: tuple[Layer, ...]
    findings: tuple[Finding, ...]
    timed_at: str = ""

    @property
    def total_ms(self) -> float:
        return sum(layer.ms for layer in self.layers)

    def share(self, layer: Layer) -> float:
        return layer.ms / self.total_ms if self.total_ms else 0.0


def profile(subject: Subject, extractor: SubgraphExtractor | None) -> Profile:
    with subject.loaded() as (session, _):
        latency_ms = screen(session.time)
        layers = session.layers(max(3, launches_within(_PROFILING_MS, latency_ms, most=50)))
    layers = attach_nodes(layers, extractor)
    findings = tuple(layer_findings(layers))
    return Profile(subject.label, latency_ms, tuple(layers), findings, subject.timed_at)


def layer_findings(layers: Sequence[Layer]) -> Iterator[Finding]:
    total = sum(layer.ms for layer in layers)
    if len(layers) < _FEWEST_LAYERS or not total:
        return
    heaviest = max(layers, key=lambda layer: layer.ms)
    if heaviest.ms >= _DOMINANT * total:
        nodes = f" (nodes {', '.join(heaviest.nodes[:6])})" if heaviest.nodes else ""
        precision = f" in {heaviest.precision}" if heaviest.precision else ""
        yield Finding(
            "heavy-layer",
            f"Layer {heaviest.name!r}{nodes} takes {heaviest.ms / total:.0%} of the time, "
            f"{format_ms(heaviest.ms)} ms{precision}.",
            "If its arithmetic does not explain that, --extract DIR writes it as a small model, "
            "to try variants of or to attach to a bug report.",
        )
    copying = sum(
        layer.ms for layer in layers if layer.kind in ("Reformat", "ReorderInput", "ReorderOutput")
    )
    if copying >= _REFORMATTING * total:
        yield Finding(
            "reformats",
            f"Changing tensors' layout or type takes {copying / total:.0%} of the time.",
            "Look for a layer in another precision between fast ones, "
            "and for channel counts that are not a multiple of 8.",
        )


def compare(a: Profile, b: Profile) -> list[Counterparts]:
    return pair_layers(a.layers, b.layers)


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
