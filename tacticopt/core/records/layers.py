"""Pairing the layers of two engines by the ONNX nodes that they cover."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tacticopt.core.records.timing import Layer


@dataclass(frozen=True)
class Counterparts:
    """The layers of two engines that cover the same nodes."""

    nodes: tuple[str, ...]
    a: tuple[Layer, ...]
    b: tuple[Layer, ...]

    @property
    def a_ms(self) -> float:
        return sum(layer.ms for layer in self.a)

    @property
    def b_ms(self) -> float:
        return sum(layer.ms for layer in self.b)

    @property
    def changes(self) -> tuple[str, ...]:
        if [layer.nodes for layer in self.a] != [layer.nodes for layer in self.b]:
            return ("fusion",)
        return tuple(
            what
            for what in ("precision", "tactic")
            if [getattr(each, what) for each in self.a] != [getattr(each, what) for each in self.b]
        )


def with_named_nodes(layers: Sequence[Layer]) -> list[Layer]:
    """Fill in nodes from fused names like `conv + relu`, which are all that TensorRT 8 gives."""
    return [replace(layer, nodes=layer.nodes or _fused_names(layer.name)) for layer in layers]


def pair_layers(a: Sequence[Layer], b: Sequence[Layer]) -> list[Counterparts]:
    """Engines fuse differently, so layers are grouped until both sides cover the same nodes."""
    groups: list[set[str]] = []
    for layer in (*a, *b):
        keys = set(_keys(layer))
        touching = [group for group in groups if group & keys]
        groups = [group for group in groups if not group & keys] + [keys.union(*touching)]
    pairs = []
    for group in groups:
        left, right = (tuple(each for each in side if _keys(each)[0] in group) for side in (a, b))
        nodes = dict.fromkeys(key for layer in (*left, *right) for key in _keys(layer))
        pairs.append(Counterparts(tuple(nodes), left, right))
    return sorted(pairs, key=lambda pair: -abs(pair.b_ms - pair.a_ms))


def _keys(layer: Layer) -> tuple[str, ...]:
    return layer.nodes or (layer.name,)


def _fused_names(name: str) -> tuple[str, ...]:
    return tuple(name.split(" + ")) if " + " in name and not name.startswith("Reformat") else ()
