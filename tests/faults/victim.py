"""Work on a store, and a way to be killed at an exact moment of it.

A moment lies before each change to the store's files, each array that is saved, each statement that
changes the study, and each wait for a worker.
Counting them makes a kill repeatable on a machine of any speed.
"""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import sqlalchemy

import tacticopt.tuning.loop  # noqa: F401, so that each victim is forked with it imported
from tacticopt.core.arrays import saved_sets
from tacticopt.core.records.progress import Progress
from tacticopt.request.resolve import Options
from tacticopt.store.archive import import_archive
from tacticopt.store.store import Store
from tacticopt.tuning.budget import Budget, Limits
from tacticopt.tuning.lifecycle import Search, Task
from tacticopt.workers.executors import DevicePool, LocalExecutor
from tacticopt.workers.processes import WorkerProcess
from tests.fakes.inline import inline_pools
from tests.fakes.noisy import NoisyBackend
from tests.nightly.conftest import Site

_CHANGES = {"os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir"}


class Witness(Progress):
    """Writes down each trial that the user was told of."""

    def __init__(self, folder):
        self.backend = NoisyBackend(str(folder))

    def notice(self, message):
        """Hundreds of victims would say the same."""

    def trial(self, trial):
        self.backend.note("finished", json.dumps([trial.number, trial.files]))


def pools_of(backends, patch):
    """Real workers for a process that will be killed. A rerun of its work needs none."""
    pools = inline_pools(backends, patch)
    is_victim = multiprocessing.parent_process() is not None
    return [DevicePool(list(map(LocalExecutor, backends)))] if is_victim else pools


def search(folder, trials=3, **options):
    backend, store = NoisyBackend(str(folder)), Store(folder / "store")
    with pytest.MonkeyPatch.context() as patch:
        (pool,), budget = pools_of([backend], patch), Budget(Limits(trials=trials), backend.now)
        task = Task.of(folder / "a.onnx", Options(), pool, store)
        return Search(task, pool, store, budget, Witness(folder), **options).run()


def first_search(folder):
    return search(folder, name="a")


def forced_search(folder):
    return search(folder, force=True)


def night(folder):
    with pytest.MonkeyPatch.context() as patch:
        site = Site(folder, patch, pools_of)
        site.train("a", seed=1)
        return site.one(NoisyBackend(str(folder)), progress=Witness(folder))


def importing(folder):
    return import_archive(folder / "engines.zip", Store(folder / "store"))


def work_until(work, folder, fatal, instead=None):
    """Die at the moment of that number. With None, finish and write down every moment.

    `instead` is called with the folder in the place of dying, and the work goes on.
    """
    os.environ["TACTICOPT_LOCK_DIR"] = str(folder / "locks")
    moments, store, linked = [], str(folder / "store"), str((folder / "store").resolve())

    def moment(label):
        moments.append(label)
        if len(moments) - 1 == fatal and instead:
            instead(folder)
        elif len(moments) - 1 == fatal:
            children = [child.pid for child in psutil.Process().children(recursive=True)]
            Path(folder, "children").write_text(json.dumps(children))
            os.kill(os.getpid(), signal.SIGKILL)

    def on_audit(event, arguments):
        if event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            # Only rmtree, of all that changes the store, names files relative to their folder.
            path = str(arguments[0]).replace(linked, store)
            if path.startswith(store) or (event == "os.remove" and os.sep not in path):
                moment(f"{event} {path.removeprefix(store)}")

    def on_statement(connection, cursor, statement, *rest):
        if not statement.lstrip().startswith(("SELECT", "PRAGMA")):
            moment(f"study {' '.join(statement.split()[:3])}")

    write = saved_sets._write
    saved_sets._write = lambda *arguments: moment("array") or write(*arguments)
    receive = WorkerProcess._receive
    WorkerProcess._receive = lambda *arguments: moment("worker") or receive(*arguments)
    sqlalchemy.event.listen(sqlalchemy.Engine, "after_cursor_execute", on_statement)
    sys.addaudithook(on_audit)
    work(folder)
    Path(folder, "moments").write_text(json.dumps(moments))
