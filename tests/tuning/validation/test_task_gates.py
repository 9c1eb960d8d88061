"""Searches under a task metric: which samples judge what, and what the result says."""

import json
import tracemalloc

import numpy as np
import pytest

from tacticopt import NoAccurateEngineError
from tacticopt.reference import process
from tacticopt.report.html.page import render
from tacticopt.report.html.subjects import ReportSubject
from tacticopt.store.entry import Entry
from tests.data.pictures.files import class_folders, classifier
from tests.fakes.noisy import NoisySession
from tests.searching import Recorder

TOP1 = {"preprocess": "unit", "gates": "top1"}


@pytest.fixture
def job(tmp_path):
    folder = class_folders(tmp_path / "val", (60, 60, 60), mislabelled=12)
    return {"path": classifier(tmp_path), "inputs": folder, "trials": 2, **TOP1}


@pytest.fixture
def fp16(monkeypatch):
    """Lets a test spoil the FP16 engines' answers, and notes the samples that each engine ran."""

    class Engines:
        def __init__(self):
            self.seen = {"fp16": [], "tf32": []}
            self.spoils = lambda sample: False

    engines, run = Engines(), NoisySession.run

    def spoiled(session, inputs):
        precision, logits = session.plan["precision"], run(session, inputs)["logits"]
        samples = [tuple(np.rint(255 * picture[:, 0, 0])) for picture in inputs["x"]]
        engines.seen[precision] += samples
        is_spoiled = [[precision == "fp16" and engines.spoils(each)] for each in samples]
        return {"logits": np.where(is_spoiled, np.roll(logits, 1, axis=1), logits)}

    monkeypatch.setattr(NoisySession, "run", spoiled)
    return engines


def test_the_winners_figure_comes_from_samples_that_no_other_engine_saw(
    search, noisy, job, fp16, monkeypatch
):
    # They would count among the samples that the winner has seen.
    monkeypatch.setattr("tacticopt.tuning.evaluator.winners_stand_ins", lambda *_: [])
    record = search(noisy(), **job).record
    held_out = set(fp16.seen["fp16"]) - set(fp16.seen["tf32"])
    assert len(set(fp16.seen["fp16"])) == 180
    assert record.task.samples == len(held_out) == 180 - record.accuracy.task.samples > 80
    assert record.task.is_held_out
    assert 0.85 < record.task.reference == record.task.candidate < 1
    assert record.task.low < -0.01 < 0 < record.task.high
    assert any("too few samples" in notice for notice in record.notices)


def test_a_clearly_bad_candidate_is_dropped_after_a_few_batches(search, noisy, job, fp16):
    fp16.spoils = lambda sample: True
    record = search(noisy(), **job).record
    assert record.trials[0].accuracy.dropped_after == 4
    assert len(set(fp16.seen["fp16"])) <= 32
    assert record.winner.settings["precision"] == "tf32"


def test_a_winner_that_fails_on_the_held_out_samples_is_not_stored(search, noisy, job, fp16):
    search(noisy(), **job)
    chosen_on = set(fp16.seen["tf32"])
    fp16.spoils = lambda sample: sample not in chosen_on
    record = search(noisy(), force=True, **job).record
    assert (record.trials[0].status, record.winner.settings["precision"]) == ("rejected", "tf32")
    assert any("ruled out 1 engine" in notice for notice in record.notices)
    resumed = search(noisy(), **job | {"trials": 3}).record
    assert resumed.trials[0].status == "rejected"


def test_the_report_plots_accuracy_and_lists_the_changed_samples(search, noisy, job, fp16):
    fp16.spoils = lambda sample: sample[2] == 180 and sample[0] < 24
    result = search(noisy(), tolerance="20%", **job)
    changed = result.record.task.changed
    assert changed
    assert {sample.change for sample in changed} == {"class 2 became 0; the label is 2"}
    page = render(ReportSubject("demo", Entry(result.entry, result.record), [], {}))
    assert "top-1 accuracy (%)" in page
    assert all(sample.name in page for sample in changed)


