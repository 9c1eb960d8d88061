"""Helpers shared by the commands that take or print an entry."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tacticopt.backends.choice import BackendChoice
from tacticopt.backends.matching import ambiguity, match_machine
from tacticopt.cli.output import notify
from tacticopt.core.errors import NoMatchingEntryError
from tacticopt.report.console import short_path
from tacticopt.report.summary import load_call
from tacticopt.store.entry import Entry
from tacticopt.store.exports import StaleExport, stale_exports
from tacticopt.store.lookup import find_entries
from tacticopt.store.names import Names
from tacticopt.store.store import DEFAULT_STORE, Store


def entry_to_read(store: Store, reference: str, choice: BackendChoice) -> Entry:
    """Resolve a reference to its only entry on any target, or else to this machine's entry."""
    entries = find_entries(store, reference)
    if len(entries) == 1 and choice.name in ("auto", entries[0].record.target.backend):
        return entries[0]
    try:
        return match_machine(entries, choice)[0]
    except NoMatchingEntryError:
        if len(entries) == 1:
            raise
        raise ambiguity(entries) from None


def entries_of_backend(store: Store, references: Sequence[str], backend: str) -> list[Entry]:
    """The distinct entries of this back end that the references resolve to, on any target."""
    found = {e.folder: e for reference in references for e in find_entries(store, reference)}
    if entries := [e for e in found.values() if backend in ("auto", e.record.target.backend)]:
        return entries
    raise NoMatchingEntryError(f"No entry there was tuned with {backend}.", "Leave out --backend.")


def names_asked_for(store: Store, references: Sequence[str]) -> dict[Path, list[str]]:
    """The names to export, by entry folder.

    A reference that is a name exports only that name. Otherwise shipping `staging` could move
    `production`.
    """
    known, asked = Names(store).by_generation(), defaultdict(set)
    for reference in references:
        for entry in find_entries(store, reference):
            own = known.get(entry.folder, [])
            asked[entry.folder].update([reference] if reference in own else own)
    return {folder: sorted(names) for folder, names in asked.items()}


def notify_of_stale_exports(store: Store, names: Sequence[str]) -> list[StaleExport]:
    stale = stale_exports(store, names)
    for export in stale:
        notify(str(export))
    return stale


def entry_json(store: Store, entry: Entry) -> dict[str, Any]:
    record, outcome = entry.record, entry.record.outcome
    return {
        "entry": entry.folder,
        "engine": entry.engine,
        "cache": entry.cache,
        "names": Names(store).by_generation().get(entry.folder, []),
        "backend": record.target.backend,
        "target": record.target,
        "inputs": record.interface.inputs,
        "outputs": record.interface.outputs,
        "cut": record.model.whole
        and {"from": record.request.starts, "outputs": record.request.ends},
        "settings": outcome.settings,
        "recipe": record.winner.recipe,
        "cause": record.cause,
        "engine_bytes": record.winner.engine_bytes,
        "memory_bytes": record.winner.memory_bytes,
        "served": [
            {"shapes": each.shapes, "weight": each.weight, "latency_ms": ms}
            for each, ms in zip(record.request.served, outcome.served_ms, strict=False)
        ],
        "buckets": outcome.buckets.sizes if outcome.buckets else {},
        "packing": outcome.packing
        and {"mask": outcome.packing.mask.name, "rows_share": outcome.packing.rows_share},
        "traffic": outcome.traffic
        and {
            "origin": outcome.traffic.origin,
            "calls": outcome.traffic.calls,
            "unpadded": outcome.traffic.unpadded,
            "times": outcome.calls,
        },
        "objective": record.request.objective,
        "latency_ms": outcome.median_ms,
        "objective_ms": outcome.latency_ms,
        "overheads": outcome.overheads,
        "baselines": outcome.baselines,
        "gains": outcome.gains,
        "accuracy": {
            "error": record.accuracy.worst.error,
            "tolerance": record.accuracy.tolerance,
            "outputs": record.accuracy.outputs,
            "evidence": record.evidence,
        },
        "task": record.task,
        "trials": record.trials,
        "effort": record.effort,
        "notices": record.notices,
    }


def how_to_load(store: Store, entry: Entry, reference: str) -> str:
    """A `load` call that finds this very entry: by its name, as given, or else by its folder."""
    target = entry.record.target
    root = None if store.root == Path(DEFAULT_STORE).absolute() else short_path(store.root)
    names = Names(store).by_generation().get(entry.folder, [])
    for candidate in (*([] if reference in names else names), reference):
        found = find_entries(store, candidate)
        if [other.folder for other in found if other.record.target == target] == [entry.folder]:
            is_alone = all(other.record.target.backend == target.backend for other in found)
            return load_call(candidate, root, None if is_alone else target.backend)
    return load_call(short_path(entry.folder), None)
