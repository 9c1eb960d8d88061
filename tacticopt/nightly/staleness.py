"""Whether a name still stands for its model on one target, and if not, why."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from tacticopt.core.errors import CorruptEntryError
from tacticopt.core.request import Request, Target
from tacticopt.store.entry import Entry
from tacticopt.store.keys import Key
from tacticopt.store.names import Names
from tacticopt.store.store import Store

Reason = Literal[
    "unchanged",
    "new model",
    "new target",
    "new graph",
    "new weights",
    "new options",
    "new challenger",
    "damaged",
    "forced",
]


@dataclass(frozen=True)
class Assessment:
    reason: Reason
    why: str
    # What the name points to on this target, if that is whole.
    champion: Entry | None
    # The nearest earlier winner, on whichever target.
    ancestor: Entry | None
    # An entry that the store already has for the model and its options.
    built: Entry | None


def assess(name: str, key: Key, store: Store, force: bool) -> Assessment:
    """Reads the store and changes nothing."""
    named = Names(store).readable_entries(name)
    own = next((entry for entry in named if entry.record.target == key.target), None)
    ancestor = own or max(named, key=lambda e: _nearness(e, key.target), default=None)
    champion = None
    with suppress(CorruptEntryError):
        champion = _whole(own) if own else None
    slot = store.slot(key)
    try:
        current = slot.current() if slot.has_entry else None
        built = champion if current == champion else current and _whole(current)
    except CorruptEntryError as error:
        return Assessment("damaged", error.cause, champion, ancestor, None)
    if force:
        return Assessment("forced", "A new search was asked for.", champion, ancestor, None)
    return Assessment(*_difference(key, ancestor, champion, built), champion, ancestor, built)


def is_same_job(old: Request, new: Request) -> bool:
    """New weights often come with new inputs to check them on."""
    return replace(old, inputs_sha256=None) == replace(new, inputs_sha256=None)


def _difference(
    key: Key, ancestor: Entry | None, champion: Entry | None, built: Entry | None
) -> tuple[Reason, str]:
    if ancestor is None:
        return "new model", "The name has no engine yet."
    old = ancestor.record
    if old.target != key.target:
        return "new target", f"It was tuned for {', '.join(old.target.differences(key.target))}."
    if old.model.sha256 != key.model.sha256:
        if old.model.graph_sha256 != key.model.graph_sha256:
            return "new graph", "The model's graph has changed."
        if is_same_job(old.request, key.request):
            return "new weights", "The weights have changed, in the same graph."
    if old.request != key.request:
        was, now = old.request.canonical(), key.request.canonical()
        changed = [name for name in {**was, **now} if was.get(name) != now.get(name)]
        names = ", ".join(name.removesuffix("_sha256").replace("_", " ") for name in changed)
        return "new options", f"These have changed: {names}."
    if champion and champion == built:
        return "unchanged", "Nothing has changed."
    return "new challenger", "The name does not point to the model's current entry."


def _whole(entry: Entry) -> Entry:
    entry.verify_all()
    return entry


def _nearness(entry: Entry, target: Target) -> tuple[int, str]:
    return -len(entry.record.target.differences(target)), entry.record.created
