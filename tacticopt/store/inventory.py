"""Lists a store's entries from their `current.json` pointers, without reading any record."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tacticopt.core.errors import TacticoptError
from tacticopt.core.records.knobs import Settings
from tacticopt.core.records.request import Target
from tacticopt.core.records.tensors import ShapeRange
from tacticopt.store.names import Names
from tacticopt.store.slot import Slot
from tacticopt.store.store import Store


@dataclass(frozen=True)
class Item:
    key: str
    status: Literal["ready", "unfinished", "damaged"]
    names: tuple[str, ...]
    entry: Path | None = None
    model: str | None = None
    backend: str | None = None
    target: Target | None = None
    shapes: dict[str, ShapeRange] = field(default_factory=dict)
    settings: Settings = field(default_factory=dict)
    latency_ms: float | None = None
    created: str | None = None
    problem: str | None = None


def take_inventory(store: Store) -> list[Item]:
    names: dict[Slot, list[str]] = {}
    for generation, own in Names(store).by_generation().items():
        names.setdefault(Slot(generation.parent), []).extend(own)
    return [_item(slot, tuple(names.get(slot, ()))) for slot in store.slots()]


def _item(slot: Slot, names: tuple[str, ...]) -> Item:
    key = slot.folder.name
    if not slot.has_entry:
        return Item(key, "unfinished", names)
    try:
        pointer = slot.pointer()
    except TacticoptError as error:
        return Item(key, "damaged", names, problem=error.cause)
    return Item(
        key,
        "ready",
        names,
        entry=slot.folder / pointer.generation,
        model=pointer.model_file,
        backend=pointer.target.backend,
        target=pointer.target,
        shapes=pointer.shapes,
        settings=pointer.settings,
        latency_ms=pointer.latency_ms,
        created=pointer.created,
    )
