"""`tacticopt plan`, and its plan through show, export, import and rollback. All run in process."""

import json
import shlex
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tacticopt.cli.main import main
from tacticopt.core.records.serving import Advice
from tacticopt.core.records.tensors import ShapeRange
from tacticopt.store.entry import PLAN_FILE, Entry, read_plan
from tacticopt.store.names import Names
from tacticopt.store.store import Store
from tests.serving.plans import planned


@pytest.fixture
def run(tuned, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TACTICOPT_STORE", str(tuned.store.root))

    def run(*words, status=0):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, words)))
        out, err = capsys.readouterr()
        assert ended.value.code == status, out + err
        return SimpleNamespace(out=out, err=err, json="--json" in words and json.loads(out))

    return run


@pytest.fixture
def entry(tuned):
    return Entry.read(tuned.entry)


def test_a_real_plan_is_confirmed_stored_shown_and_exported(run, tmp_path, entry, monkeypatch):
    # However busy the machine, a queue that grows for a moment is no failure here.
    monkeypatch.setattr("tacticopt.serving.load_generator._GROWTH", 1e6)
    monkeypatch.setattr("tacticopt.serving.planner._HOPELESS", 1.0)
    run("export", "demo", "--format", "triton", "--output", "repository")
    done = run("plan", "demo", "--p99", "10min", "--budget", "0.5s", "--json")
    plan = done.json
    assert 0 < plan["p99_ms"] == plan["runs"][-1]["p99_ms"] <= 600_000
    assert (plan["requests"] >= 459, plan["shapes"]) == (True, {"x": [1, 16]})
    assert {"entry": plan["entry"], **run("show", "demo", "--json").json["plan"]} == plan
    entry.verify_all()
    assert "is out of date: demo now has another serving plan" in done.err
    run(*shlex.split(done.err.partition("Run: ")[2])[1:])
    config = (tmp_path / "repository/demo/config.pbtxt").read_text()
    assert f"max_batch_size: {plan['max_batch']}\n" in config
    assert f"count: {plan['contexts']} " in config
    assert f"microseconds: {round(1000 * plan['queue_delay_ms'])} " in config
    assert "out of date" not in run("show", "demo").err


def test_a_goal_that_nothing_meets_exits_1_and_keeps_the_old_plan(run, entry):
    old = read_plan(planned(entry).folder)
    failure = run("plan", "demo", "--p99", "0.01us", "--budget", "0.2s", "--json", status=1).json
    assert failure["best_p99_ms"] > 0.00001
    assert "The best p99 is" in failure["error"]
    assert "needs" in run("plan", "demo", "--rate", "5/s", "--max-memory", "100B", status=1).err
    assert read_plan(entry.folder) == old


@pytest.mark.parametrize(
    "words",
    [
        "",
        "--p99 10",
        "--p99 0ms",
        "--p99 soon",
        "--rate 0",
        "--rate nan",
        "--rate 1e99",
        "--p99 1ms --max-memory 0",
        "--p99 1ms --budget never",
        "--p99 1ms --plugin missing.so",
    ],
)
def test_a_bad_goal_is_refused_with_its_cure(run, words):
    assert run("plan", "demo", *words.split(), "--json", status=2).json["cure"]


def test_show_has_the_plan_the_devices_and_the_search_that_would_do_better(run, entry):
    advice = Advice("Too small.", {"x": ShapeRange((1, 16), (16, 16), (32, 16))})
    planned(entry, gpus=3, advice=advice)
    shown = run("show", "demo").out
    assert "5,000 requests/s at a p99 of 7.500 ms" in shown
    assert "3 machines like this one for 15,000 requests/s" in shown
    assert "--max-shapes x:32x16 --backend cpu --store store --name demo" in shown


def test_a_damaged_plan_costs_only_what_needs_it(run, entry, tmp_path):
    (planned(entry).folder / PLAN_FILE).write_text("{")
    assert "tacticopt plan" in run("show", "demo").err
    run("export", "demo", "--output", "plain")
    for words in (["--format", "triton", "--output", "repository"], ["--output", "all.zip"]):
        assert "tacticopt plan" in run("export", "demo", *words, status=3).err
    assert not (tmp_path / "repository").exists()


def test_a_write_that_dies_leaves_the_old_plan(entry, monkeypatch):
    old = read_plan(planned(entry).folder)
    monkeypatch.setattr("tacticopt.core.files.flush_to_disk", lambda path: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        planned(entry, contexts=7)
    assert read_plan(entry.folder) == old


def test_a_plan_travels_in_an_archive_and_replaces_no_newer_one(run, entry, tmp_path):
    def imported(**changes):
        planned(entry, **changes)
        run("export", "demo", "--output", "demo.zip", "--force")
        run("import", "demo.zip", "--store", "other")
        (copy,) = Names(Store(tmp_path / "other")).entries("demo")
        return read_plan(copy.folder)

    assert imported() == read_plan(entry.folder)
    assert imported(contexts=3, created="2027-01-01T00:00:00+00:00").contexts == 3
    assert imported(contexts=4).contexts == 3
    with zipfile.ZipFile("demo.zip") as whole, zipfile.ZipFile("bad.zip", "w") as bad:
        for name in whole.namelist():
            bad.writestr(name, b"{}" if name.endswith(PLAN_FILE) else whole.read(name))
    assert "damaged" in run("import", "bad.zip", "--store", "third", status=2).err


def test_a_rollback_names_the_exports_that_it_outdates(run, tuned, tmp_path):
    settings = {**tuned.record.outcome.settings, "spinning": False}
    tuned.add("demo", outcome=replace(tuned.record.outcome, settings=settings))
    for output in ("a b", "gone"):
        run("export", "demo", "--format", "triton", "--output", output)
    run("export", "demo", "--output", "demo.onnx")
    (tmp_path / "gone").rename(tmp_path / "elsewhere")
    (tuned.store.root / "exports" / "damaged.json").write_text("{")
    done = run("rollback", "demo", "--json")
    stale = done.json["stale_exports"]
    assert {each["path"] for each in stale} == {
        str(tmp_path / p) for p in ("a b/demo", "demo.onnx")
    }
    assert done.err.count("is out of date") == 2
    for each in stale:
        run(*shlex.split(each["command"])[1:])
    assert run("show", "demo", "--json").json["stale_exports"] == []
