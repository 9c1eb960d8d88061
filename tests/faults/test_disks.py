"""Real full and read-only disks, mounted where only the test's own process sees them."""

import os
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import onnx
import pytest

import tacticopt
from tacticopt.core.errors import disk_errors
from tacticopt.store.archive import import_archive, write_archive
from tacticopt.store.entry import Entry
from tacticopt.store.store import Store
from tests import cases
from tests.faults.conftest import check_whole
from tests.searching import Recorder


def leave_free(disk, size):
    with (disk / "filler").open("wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(disk).free - size)


def fill_during_searches(folder):
    disk, path = folder / "disk", folder / "wide.onnx"
    weights = [cases.weight(np.random.default_rng(0), "w", (16, 1 << 14))]
    tensors = [cases.value("x", [1, 16])], [cases.value("y", [1, 1 << 14])]
    onnx.save(cases.model([cases.node("MatMul", ["x", "w"], "y")], *tensors, weights), path)
    search = partial(tacticopt.search, path, store=disk / "store", backend="cpu", trials=2)

    class Filler(Recorder):
        def stage(self, message, spent_s=0.0, budget_s=None):
            if message.startswith(self.when) and not (disk / "filler").exists():
                leave_free(disk, self.free)

    progress = Filler()
    # No room for the inputs, for the study, for an engine of 1 MiB, and for the record.
    for progress.when, progress.free in (
        ("Checking", 0),
        ("Checking", 32 << 10),
        ("Building", 512 << 10),
        ("Confirming", 64 << 10),
    ):
        with pytest.raises(tacticopt.MachineError, match=r"No space left|disk is full"):
            search(progress=progress)
        check_whole(Store(disk / "store"))
        (disk / "filler").unlink()
    result = search()
    assert [trial.status for trial in progress.trials] == ["passed"] * 2
    assert list(result.record.trials) == progress.trials

    write_archive([Entry.read(result.entry)], {}, folder / "engines.zip")
    leave_free(disk, 512 << 10)
    with pytest.raises(tacticopt.MachineError, match="Free some space"), disk_errors():
        import_archive(folder / "engines.zip", Store(disk / "other"))
    assert [path.name for path in (disk / "other").iterdir()] == [".locks"]


def test_a_full_disk_is_named_and_costs_no_trial(after_mounting):
    after_mounting("mkdir disk && mount -t tmpfs -o size=16m disk disk", fill_during_searches)


def use_read_only(folder, model):
    store = folder / "store"
    with tacticopt.load("demo", store) as engine:
        assert engine({"x": np.ones((2, 16))})["y"].shape == (2, 16)
    search = partial(tacticopt.search, model, store=store, backend="cpu", dims=["batch=1:4:8"])
    assert search(name="demo").status == "cached"
    for options in ({"force": True}, {"name": "other"}, {"tolerance": 0.5}):
        with pytest.raises(tacticopt.MachineError, match=r"(?s)Read-only file system.*`store=`"):
            search(**options)
    for words in (["list"], ["path", "demo"], ["prune", "--max-size", "1B", "--dry-run"]):
        subprocess.run([sys.executable, "-m", "tacticopt", *words, "--store", store], check=True)


def test_a_read_only_store_serves_and_refuses_changes(after_mounting, tuned):
    mounts = "mount --bind store store && mount -o remount,bind,ro store"
    after_mounting(mounts, use_read_only, tuned.model)