def test_the_reference_is_computed_once(search, noisy, job, monkeypatch, tmp_path):
    runs, run = [], process._run
    monkeypatch.setattr(process, "_run", lambda *arguments: runs.append(1) or run(*arguments))
    with pytest.raises(KeyboardInterrupt):
        search(noisy(), progress=Recorder(interrupt_after=1), **job)
    once = len(runs)
    for changes in ({}, {"trials": 3}, {"tolerance": "2%"}):
        assert search(noisy(), **job | changes).status == "tuned"
    assert len(runs) == once == 45
    for file in tmp_path.glob("store/*/references/*"):
        file.write_bytes(b"damaged")
    assert search(noisy(), **job | {"trials": 4}).record.task.candidate > 0.85
    assert len(runs) == 2 * once


def test_when_nothing_passes_the_error_names_the_nearest_and_a_gate(search, noisy, tmp_path):
    backend = noisy(errors={"fp16": 0.3, "tf32": 0.2, "fp32": 0.1})
    with pytest.raises(
        NoAccurateEngineError, match=r"(?s)nearest was trial \d+ .precision=fp32.*top1"
    ):
        search(backend, trials=4, path=classifier(tmp_path))


def test_a_generator_is_read_once_and_its_search_is_cached(search, noisy, tmp_path):
    def batches():
        for kind in range(12):
            yield np.full((4, 3, 8, 8), kind, "f") * np.eye(3, dtype="f")[0, :, None, None], [0] * 4

    def gate(limit):
        return lambda reference, candidate, labels: limit

    job = {"path": classifier(tmp_path), "trials": 1}
    statuses = [
        search(noisy(), inputs=batches(), gates=gate(limit), **job).status for limit in (0, 0, 1e-3)
    ]
    assert statuses == ["tuned", "cached", "tuned"]


@pytest.mark.slow
def test_ten_times_the_pictures_take_no_more_memory(search, noisy, tmp_path):
    peaks = []
    for count in (4, 20, 200):
        folder = class_folders(tmp_path / str(count), [count] * 3)
        tracemalloc.start()
        try:
            search(noisy(), trials=1, path=classifier(tmp_path, side=128), inputs=folder, **TOP1)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    # As bytes, the last folder is 28 MiB. Python's own tables may grow by a few.
    assert peaks[2] < peaks[1] + (12 << 20)


GATES = "def same(reference, candidate, labels):\n    return 1.0, 1.0\n"


@pytest.mark.slow
def test_the_commands_take_pictures_labels_and_gates(tacticopt, tmp_path):
    (project := tmp_path / "project").mkdir()
    class_folders(project / "val", (50, 50, 50), mislabelled=5)
    model = classifier(project)
    words = ["search", model, "--backend", "cpu", "--trials", 1, "--inputs", "project/val"]
    assert "imagenet" in tacticopt(*words, status=2).stderr
    words += ["--preprocess", "unit", "--gate", "top1", "--name", "colours"]
    first = tacticopt(*words, "--tolerance", "1%", "--json")
    assert first.json["task"].keys() >= {
        "metric",
        "reference",
        "candidate",
        "low",
        "high",
        "samples",
    }
    assert "Building the default baseline" in first.stderr
    again = tacticopt(*words, "--tolerance", "0.01").stdout
    assert "Cached" in again
    assert "top-1 accuracy" in again

    assert tacticopt("verify", "colours", "--max-slowdown", "100000%", "--json").json["task"]
    words = ["verify", "colours", "--inputs", "project/val", "--max-slowdown", "100000%", "--json"]
    task = tacticopt(*words, "--tolerance", "2%").json["task"]
    assert (task["samples"], task["reference"]) == (150, pytest.approx(145 / 150))

    labels = {file.name: int(file.name[0]) for file in project.glob("val/*/*")}
    (project / "labels.json").write_text(json.dumps(labels))
    tacticopt(*words, "--labels", "project/labels.json", "--gate", "top5", status=2)
    assert tacticopt(*words, "--labels", "project/labels.json").json["task"] == task
    (project / "t.toml").write_text(
        f'[[models]]\npath = "{model.name}"\nbackend = "cpu"\ntrials = 1\ninputs = "val"\n'
        'preprocess = "unit"\nlabels = "labels.json"\ngate = "own_gates:same"\ntolerance = "1%"\n'
    )
    reasons = []
    for code in (GATES, GATES, GATES.replace("1.0, 1.0", "0.75, 0.75")):
        (project / "own_gates.py").write_text(code)
        reasons.append(tacticopt("rebuild", "project/t.toml", "--json").json["models"][0]["reason"])
    assert reasons == ["new model", "unchanged", "new options"]
