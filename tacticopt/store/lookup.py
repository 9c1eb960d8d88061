"""Resolves a user's reference (an entry's folder, a name or a model's path) to entries."""

import os
import shlex
from dataclasses import replace
from pathlib import Path

from tacticopt.core.errors import NoMatchingEntryError, suggest
from tacticopt.core.files import StrPath, user_path
from tacticopt.core.records.commands import search_command
from tacticopt.store.entry import RECORD_FILE, Entry
from tacticopt.store.keys import folder_pattern, label
from tacticopt.store.names import Names
from tacticopt.store.slot import Slot
from tacticopt.store.store import Store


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
    if path.is_file():
        if (path.parent / RECORD_FILE).is_file() and (
            entry := Entry.read(path.parent)
        ).engine == path:
            return [entry]
        if entries := list(store.entries_of_model(path)):
            return entries
        raise _model_miss(store, text, path)
    names = Names(store).all()
    raise NoMatchingEntryError(
        f"{text!r} is not a file, an entry's folder, or a name in the store {store.root}.",
        suggest(text, names) if names else "Check --store. `tacticopt search --name` gives names.",
    )


def search_options(store: Store, reference: StrPath) -> list[str]:
    """The `search` flags that make a new entry findable by this reference."""
    text = os.fspath(reference)
    return ["--store", str(store.root), *(["--name", text] if text in Names(store).all() else [])]


def _model_miss(store: Store, text: str, path: Path) -> NoMatchingEntryError:
    namesakes = store.slots(folder_pattern(name=label(path.name)))
    options = search_options(store, text)
    why, command = "", shlex.join(["tacticopt", "search", text, *options])
    if finished := [slot for slot in namesakes if slot.has_entry]:
        why = " It has one for a model of that name, but the graph or the weights differ."
        record = max(finished, key=lambda slot: slot.pointer().created).current().record
        command = search_command(replace(record, model_path=text), *options)
    elif namesakes:
        why = " A search for a model of that name is unfinished."
    return NoMatchingEntryError(
        f"The store {store.root} has no entry for {text}.{why}", f"Run: {command}"
    )
