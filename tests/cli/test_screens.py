"""What a person sees: the help, a search's progress, and Python's wording and result."""

import io
import pickle
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from rich.console import Console

import tacticopt
from tacticopt.cli.progress import PlainProgress
from tacticopt.cli.running import cli
from tacticopt.core.records.options import as_keywords
from tacticopt.core.records.record import Evidence, TaskFigure
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.report.summary import print_summary
from tacticopt.store.entry import Entry
from tacticopt.tuning.budget import Budget, Limits
from tests.report.records import full_record, trial


def help_of(*words):
    return CliRunner().invoke(cli, [*words, "--help"], terminal_width=78).output


def test_each_command_has_one_whole_line():
    lines = help_of().partition("Commands:\n")[2].splitlines()
    assert [line.split()[0] for line in lines] == sorted(cli.commands)
    assert all(re.search(r"\w\.$", line) for line in lines)


def test_ten_common_options_come_first_and_none_twice():
    said = help_of("search")
    common = said.partition("Common options:")[2].partition("\n\n")[0]
    flags = re.findall(r"^  (--[\w-]+)", said, re.MULTILINE)
    assert re.findall(r"^  (--[\w-]+)", common, re.MULTILINE) == flags[:10]
    assert len(set(flags)) == len(flags)
    assert max(map(len, said.splitlines())) <= 80


@pytest.mark.parametrize(
    ("said", "reworded"),
    [
        ("Add --backend cpu.", 'Add backend="cpu".'),
        ("Give real --inputs, or --gate iou.", 'Give real `inputs=`, or gates="iou".'),
        ("--gate and --precision fp16,int8: no", '`gates=` and precision="fp16,int8": no'),
        ("Use --dim a=1:2:3 --dim b=4 --force", 'Use dims=["a=1:2:3", "b=4"], force=True'),
        ("It's --tolerance 1.5e-01, isn't it?", "It's tolerance=1.5e-01, isn't it?"),
        ("(--no-cuda-graph) --tactic-sources=-A.", '(cuda_graph=False) tactic_sources="-A".'),
        ("--shapes 'a b:1x2' is --input-type fp16", 'shapes="a b:1x2" is input_types="fp16"'),
        ("--inputs gone does not exist.", 'inputs="gone" does not exist.'),
        ("Run: tacticopt search m.onnx --force", None),
        ("`tacticopt list --store x` and docker run --gpus all", None),
        ("Input 'a --force' of /tmp/--force in my --seed dir", None),
        ("pip install --force-reinstall", None),
    ],
)
def test_flags_become_keywords(said, reworded):
    assert as_keywords(said, given=["gone", Path("my --seed dir")]) == (reworded or said)


def test_the_errors_of_search_and_load_name_keywords(model, tmp_path):
    with pytest.raises(tacticopt.InputError, match=r'dims="n=3:2:1" is out of order') as raised:
        tacticopt.search(model("open_batch"), dims="n=3:2:1", backend="cpu", store=tmp_path)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    (file := tmp_path / "a --force").touch()
    with pytest.raises(tacticopt.InputError, match=r"(?s)a --force is a file.*`store=`"):
        tacticopt.load("m", store=file)


def test_dir_lists_the_public_names():
    assert {"search", "load", "compare"} <= set(dir(tacticopt))


def test_a_watched_search_shows_progress_and_its_result_is_the_closing_screen(
    model, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    result = tacticopt.search(model("open_batch"), backend="cpu", trials=2, store=tmp_path)
    out, err = capsys.readouterr()
    assert not out
    assert re.search(r"trial 0 +default +passed.* the defaults\n.*1 more trial, and a final", err)
    assert str(result) == repr(result) == repr(pickle.loads(pickle.dumps(result)))
    assert re.search(r"(?s)Winner.*Accuracy.*`inputs=`.*tacticopt\.load\(", repr(result))
    assert "--dim" not in repr(result)


def test_a_log_gets_a_line_now_and_then_and_no_bar():
    log, seconds = io.StringIO(), 0
    progress = PlainProgress(Console(file=log), clock=lambda: seconds)
    for done in range(1, 1001):
        progress.advance("Judging", done, 1000)
    assert not log.getvalue()
    for seconds in range(20):
        progress.advance("Judging", seconds + 1, 20)
    progress.stage("Building")
    for seconds in range(250):
        progress.building("Timing 3/9" if seconds > 100 else "", seconds)
    assert log.getvalue().splitlines() == [
        "  Judging: batch 16 of 20, 15s so far",
        "Building...",
        *(f"  Still building, {time} so far" for time in ("15s", "30s", "1m")),
        *(f"  Timing 3/9, {time} so far" for time in ("2m", "4m")),
    ]


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        (Limits(), "up to 12m more"),
        (Limits(budget_s=300, trials=50), "up to 5m more"),
        (Limits(trials=4), "about 3m for 3 more trials"),
    ],
)
def test_the_first_build_tells_how_long_the_search_will_take(limits, words):
    budget, first = Budget(limits, lambda: 0.0), replace(trial(0, 1.0), seconds=60.0)
    assert budget.forecast([replace(first, status="failed")]) is None
    assert words in budget.forecast([first])


def closing_screen(record, said=()):
    page = io.StringIO()
    print_summary(Console(file=page), Entry(Path("entry"), record), "tuned", "", said)
    return " ".join(page.getvalue().split())


@pytest.mark.parametrize(
    ("counts", "preprocess", "dtype", "words"),
    [
        ((1000, 200), "imagenet", "float32", "1,000 pictures of yours; calibrated on 200 others"),
        ((1000, 200), None, "float32", "1,000 samples of yours; calibrated on 200 others"),
        ((1000, 200), "hf:bert", "int64", "1,000 samples of yours; calibrated on 200 others"),
        ((0, 0), "imagenet", "float32", "125 input sets of yours; calibrated on 25 others"),
    ],
)
def test_inputs_are_counted_as_far_as_the_record_allows(counts, preprocess, dtype, words):
    record = full_record()
    evidence = Evidence("ORT", False, 125, 0, 25, samples=counts[0], calibration_samples=counts[1])
    request = replace(record.request, preprocess=preprocess)
    inputs = (TensorSpec("x", dtype, (1, 16)),)
    record = replace(record, model=replace(record.model, inputs=inputs))
    assert words in closing_screen(replace(record, evidence=evidence, request=request))


def test_the_closing_screen_has_the_held_out_figure_and_no_notice_twice():
    task = TaskFigure("top1", "top-1", 0.8, 0.79, -0.01, -0.02, 0, 1500, True, True)
    record = replace(full_record(), task=task, notices=("Early.", "Late."))
    said = closing_screen(record, said={"Early."})
    assert "79.00% after, -1.00 points (-2.00 to +0.00) on 1,500 held-out samples" in said
    assert str(record.accuracy) not in said
    assert ("Early." in said, "Late." in said) == (False, True)
