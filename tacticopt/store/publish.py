"""Publishing a search's winner, moving names to it and clearing up: one step, however it is cut.

A note of the intent is written first. Whoever next holds the key's lock finishes what it says.
"""

from contextlib import suppress
from dataclasses import dataclass

from tacticopt.core.errors import TacticoptError
from tacticopt.store.documents import read_document, write_document
from tacticopt.store.entry import Entry
from tacticopt.store.names import Names
from tacticopt.store.slot import Slot
from tacticopt.store.store import Store

_NOTE_FILE = "handover.json"


@dataclass(frozen=True)
class _Note:
    generation: str
    # The generations whose names follow.
    replaced: tuple[str, ...]


def publish_winner(store: Store, slot: Slot, draft: Entry, moves_names: bool) -> Entry:
    note = _Note(slot.next_generation().name, _serving(slot) if moves_names else ())
    write_document(slot.work / _NOTE_FILE, note)
    entry = slot.publish(draft)
    _complete(store, slot, note, entry)
    return entry


def complete_publishing(store: Store, slot: Slot) -> None:
    """If a search was killed after its winner was published."""
    try:
        note, entry = read_document(slot.work / _NOTE_FILE, _Note), slot.current()
    except TacticoptError:
        return
    if entry.folder.name == note.generation:
        _complete(store, slot, note, entry)


def _serving(slot: Slot) -> tuple[str, ...]:
    with suppress(TacticoptError):
        return (slot.pointer().generation,)
    # The pointer is damaged. Unless there was a rollback, it led to the last.
    return tuple(folder.name for folder in slot.generations()[-1:])


def _complete(store: Store, slot: Slot, note: _Note, entry: Entry) -> None:
    names = Names(store)
    for generation in note.replaced:
        for name in names.by_generation().get(slot.folder / generation, []):
            if not (naming := names.naming(name, entry.record.target)).withdraws(entry):
                names.swap(name, naming, naming.leading_to(entry))
    slot.finish()
