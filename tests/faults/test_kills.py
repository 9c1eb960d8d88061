"""SIGKILL at 50 seeded moments of searching, promoting and importing."""

import json
import multiprocessing
import random
import shutil
import signal
from functools import cache

import pytest

from tacticopt.store.archive import write_archive
from tacticopt.store.names import Names
from tacticopt.store.store import Store
from tacticopt.workers import jobs
from tests.fakes.noisy import NoisyBackend
from tests.faults import victim
from tests.faults.conftest import check_whole, is_running, wait_until
from tests.nightly.conftest import Site

KILLS = {"first_search": 14, "forced_search": 12, "night": 12, "importing": 12}


def run_victim(work, folder, fatal):
    # Forked from a server that has imported everything, which is most of what a search costs here.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([victim.__name__])
    process = context.Process(target=victim.work_until, args=(getattr(victim, work), folder, fatal))
    process.start()
    process.join()
    return process.exitcode


def set_the_scene(work, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jobs, "time", jobs.time)
        Site(folder, patch)
        if work == "first_search":
            return
        victim.first_search(folder)
        if work == "importing":
            old = shutil.copytree(folder / "store", folder / "old")
            victim.forced_search(folder)
            names = Names(Store(folder / "store"))
            write_archive(names.entries("a"), names.by_generation(), folder / "engines.zip")
            shutil.rmtree(folder / "store")
            old.rename(folder / "store")
        (folder / "finished").unlink()


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """A work's folder before it begins, and every moment of it."""

    @cache
    def prepare(work):
        before = tmp_path_factory.mktemp(work)
        set_the_scene(work, before)
        rehearsal = shutil.copytree(before, tmp_path_factory.mktemp(work) / "rehearsal")
        assert run_victim(work, rehearsal, None) == 0
        return before, json.loads((rehearsal / "moments").read_text())

    return prepare


def seeded_moments(work, moments):
    """Half come from just before and after the renames that publish, and half from anywhere."""
    chance, count = random.Random(work), KILLS[work]
    renames = [n for n, label in enumerate(moments) if label.startswith("os.rename")]
    near = sorted({n + step for n in renames for step in (0, 1)} - {len(moments)})
    chosen = near[-count // 2 :]
    rest = [n for n in range(len(moments)) if n not in chosen]
    return chosen + chance.sample(rest, count - len(chosen))


def kill_and_rerun(work, folder, fatal, moment):
    store, backend = Store(folder / "store"), NoisyBackend(str(folder))
    old = Names(store).entries("a")
    assert run_victim(work, folder, fatal) == -signal.SIGKILL
    children = json.loads((folder / "children").read_text())
    assert children or moment != "worker"
    wait_until(lambda: not any(map(is_running, children)))

    check_whole(store)
    assert len(Names(store).entries("a")) >= len(old)
    finished = [json.loads(line) for line in backend.lines("finished")]

    # As the message after an interrupt says: the same again, without --force.
    (victim.search if work == "forced_search" else getattr(victim, work))(folder)
    check_whole(store)
    (served,) = Names(store).entries("a")
    slot = store.slot(served.key)
    assert slot.current() == served
    assert not slot.is_unfinished
    assert not list(store.root.glob(".import-*"))
    kept = [[trial.number, trial.files] for trial in served.record.trials]
    assert [trial for trial in finished if trial not in kept] == []
    if finished or work != "forced_search":
        assert [served.record] != [entry.record for entry in old]


@pytest.mark.parametrize(
    ("work", "number"),
    [
        pytest.param(
            work, number, marks=[pytest.mark.xdist_group(work), *[pytest.mark.slow] * (number % 2)]
        )
        for work, count in KILLS.items()
        for number in range(count)
    ],
)
def test_a_kill_loses_nothing(work, number, scene, noisy, tmp_path):
    before, moments = scene(work)
    assert work == "importing" or "worker" in moments
    fatal = seeded_moments(work, moments)[number]
    print("killed before:", moments[fatal])
    kill_and_rerun(work, shutil.copytree(before, tmp_path / "site"), fatal, moments[fatal])
