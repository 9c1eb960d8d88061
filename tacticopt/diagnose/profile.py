"""`profile`: an engine's layers with their times and ONNX nodes, and two engines layer by layer."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tacticopt.backends.layer_costs import node_indices, with_costs
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.timing import Counterparts, Layer, pair_layers, with_named_nodes
from tacticopt.core.text import format_ms
from tacticopt.diagnose.findings import Finding
from tacticopt.diagnose.subgraphs import SubgraphExtractor
from tacticopt.diagnose.subjects import Subject
from tacticopt.gpu.limits import Limits
from tacticopt.measure.sampling import launches_within, screen
from tacticopt.rewrites.forms.applying import timed_graph
from tacticopt.rewrites.pipeline import rewritten_graph

_PROFILING_MS = 300.0
_DOMINANT = 0.5
_FEWEST_LAYERS = 3
_REFORMATTING = 0.25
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
    layers = attach_nodes(_with_costs(layers, subject, extractor), extractor)
    findings = tuple(layer_findings(layers))
    return Profile(subject.label, latency_ms, tuple(layers), findings, subject.timed_at)


def _with_costs(
    layers: Sequence[Layer], subject: Subject, extractor: SubgraphExtractor | None
) -> Sequence[Layer]:
    """Without the model a layer's arithmetic is unknown, and so is its share of the GPU's limit."""
    limits = Limits.of(subject.runtime.target, subject.runtime.environment())
    record = subject.entry.record if subject.entry else None
    forms = record.winner.recipe.forms if record else {}
    if not (extractor and (limits or forms)):
        return layers
    shapes = {name: array.shape for name, array in subject.for_model(subject.inputs).items()}
    with tempfile.TemporaryDirectory() as scratch:
        path = extractor.path
        if record:
            source = BuildInput(path, record.model, record.request, (), Path(scratch))
            path = rewritten_graph(source, record.outcome.settings)
        return with_costs(layers, timed_graph(path, shapes), limits, forms)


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
        indices = set(node_indices(layer, known))
        indices |= _fused_producers(layer, indices, extractor)
        nodes = (extractor.label(i) for i in sorted(indices) if extractor.computes_on_data(i))
        attached.append(replace(layer, nodes=tuple(nodes)))
    return attached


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
