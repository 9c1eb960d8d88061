"""Rolling a name back on several targets, so that the same command repairs a killed one.

The steps are written down first. Without that, repeating the command would take the targets that
were done one version further back than the others.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tacticopt.core.errors import CorruptEntryError
from tacticopt.core.records.request import Target
from tacticopt.store.documents import read_document, write_document
from tacticopt.store.entry import Entry
from tacticopt.store.names import NAMES_FOLDER, Names, Naming
from tacticopt.store.store import Store

# With no suffix, since each JSON file of a name's folder is a target's.
_INTENT_FILE = "rollback"


@dataclass(frozen=True)
class _Step:
    old: Naming
    new: Naming


@dataclass(frozen=True)
class _Intent:
    steps: tuple[_Step, ...]


@dataclass(frozen=True)
class RolledBack:
    entries: list[Entry]
    # Whether this finished a rollback that was interrupted.
    is_resumed: bool


def roll_back(store: Store, name: str, targets: Sequence[Target]) -> RolledBack:
    """All targets or none, so that GPU types are not left with different weights."""
    names, file = Names(store), store.root / NAMES_FOLDER / name / _INTENT_FILE
    with store.lock(f"rollback-{name}"):
        steps = _unfinished(names, name, file)
        is_resumed = bool(steps)
        for target in targets:
            if all(step.old.target != target for step in steps):
                old = names.naming(name, target)
                steps.append(_Step(old, names.previous(name, old)[1]))
        write_document(file, _Intent(tuple(steps)))
        entries = [_take(names, name, step) for step in steps]
        file.unlink()
    return RolledBack(entries, is_resumed)


def _unfinished(names: Names, name: str, file: Path) -> list[_Step]:
    """The steps of a rollback that had begun to move the name, on targets not moved since."""
    with suppress(CorruptEntryError):
        steps = read_document(file, _Intent).steps
        states = [(step, names.naming(name, step.old.target)) for step in steps]
        if any(now == step.new for step, now in states):
            return [step for step, now in states if now in (step.old, step.new)]
    return []


def _take(names: Names, name: str, step: _Step) -> Entry:
    target, folder = step.old.target, names.folder_of(step.new)
    is_done = names.naming(name, target) == step.new
    if folder and (is_done or names.step_back(name, step.old, step.new)):
        names.settle(step.new)
        return Entry.read(folder)
    # Another process has moved the name, or pruned the engine, since the step was planned.
    return names.roll_back(name, target)
