"""`profile`: per-layer times of an engine, and a layer-by-layer comparison of two engines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tacticopt.core.records.layers import Counterparts, pair_layers
from tacticopt.core.records.timing import Layer
from tacticopt.core.text import format_ms
from tacticopt.diagnose.findings_part import Finding
from tacticopt.diagnose.origins import attach_nodes
from tacticopt.diagnose.subgraphs import SubgraphExtractor
from tacticopt.diagnose.subjects import Subject
from tacticopt.measure.sampling_part import launches_within, screen

_PROFILING_MS = 300.0
_DOMINANT = 0.5
_FEWEST_LAYERS = 3
_REFORMATTING = 0.25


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
