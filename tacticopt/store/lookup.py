"""Finding entries: by a user's reference (a folder, a name or a model), or all of them.

The list of all comes from their `current.json` pointers, without reading any record.
"""

import os
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from tacticopt.core.errors import InputError, NoMatchingEntryError, TacticoptError, suggest
from tacticopt.core.files import StrPath, user_path
from tacticopt.core.hub_names import HubName, folder_revision, is_hub_name, saved_folder
from tacticopt.core.records.commands import search_command
from tacticopt.core.records.knobs import Settings
from tacticopt.core.records.request import Target
from tacticopt.core.records.tensors import ShapeRange
from tacticopt.store.bundles import Bundles
from tacticopt.store.entry import RECORD_FILE, Entry, folder_pattern, label
from tacticopt.store.models import Models
from tacticopt.store.names import Names
from tacticopt.store.store import Slot, Store, whole_first

# As git abbreviates one.
_SHORTEST_COMMIT = 7


def find_entries(store: Store, reference: StrPath) -> list[Entry]:
    """The entries that a reference resolves to, on any target. Raises if there is none."""
    text = os.fspath(reference)
    path = user_path(text).absolute()
    if entries := Names(store).entries(text):
        return entries
    for folder in (path, store.root / text):
        if (folder / RECORD_FILE).is_file():
            return [Entry.read(folder)]
        if folder.is_dir() and Slot(folder).has_entry:
            return [Slot(folder).current()]
    if is_hub_name(text) or saved_folder(text):
        return _entries_of_pretrained(store, text)
    if path.is_file():
        if (path.parent / RECORD_FILE).is_file() and (
            entry := Entry.read(path.parent)
        ).engine == path:
            return [entry]
        if entries := list(store.entries_of_model(path)):
            return entries
        raise _model_miss(store, text, path)
    if Bundles(store).referred_to(text):
        raise InputError(
            f"{text!r} is a bundle of engines for a PyTorch module, and this takes one engine.",
            f"Give the folder of one, which `tacticopt show {text}` lists. A program gets them all "
            f"with tacticopt.optimize(module, name={text!r}), and a .zip holds them all.",
        )
    names = [*Names(store).all(), *Bundles(store).names()]
    raise NoMatchingEntryError(
        f"{text!r} is not a file, an entry's folder, or a name in the store {store.root}.",
        suggest(text, names) if names else "Check --store. `tacticopt search --name` gives names.",
    )


def search_options(store: Store, reference: StrPath) -> list[str]:
    """The `search` flags that make a new entry findable by this reference."""
    text = os.fspath(reference)
    return ["--store", str(store.root), *(["--name", text] if text in Names(store).all() else [])]


def _entries_of_pretrained(store: Store, text: str) -> list[Entry]:
    """The Hub is not asked: a branch means the commit that was last tuned for it."""
    models, (place, revision) = Models(store), HubName.of(text)
    content = folder_revision(saved, True) if (saved := saved_folder(text)) else None
    found: dict[str, dict[Path, Entry]] = {}
    others = set()
    for folder, note in models.notes().items():
        own = HubName.of(note.source)
        is_namesake = is_hub_name(note.source) and own.place.lower() == place.lower()
        if not (is_namesake or note.source == content):
            continue
        is_commit = len(revision) >= _SHORTEST_COMMIT and own.revision.startswith(revision)
        for slot in (each for each in models.users_of(folder) if each.has_entry):
            others.add(note.source)
            if content or is_commit or models.was_asked(folder, text):
                found.setdefault(note.source, {})[slot.folder] = slot.current()
    if found:
        tuned = (whole_first(each.values()) for each in found.values())
        return max(tuned, key=lambda entries: max(entry.record.created for entry in entries))
    why = f" It has one for {', '.join(sorted(others))}." if others else ""
    raise NoMatchingEntryError(
        f"The store {store.root} has no entry for {text}{', as it is now' if saved else ''}.{why}",
        f"Run: {shlex.join(['tacticopt', 'search', text, *search_options(store, text)])}",
    )


def _model_miss(store: Store, text: str, path: Path) -> NoMatchingEntryError:
    namesakes = store.slots(folder_pattern(name=label(path.name)))
    options = search_options(store, text)
    why, command = "", shlex.join(["tacticopt", "search", text, *options])
    if finished := [slot for slot in namesakes if slot.has_entry]:
        why = " It has one for a model of that name, but the graph or the weights differ."
        record = max(finished, key=lambda slot: slot.pointer().created).current().record
        whole = record.model.whole and replace(record.model.whole, path=text)
        given = replace(record, model=replace(record.model, whole=whole), model_path=text)
        command = search_command(given, *options)
    elif namesakes:
        why = " A search for a model of that name is unfinished."
    return NoMatchingEntryError(
        f"The store {store.root} has no entry for {text}.{why}", f"Run: {command}"
    )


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
    cut: str | None = None


@dataclass(frozen=True)
class BundleItem:
    id: str
    names: tuple[str, ...]
    target: Target
    engines: int
    created: str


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
        cut=pointer.cut or None,
    )
