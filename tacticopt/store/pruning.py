"""Removes old entries by age or size. Entries being written stay, as do named ones by default."""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from filelock import Timeout

from tacticopt.core.errors import TacticoptError
from tacticopt.store.bundles import Bundles
from tacticopt.store.entry import Entry, id_in
from tacticopt.store.leftovers import leftovers, unless_busy
from tacticopt.store.models import Models
from tacticopt.store.names import Names
from tacticopt.store.store import TRASH, Slot, Store

# How long a stored model may be without a key, since its search may be about to make one.
_GRACE_S = 3600


@dataclass(frozen=True)
class Policy:
    older_than_s: float | None = None
    max_bytes: int | None = None
    includes_named: bool = False
    dry_run: bool = False


@dataclass(frozen=True)
class Removal:
    path: Path
    size_bytes: int


@dataclass(frozen=True)
class Pruned:
    removed: tuple[Removal, ...]
    # Folders that the policy selected, but that are being written or have a name.
    in_use: tuple[Path, ...]
    size_bytes: int
    # What killed writers had left.
    drafts: tuple[Removal, ...] = ()


def prune(store: Store, policy: Policy) -> Pruned:
    """Remove whole keys and superseded generations, the oldest first, as the policy asks."""
    sizes = _Sizes(store)
    drafts = tuple(_sweep(store, sizes, policy.dry_run))
    removed: list[Removal] = []
    in_use: list[Path] = []
    models = Models(store)
    users = {folder: set(models.users_of(folder)) for folder in models.folders()}

    def remove_model(folder: Path) -> None:
        if not policy.dry_run:
            _discard(folder, store)
        removed.append(Removal(folder, sizes.release(folder, folder)))

    for model in (each for each, slots in users.items() if not slots):
        with suppress(FileNotFoundError):
            if time.time() - model.stat().st_mtime > _GRACE_S:
                remove_model(model)
    for created, folder, slot in sorted(_units(store), key=lambda unit: unit[0]):
        is_old = policy.older_than_s is not None and time.time() - created > policy.older_than_s
        is_too_much = policy.max_bytes is not None and sizes.total > policy.max_bytes
        if not (is_old or is_too_much) or any(done.path == slot.folder for done in removed):
            continue
        if _remove(folder, created, slot, store, policy):
            removed.append(Removal(folder, sizes.release(folder, slot.folder)))
            # A model that was given as an object goes with the last key that was tuned from it.
            for model in (
                m for m, slots in users.items() if folder == slot.folder and slot in slots
            ):
                users[model].remove(slot)
                if not users[model] and (policy.dry_run or not models.users_of(model)):
                    remove_model(model)
        else:
            in_use.append(folder)
    if removed and not policy.dry_run:
        Names(store).forget_dangling()
        Bundles(store).forget_dangling()
    return Pruned(tuple(removed), tuple(in_use), sizes.total, drafts)


def _units(store: Store) -> Iterator[tuple[float, Path, Slot]]:
    for slot in store.slots():
        # Another prune may be at work.
        with suppress(FileNotFoundError):
            yield from ((_created(folder, slot), folder, slot) for folder in _superseded(slot))
            yield _created(slot.folder, slot), slot.folder, slot


def _superseded(slot: Slot) -> list[Path]:
    with suppress(TacticoptError):
        current = slot.pointer().generation
        return [folder for folder in slot.generations() if folder.name != current]
    return []


def _created(folder: Path, slot: Slot) -> float:
    """The creation time from the record, since copying a store resets its files' times."""
    with suppress(TacticoptError, ValueError):
        stamp = (
            slot.pointer().created if folder == slot.folder else Entry.read(folder).record.created
        )
        return datetime.fromisoformat(stamp).timestamp()
    return folder.stat().st_mtime


def _remove(folder: Path, created: float, slot: Slot, store: Store, policy: Policy) -> bool:
    try:
        with unless_busy(store, id_in(slot.folder.name), policy.dry_run):
            # Checked under the lock, since a search may have ended meanwhile.
            named = (
                [] if policy.includes_named else [*Names(store).in_use(), *Bundles(store).in_use()]
            )
            if any(folder in (generation, generation.parent) for generation in named):
                return False
            is_there = folder.exists() and folder in (slot.folder, *_superseded(slot))
            if not is_there or _created(folder, slot) != created:
                return False
            if not policy.dry_run:
                _discard(folder, store)
    except Timeout:
        return False
    return True


def _discard(folder: Path, store: Store) -> None:
    # Renamed first, so that no reader finds a half-deleted folder.
    with suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(store.root / f"{TRASH}{uuid.uuid4().hex}"), True)


def _sweep(store: Store, sizes: "_Sizes", dry_run: bool) -> Iterator[Removal]:
    """Delete what killed writers left, whatever the policy."""
    for path in leftovers(store, dry_run):
        # Another prune may be at work, and another user's draft may be beyond this one.
        with suppress(FileNotFoundError, PermissionError):
            size = _size(_files_in(path)) if path.is_dir() else path.lstat().st_size
            if not dry_run:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            for owner in path.parents:
                sizes.release(path, owner)
            yield Removal(path, size)


class _Sizes:
    """Disk usage by inode: a winner is hard-linked twice, and is freed only with both links."""

    def __init__(self, store: Store) -> None:
        owners = [*(slot.folder for slot in store.slots()), *Models(store).folders()]
        self._owned = {owner: _files_in(owner) for owner in owners}
        self.total = sum(map(_size, self._owned.values()))

    def release(self, folder: Path, owner: Path) -> int:
        before = self._owned.get(owner, {})
        after = {path: file for path, file in before.items() if not path.is_relative_to(folder)}
        self._owned[owner], freed = after, _size(before) - _size(after)
        self.total -= freed
        return freed


def _files_in(folder: Path) -> dict[Path, os.stat_result]:
    files = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            # A search may be at work there.
            with suppress(FileNotFoundError):
                files[path] = path.stat()
    return files


def _size(files: dict[Path, os.stat_result]) -> int:
    return sum({file.st_ino: file.st_size for file in files.values()}.values())
