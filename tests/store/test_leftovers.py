"""What `prune` takes for a draft. tests/faults has the drafts of real kills."""

import os
import subprocess
import sys

import pytest

from tacticopt.core import files
from tacticopt.store.entry import Entry
from tacticopt.store.exports import exporting_to
from tacticopt.store.leftovers import scratch_folder
from tacticopt.store.pruning import Policy, prune


def swept(store, **policy):
    return {each.path for each in prune(store, Policy(**policy)).drafts}


def written(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(100))
    return path


@pytest.fixture
def as_dead_writer(monkeypatch):
    """Returns a context in which drafts carry the id of a process that has ended."""
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as process:
        pass

    def call(function, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda: process.pid)
            return function(*arguments)

    return call


def test_a_dead_writers_drafts_go_and_a_live_ones_stay(tuned, as_dead_writer, command):
    store, slot = tuned.store, tuned.entry.parent
    folders = [store.root / name for name in ("names/demo", "exports", "reports", "models")]
    folders += [slot, tuned.entry]
    live = [written(files.draft_in(folder)) for folder in folders]
    size = prune(store, Policy()).size_bytes
    dead = {written(as_dead_writer(files.draft_in, folder)) for folder in folders}
    dead.add(written(slot / f".draft-{'0' * 32}"))
    for folder in (slot / ".incoming", slot / ".trash-1", store.root / ".import-1"):
        dead.add(written(folder / "model.engine").parent)
    planned = prune(store, Policy(dry_run=True))
    assert ({each.path for each in planned.drafts}, planned.size_bytes) == (dead, size)
    said = command("prune", "--older-than", "99w", "--store", "store").stdout
    assert "Removed 10 drafts of killed writers (1000 B)" in said
    assert [path for path in (*live, *dead) if path.exists()] == live
    Entry.read(tuned.entry).verify_all()


def test_what_is_written_under_a_lock_stays_while_the_lock_is_held(tuned):
    work = tuned.entry.parent / "work"
    inputs, calibration = written(work / "all.npz"), written(work / "calibration.json")
    with scratch_folder(tuned.store, "import"), tuned.store.lock(Entry.read(tuned.entry).key.id):
        assert swept(tuned.store) == set()
    assert swept(tuned.store) == {inputs}
    assert calibration.exists()


def test_another_machines_draft_goes_after_a_day_without_a_write(tuned, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files.platform, "node", lambda: "elsewhere")
        draft = written(files.draft_in(tuned.entry))
    assert swept(tuned.store) == set()
    os.utime(draft, (0, 0))
    assert swept(tuned.store) == {draft}


def test_at_an_exports_place_only_drafts_go(tuned, tmp_path, as_dead_writer):
    place = tmp_path / "out"
    own = written(place / ".draft-of-my-thesis")
    draft = written(as_dead_writer(files.draft_in, place))
    assert swept(tuned.store) == set()
    never_ended = exporting_to(tuned.store, place)
    as_dead_writer(never_ended.__enter__)
    assert draft in swept(tuned.store)
    assert (list(place.iterdir()), swept(tuned.store)) == ([own], set())
