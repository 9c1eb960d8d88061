"""Crash-safe publishing of a search's winner: add its generation, move names, and clean up.

A write-ahead intent record is saved first. After a crash, the next holder of the key's lock
completes the recorded steps.
"""

from contextlib import suppress
from dataclasses import dataclass

from tacticopt.core.errors import TacticoptError
from tacticopt.store.documents import read_document, write_document
from tacticopt.store.entry import Entry
from tacticopt.store.names import Names
from tacticopt.store.store import Slot, Store

# The write-ahead intent record, in the key's work folder.
_NOTE_FILE = "handover.json"


@dataclass(frozen=True)
class _Note:
    generation: str
    # The generations whose names move to the new generation.
    replaced: tuple[str, ...]


def publish_winner(store: Store, slot: Slot, draft: Entry, moves_names: bool) -> Entry:
    note = _Note(slot.next_generation().name, _serving(slot) if moves_names else ())
    write_document(slot.work / _NOTE_FILE, note)
    entry = slot.publish(draft)
    _complete(store, slot, note, entry)
    return entry


def complete_publishing(store: Store, slot: Slot) -> None:
    """Crash recovery: finish the steps of a search that was killed after publishing its winner."""
    try:
        note, entry = read_document(slot.work / _NOTE_FILE, _Note), slot.current()
    except TacticoptError:
        return
    if entry.folder.name == note.generation:
        _complete(store, slot, note, entry)


def _serving(slot: Slot) -> tuple[str, ...]:
    with suppress(TacticoptError):
        return (slot.pointer().generation,)
    # The pointer is damaged. Unless there was a rollback, it named the last generation.
    return tuple(folder.name for folder in slot.generations()[-1:])


def _complete(store: Store, slot: Slot, note: _Note, entry: Entry) -> None:
    names = Names(store)
    for generation in note.replaced:
        for name in names.by_generation().get(slot.folder / generation, []):
            if not (naming := names.naming(name, entry.record.target)).withdraws(entry):
                names.swap(name, naming, naming.leading_to(entry))
    slot.finish()
