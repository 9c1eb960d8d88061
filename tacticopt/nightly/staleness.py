"""The staleness check: whether a name's engine is up to date on one target, and if not, why."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from tacticopt.core.errors import CorruptEntryError
from tacticopt.core.records.knobs import (
    BUCKET_PROFILES,
    BUCKETS,
    FORMS,
    PACKING,
    PRECISION,
    QUANTIZE_ATTENTION,
    is_route,
)
from tacticopt.core.records.options import OPTIONS
from tacticopt.core.records.record import Record
from tacticopt.core.records.request import Request, Target
from tacticopt.store.entry import Entry, Key
from tacticopt.store.names import Names, NameVersion, Naming
from tacticopt.store.store import Store
from tacticopt.tuning.strategy.space import keeps_within

Reason = Literal[
    "unchanged",
    # The model file is a version that `rollback` withdrew.
    "rolled back",
    "new model",
    # Another GPU or TensorRT version, for example.
    "new target",
    "new graph",
    "new weights",
    "new options",
    # The store's current entry for the model is not the entry that the name points to.
    "new challenger",
    # A checksum or the stored engine's accuracy check failed.
    "damaged",
    "forced",
]


@dataclass(frozen=True)
class Assessment:
    reason: Reason
    why: str
    naming: Naming
    # The entry that the name points to on this target, if its engine is intact.
    champion: Entry | None
    # The nearest earlier winner, on whichever target.
    ancestor: Entry | None
    # An entry that the store already has for the model and its options.
    built: Entry | None = None
    # The name points to another entry than the model's, whose record cannot be read.
    has_unreadable_champion: bool = False
    # The name's last version on this target, or else the ancestor's.
    last: NameVersion | None = None

    @property
    def score_lost(self) -> float:
        return self.last.score_lost if self.last else 0.0


def assess(name: str, key: Key, store: Store, force: bool) -> Assessment:
    """Find why a name needs a rebuild, if it does. This only reads the store."""
    found = _assess(name, key, store, force)
    target = found.ancestor.record.target if found.ancestor else key.target
    naming = found.naming if found.naming.reigns else Names(store).naming(name, target)
    return replace(found, last=naming.reigns[-1] if naming.reigns else None)


def _assess(name: str, key: Key, store: Store, force: bool) -> Assessment:
    names = Names(store)
    naming, everywhere = names.naming(name, key.target), names.namings(name)
    named = []
    for folder in filter(None, map(names.folder_of, everywhere)):
        with suppress(CorruptEntryError):
            named.append(Entry.read(folder))
    own = next((entry for entry in named if entry.record.target == key.target), None)
    ancestor = own or max(named, key=lambda entry: _nearness(entry, key.target), default=None)
    champion = own if own and passes(own.verify_engine) else None
    parties = naming, champion, ancestor

    # A new GPU or TensorRT must not bring back weights that were withdrawn on the old.
    if any(key.model.sha256 in n.withdrawn for n in ([naming] if naming.reigns else everywhere)):
        why = "This version of the model was rolled back. `tacticopt search --name` restores it."
        return Assessment("rolled back", why, *parties)
    slot = store.slot(key)
    try:
        if built := slot.current() if slot.has_entry else None:
            # The champion's engine was hashed above, and on most nights it is this one.
            if built != champion:
                built.verify_engine()
            built.verify_check_files()
    except CorruptEntryError as error:
        return Assessment("damaged", error.cause, *parties)
    current = names.folder_of(naming)
    if current and own is None and current.parent != slot.folder:
        why = f"The record in {current} is damaged."
        return Assessment("damaged", why, *parties, None if force else built, True)
    if force:
        return Assessment("forced", "A new search was asked for.", *parties)
    reason, why = _difference(key, ancestor, champion, built)
    return Assessment(reason, why, *parties, built)


def passes(check: Callable[[], None]) -> bool:
    with suppress(CorruptEntryError):
        check()
        return True
    return False


def could_answer(record: Record, request: Request) -> bool:
    """Whether the record's engine meets the request's constraints, as far as the record shows."""
    old, recipe = record.request, record.winner.recipe
    settings = {BUCKETS: False, PACKING: False, **record.outcome.settings}
    # These are no settings of an engine, and one that does without them suits either value.
    used = {FORMS: recipe.forms, BUCKET_PROFILES: recipe.profiles}
    settings |= dict.fromkeys(used, True)
    fields = {option.request_field for option in OPTIONS if option.must_match_for_reuse}
    is_alike = all(getattr(old, name) == getattr(request, name) for name in fields if name)
    # A route that is not set has its default, which only a running builder knows.
    is_allowed = all(
        settings.get(knob) in values or (is_route(knob) and old.knobs.get(knob) == values)
        for knob, values in request.knobs.items()
        # A float engine's settings lack this knob, which does not change it.
        if (knob in settings or knob != QUANTIZE_ATTENTION) and used.get(knob, True)
    )
    if record.evidence.calibration_sets:
        # 8 bits must be requested, and other inputs might include the engine's calibration data.
        is_allowed &= PRECISION in request.knobs and old.inputs_sha256 == request.inputs_sha256
    return is_alike and is_allowed and keeps_within(record.winner, request)


def is_held_to_it(record: Record, request: Request) -> bool:
    """Whether new weights must match this record's speed. A stricter gate may fairly cost speed."""
    is_as_lenient = record.accuracy.worst.error <= request.tolerance
    old = record.request
    has_its_gates = (old.gates, old.gates_sha256) == (request.gates, request.gates_sha256)
    return could_answer(record, request) and is_as_lenient and has_its_gates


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
        if is_held_to_it(old, key.request):
            return "new weights", "The weights have changed, in the same graph."
    if old.request != key.request:
        was, now = old.request.canonical(), key.request.canonical()
        changed = [name for name in {**was, **now} if was.get(name) != now.get(name)]
        spelled = (name.removesuffix("_sha256").replace("_", " ") for name in changed)
        names = ", ".join(dict.fromkeys(spelled))
        return "new options", f"These have changed: {names}."
    if champion and champion == built:
        return "unchanged", "Nothing has changed."
    return "new challenger", "The name does not point to the model's current entry."


def _nearness(entry: Entry, target: Target) -> tuple[int, str]:
    return -len(entry.record.target.differences(target)), entry.record.created
