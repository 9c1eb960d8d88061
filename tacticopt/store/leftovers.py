"""Locked scratch folders, and finding what killed writers left in the store and at its exports."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Literal, get_args

from filelock import Timeout

from tacticopt.core.files import PREFIX, is_abandoned, is_draft
from tacticopt.store.bundles import Bundles
from tacticopt.store.entry import id_in
from tacticopt.store.exports import EXPORTS_FOLDER, interrupted_exports
from tacticopt.store.form_timings import FORMS_FOLDER
from tacticopt.store.models import Models
from tacticopt.store.names import NAMES_FOLDER
from tacticopt.store.store import INCOMING, TRASH, Slot, Store

# In a work folder, what every run of a search writes anew: the generation, the input sets, the
# outputs, and the engine and graphs that were half written. Calibrations are used again.
_SCRATCH = ("generation", "reference-engine", "*.npz", "tmp*", "*/tmp*", "*/*.draft")

Purpose = Literal["import", "judging"]


def leftovers(store: Store, dry_run: bool) -> Iterator[Path]:
    """Yield each while holding the lock of its writer, so that the caller may delete it."""
    root = store.root
    yield from sorted(root.glob(f"{TRASH}*"))
    for folder in sorted(f for purpose in get_args(Purpose) for f in root.glob(f".{purpose}-*")):
        with suppress(Timeout), unless_busy(store, folder.name, dry_run):
            yield folder
    for slot in store.slots():
        # Another prune may remove the slot meanwhile.
        with suppress(Timeout, FileNotFoundError):
            if any(_of_slot(slot)):
                with unless_busy(store, id_in(slot.folder.name), dry_run):
                    yield from _of_slot(slot)
    folders = [root / EXPORTS_FOLDER, root / "reports", Models(store).root, Bundles(store).root]
    inner = (*root.glob(f"{NAMES_FOLDER}/*"), *root.glob(f"{FORMS_FOLDER}/*"))
    inner += tuple(Bundles(store).root.glob(f"{NAMES_FOLDER}/*"))
    for folder in (*folders, *sorted(inner)):
        yield from _abandoned_in(folder)
    for note, place in interrupted_exports(store):
        # The folder is the user's, so only names that are surely ours count.
        for folder in (place, place / "warmup") if place else ():
            yield from filter(is_draft, _abandoned_in(folder))
        yield note


def unless_busy(store: Store, lock: str, dry_run: bool) -> AbstractContextManager[object]:
    try:
        return store.lock(lock).acquire(timeout=0)
    except OSError as error:
        # A dry run may look at a store that it cannot write.
        if isinstance(error, Timeout) or not dry_run:
            raise
        return nullcontext()


def _of_slot(slot: Slot) -> Iterator[Path]:
    yield from sorted((*slot.folder.glob(INCOMING), *slot.folder.glob(f"{TRASH}*")))
    yield from sorted({path for pattern in _SCRATCH for path in slot.work.glob(pattern)})
    # A plan and a rollback are written without the key's lock.
    for folder in (slot.folder, *slot.generations(), slot.work):
        yield from _abandoned_in(folder)


def _abandoned_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob(f"{PREFIX}*")) if is_abandoned(path)]


@contextmanager
def scratch_folder(store: Store, purpose: Purpose) -> Iterator[Path]:
    """A new folder that is deleted afterwards. Those of killed processes are deleted first."""
    for folder in store.root.glob(f".{purpose}-*"):
        with suppress(Timeout), _clearing(store, folder):
            pass
    with _clearing(store, store.root / f".{purpose}-{uuid.uuid4().hex}") as folder:
        folder.mkdir()
        yield folder


@contextmanager
def _clearing(store: Store, folder: Path) -> Iterator[Path]:
    lock = store.lock(folder.name)
    lock.acquire(timeout=0)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink()
