"""Every writer of the store, stopped by a kill or a full disk at an exact moment of its work.

The engines are the fake back ends', built in the writer's own process.
"""

import json
import multiprocessing
import os
import shutil
import signal
from collections.abc import Callable
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import tacticopt
from tacticopt.cli.main import cli
from tacticopt.core.errors import MachineError, disk_errors
from tacticopt.core.records.serving import Goal
from tacticopt.store.archive import import_archive, write_archive
from tacticopt.store.archive_file import NamedBundle
from tacticopt.store.bundles import Bundle, Bundles, Part
from tacticopt.store.entry import read_plan
from tacticopt.store.form_timings import FormTimes, FormTimings
from tacticopt.store.models import Models
from tacticopt.store.names import Names
from tacticopt.store.pruning import Policy, prune
from tacticopt.store.store import Store
from tacticopt.workers import jobs
from tests import encoders
from tests.fakes.layered import LayeredBackend
from tests.faults import victim
from tests.faults.conftest import check_whole
from tests.nightly.conftest import Site
from tests.serving.plans import planned

GOALS = Goal(p99_ms=2.0), Goal(p99_ms=3.0)
TIMES = FormTimes("Conv", 1.0, {"windows:4": 0.5})
OPTIONS = 'inputs = "x.npy"', 'labels = "y.npy"', "refit = true"


def store_in(folder):
    return Store(folder / "store")


def serving(folder):
    (entry,) = Names(store_in(folder)).entries("a")
    return entry


def night(folder, *options, seed=0):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jobs, "time", jobs.time)
        site = Site(folder, patch)
        site.train("a", seed)
        site.configure(*OPTIONS, *options, trials="trials = 1")
        result = site.one(LayeredBackend(str(folder)), progress=victim.Witness(folder))
    if result.status == "failed":
        raise MachineError(result.detail)


def command(folder, *words):
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        cli.main([*map(str, words), "--store", str(folder / "store")], standalone_mode=False)


def exporting(name, *options):
    # Inside the store's folder, where moments are counted and the disk is filled.
    return lambda folder: command(
        folder, "export", "a", "-o", folder / "store/out" / name, *options
    )


def add_version(folder):
    entry = serving(folder)
    outcome = replace(entry.record.outcome, settings=entry.record.outcome.settings | {"version": 2})
    files = [entry.folder / name for name in entry.record.files]
    added = store_in(folder).slot(entry.key).add(replace(entry.record, outcome=outcome), files)
    Names(store_in(folder)).set("a", added)


def pack_and_forget(folder):
    entry = planned(serving(folder), goal=GOALS[0])
    write_archive([entry], {entry.folder: ["a"]}, folder / "engines.zip")
    empty_store(folder)


def empty_store(folder):
    shutil.rmtree(folder / "store")
    (folder / "store").mkdir()


def keep_model(folder):
    return Models(store_in(folder)).keep(
        "a", "f" * 64, lambda to: shutil.copy(folder / "a.onnx", to)
    )


def bundle_in(folder, key):
    entry = serving(folder)
    place = entry.folder.parent.name, entry.folder.name
    part = Part("Net", "", *place, "", ("x",), ((1, 16),), (), (), "")
    return Bundle("Net", key, {}, entry.record.target, entry.record.created, (part,))


def name_bundle(folder, key):
    bundles, bundle = Bundles(store_in(folder)), bundle_in(folder, key)
    bundles.add(bundle)
    bundles.set_name("net", bundle)


def has_bundle(key):
    return lambda folder: [each.key for each in Bundles(store_in(folder)).named("net")] == [key]


def name_two_bundles(folder):
    for key in ("old", "new"):
        name_bundle(folder, key)


def roll_bundle_back(folder):
    if has_bundle("new")(folder):
        command(folder, "rollback", "net")


def pack_bundle_and_forget(folder):
    named = [NamedBundle(bundle_in(folder, "new"), ("net",))]
    write_archive([serving(folder)], {}, folder / "engines.zip", bundles=named)
    empty_store(folder)


def form_timings(folder):
    return FormTimings(folder / "store", serving(folder).record.target)


def search_texts(folder):
    """Real engines for the processor, since the fake back ends neither pad nor pack."""
    words = [word for each in encoders.DIMS for word in ("--dim", each)]
    words += ["--inputs", folder / "calls", "--set", "buckets=on", "--set", "packing=on"]
    words += ["--backend", "cpu", "--trials", 1, "--name", "texts"]
    command(folder, "search", folder / "encoder.onnx", *words)


def write_texts(folder):
    encoders.write(folder)
    (folder / "calls").mkdir()
    for seed, sizes in enumerate([(6, 24), (8, 40), (3, 9)]):
        np.savez(folder / "calls" / f"{seed}.npz", **encoders.call(*sizes, seed=seed))


def packs_texts(folder):
    inputs = encoders.call()
    with tacticopt.load("texts", folder / "store", backend="cpu") as engine:
        wanted, outcome = encoders.answer(folder / "encoder.onnx", inputs), engine.record.outcome
        is_right = np.allclose(engine(inputs)["y"], wanted, atol=1e-4)
    return is_right and outcome.buckets and outcome.packing


def is_described(folder):
    about = json.loads((folder / "store/out/a.engine.json").read_bytes())
    return has_engine(about["engine"])(folder)


def has_engine(path):
    return lambda folder: any(
        file.read_bytes() == serving(folder).engine.read_bytes()
        for file in (folder / "store/out").glob(path)
    )


