"""The winner's layers by their time, and how they differ from a baseline's."""

from collections.abc import Sequence
from dataclasses import dataclass

from tacticopt.core.records.layers import Counterparts, pair_layers, with_named_nodes
from tacticopt.core.records.record import Outcome
from tacticopt.core.records.timing import Layer
from tacticopt.report.html.runners import Runner

_CHANGES = {
    "tactic": "Another tactic",
    "precision": "Another precision",
    "fusion": "Fused differently",
    "added": "Only in the winner",
    "removed": "Only in the baseline",
}


@dataclass(frozen=True)
class Layers:
    # The slowest first.
    ranked: tuple[Layer, ...]
    # The baseline whose layers were recorded too, which is side `a` of each pair.
    rival: str | None
    pairs: tuple[Counterparts, ...]

    @property
    def total_ms(self) -> float:
        return sum(layer.ms for layer in self.ranked)

    @property
    def changed(self) -> dict[str, list[Counterparts]]:
        """Changed pairs by kind, so that dozens of removed copies do not bury a changed tactic."""
        kinds: dict[str, list[Counterparts]] = {kind: [] for kind in _CHANGES}
        for pair in self.pairs:
            if pair.changes:
                kind = "added" if not pair.a else "removed" if not pair.b else pair.changes[0]
                kinds[kind].append(pair)
        return {_CHANGES[kind]: pairs for kind, pairs in kinds.items() if pairs}

    @property
    def names_tactics(self) -> bool:
        return any(layer.tactic for layer in self.ranked)

    def share(self, layer: Layer) -> float:
        return layer.ms / self.total_ms if layer.ms else 0.0


def layers_of(outcome: Outcome, runners: Sequence[Runner]) -> Layers | None:
    if not (own := outcome.layers.get(outcome.lane)):
        return None
    ranked = tuple(sorted(own, key=lambda layer: -layer.ms))
    for rival in runners:
        if rival.name != outcome.lane and (theirs := outcome.layers.get(rival.name)):
            pairs = pair_layers(with_named_nodes(theirs), with_named_nodes(own))
            return Layers(ranked, rival.label, tuple(pairs))
    return Layers(ranked, None, ())
