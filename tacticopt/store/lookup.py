"""From what a user calls an entry (its folder, its name, its model's path) to the entries."""

import os
import shlex
from pathlib import Path

from tacticopt.core.errors import NoMatchingEntryError, suggest
from tacticopt.core.files import StrPath
from tacticopt.store.entry import RECORD_FILE, Entry
from tacticopt.store.keys import folder_pattern, label
from tacticopt.store.slot import Slot
from tacticopt.store.store import Store


def find_entries(store: Store, reference: StrPath) -> list[Entry]:
    """At least one entry, for whichever machines."""
    text = os.fspath(reference)
    path = Path(text).expanduser().absolute()
    if slots := store.slots_named(text):
        return [slot.current() for slot in slots]
    for folder in (path, store.root / text):
        if (folder / RECORD_FILE).is_file():
            return [Entry.read(folder)]
        if folder.is_dir() and Slot(folder).has_entry:
            return [Slot(folder).current()]
    if path.is_file():
        if (path.parent / RECORD_FILE).is_file() and (
            entry := Entry.read(path.parent)
        ).engine == path:
            return [entry]
        if entries := [slot.current() for slot, _ in store.slots_of_model(path)]:
            return entries
        raise _model_miss(store, text, path)
    names = store.names()
    raise NoMatchingEntryError(
        f"{text!r} is not a file, an entry's folder, or a name in the store {store.root}.",
        suggest(text, names) if names else "Check --store. `tacticopt search --name` gives names.",
    )


def _model_miss(store: Store, text: str, path: Path) -> NoMatchingEntryError:
    namesakes = store.slots(folder_pattern(name=label(path.name)))
    why = ""
    if any(slot.has_entry for slot in namesakes):
        why = " It has one for a model of that name, but the graph or the weights differ."
    elif namesakes:
        why = " A search for a model of that name is unfinished."
    return NoMatchingEntryError(
        f"The store {store.root} has no entry for {text}.{why}",
        f"Run: {shlex.join(['tacticopt', 'search', text, '--store', str(store.root)])}",
    )