@dataclass(frozen=True)
class Writer:
    work: Callable
    is_done: Callable
    # Changes a copy of the first night's folder.
    prepare: Callable = lambda folder: None


WRITERS = {
    "dataset and references": Writer(
        night, lambda folder: "samples.npz" in serving(folder).record.files, empty_store
    ),
    "refit": Writer(
        lambda folder: night(folder, seed=1),
        lambda folder: serving(folder).record.winner.origin == "refit",
    ),
    "champion judged again": Writer(
        lambda folder: night(folder, "tolerance = 0.02", 'min_gain = "90%"'),
        lambda folder: "judged again" in serving(folder).record.notices[-1],
        add_version,
    ),
    "serving plan": Writer(
        lambda folder: planned(serving(folder), goal=GOALS[1]),
        lambda folder: read_plan(serving(folder).folder).goal == GOALS[1],
        lambda folder: planned(serving(folder), goal=GOALS[0]),
    ),
    "rollback": Writer(
        lambda folder: command(folder, "rollback", "a"),
        lambda folder: serving(folder).folder.name == "gen-0001",
        add_version,
    ),
    "import": Writer(
        lambda folder: import_archive(folder / "engines.zip", store_in(folder)),
        lambda folder: read_plan(serving(folder).folder).goal == GOALS[0],
        pack_and_forget,
    ),
    "plain export": Writer(exporting("a.engine"), is_described),
    "Triton export": Writer(exporting("models", "--format=triton"), has_engine("models/a/1/*")),
    "exported model": Writer(keep_model, lambda folder: Models(store_in(folder)).find("f" * 64)),
    "form timings": Writer(
        lambda folder: form_timings(folder).write("layer", TIMES),
        lambda folder: form_timings(folder).read("layer") == TIMES,
    ),
    "buckets and packing": Writer(search_texts, packs_texts, write_texts),
    "bundle": Writer(
        lambda folder: name_bundle(folder, "new"),
        has_bundle("new"),
        lambda folder: name_bundle(folder, "old"),
    ),
    "bundle's rollback": Writer(roll_bundle_back, has_bundle("old"), name_two_bundles),
    "bundle's import": Writer(
        lambda folder: import_archive(folder / "engines.zip", store_in(folder)),
        has_bundle("new"),
        pack_bundle_and_forget,
    ),
}


@contextmanager
def _errors_noted(folder):
    try:
        with disk_errors():
            yield
    except MachineError as error:
        (folder / "error").write_text(str(error))


def _fill(folder):
    with (folder / "store/filler").open("wb") as filler, suppress(OSError):
        os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(folder / "store").free)


def _suffer(name, folder, moment, fills):
    def work(folder):
        with _errors_noted(folder):
            WRITERS[name].work(folder)

    victim.work_until(work, folder, moment, _fill if fills else None)


def _run(*arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([victim.__name__, __name__])
    process = context.Process(target=_suffer, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def first_night(folder):
    folder.mkdir(exist_ok=True)
    np.save(folder / "x.npy", np.random.default_rng(0).random((12, 16), np.float32))
    np.save(folder / "y.npy", np.arange(12) % 2)
    night(folder)
    (folder / "finished").unlink()
    return folder


def rehearse(name, first, folder):
    """The folder before this writer begins, and the label of each of its moments."""
    WRITERS[name].prepare(before := shutil.copytree(first, folder / "before"))
    rehearsal = shutil.copytree(before, folder / "rehearsal")
    assert _run(name, rehearsal, None, False) == 0
    assert WRITERS[name].is_done(rehearsal), name
    return before, json.loads((rehearsal / "moments").read_text())


def stop_and_check(name, folder, moment, fills=False):
    """Stop the writer, and check that nothing is lost. Returns how many drafts `prune` removed.

    With `fills`, the store must lie on a small disk of its own.
    """
    store, writer = store_in(folder), WRITERS[name]
    generations = [each for slot in store.slots() for each in slot.generations()]
    was_named, was_planned = Names(store).all(), [read_plan(each) for each in generations]
    bundles = Bundles(store)
    was_bundled = bundles.names(), bundles.all()
    assert _run(name, folder, moment, fills) == (0 if fills else -signal.SIGKILL)
    if fills:
        (folder / "store/filler").unlink()
        assert not (folder / "error").exists() or "disk" in (folder / "error").read_text()

    check_whole(store)
    assert all(each.exists() for each in generations)
    assert set(was_named) <= set(Names(store).all())
    assert set(was_bundled[0]) <= set(bundles.names())
    assert was_bundled[1].items() <= bundles.all().items()
    assert all(bundles.entries(each) for named in bundles.names() for each in bundles.named(named))
    assert all(read_plan(each) for each, plan in zip(generations, was_planned, strict=True) if plan)
    if name == "rollback":
        assert store.slot(serving(folder).key).current() == serving(folder)
    drafts = prune(store, Policy()).drafts
    assert [p for p in store.root.rglob(".*") if ".locks" not in p.parts] == []

    if not (fills and not (folder / "error").exists()):
        writer.work(folder)
    check_whole(store)
    assert writer.is_done(folder)
    # No trial that the user was told of is built a second time.
    told = [json.loads(line)[0] for line in LayeredBackend(str(folder)).lines("finished")]
    assert len(told) == len(set(told))
    return len(drafts)


def on_disk_of_its_own(before, folder, disk):
    """A copy of `before` whose store lies on that disk."""
    shutil.rmtree(disk / "store", ignore_errors=True)
    shutil.copytree(before, folder)
    shutil.move(folder / "store", disk / "store")
    (folder / "store").symlink_to(disk / "store")
    return folder
