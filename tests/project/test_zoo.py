"""The zoo's models, its table, and a whole run of it on the CPU."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from benchmarks.common.results import TORCH, WINNER, Result, table
from benchmarks.programs.zoo import slowest_first
from benchmarks.zoo import MODELS, select
from tacticopt.core.records.timing import Estimate
from tests.conftest import ROOT

posix_only = pytest.mark.skipif(os.name != "posix", reason="The zoo ends process groups.")


def names(models):
    return [each.name for each in models]


def measured(name, group, expert, **more):
    ratios = {"expert": Estimate(expert, expert, expert)}
    latencies = {WINNER: Estimate(0.5, 0.5, 0.5)}
    return Result(name, group, latencies_ms=latencies, ratios=ratios, is_raced=True, **more)


def run(*words):
    command = [sys.executable, "-m", "benchmarks", *map(str, words)]
    environment = {**os.environ, "PYTHONUTF8": "1"}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, encoding="utf-8")


def prepare(folder, name, text="output = Relu(input)"):
    """A small graph in the place of a model whose input has this shape."""
    (folder / name / "inputs").mkdir(parents=True)
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    ends = "g (float[2,160000] input) => (float[2,160000] output)"
    onnx.save(
        onnx.parser.parse_model(f"{header} {ends} {{ {text} }}"), folder / name / "model.onnx"
    )
    np.savez(folder / name / "inputs/0.npz", input=np.ones((2, 160000), np.float32))


def test_the_draw_stays_as_it_was_made():
    assert len(select(["wide"])) == 16
    assert names(select(["aside"])) == [
        *("shufflenet_v2_x1_0", "regnety_016", "swin_tiny_patch4_window7_224", "levit_256"),
        *("segformer_b0", "speecht5_hifigan", "r2plus1d_18", "encodec"),
    ]


def test_names_and_groups_select_each_model_once():
    chosen = names(select(["piper", "newcomers"]))
    assert chosen[0] == "piper"
    assert sorted(chosen) == sorted(n for n, each in MODELS.items() if each.group == "newcomers")
    with pytest.raises(ValueError, match="The groups are zoo"):
        select(["pipe"])


def test_convolutions_go_early_and_a_follower_last(tmp_path):
    prepare(tmp_path, "s3d", "output = Conv(input, input)")
    ordered = slowest_first(select(["hubert", "vit", "s3d", "wav2vec2"]), tmp_path)
    assert names(ordered) == ["wav2vec2", "s3d", "vit", "hubert"]


def test_each_group_has_its_own_mean_in_which_an_inaccurate_expert_counts():
    text = table(
        [
            measured("a", "wide", 1.0),
            measured("b", "aside", 3.0),
            measured("c", "wide", 4.0, is_expert_accurate=False),
            Result("d", "aside", "Stopped."),
        ]
    )
    assert TORCH in text
    assert "| c | 0.5 |  | 4.00x (4.00 to 4.00)\\* |" in text
    assert "| **wide: geometric mean** |  |  | 2.000x |" in text
    assert "| **wide: minimum** |  |  | 1.000x |" in text
    assert "| **aside: geometric mean** |  |  | 3.000x (1 of 2) |" in text
    assert "- d: Stopped." in text


@posix_only
def test_a_model_that_fails_costs_no_other_its_result(tmp_path):
    prepare(tmp_path, "hubert")
    prepare(tmp_path, "wav2vec2_conformer")
    (tmp_path / "wav2vec2_conformer/model.onnx").write_text("no model")
    models = ["hubert", "wav2vec2_conformer", "wav2vec2"]
    ended = run("zoo", tmp_path, *models, "--jobs=2", "--backend=cpu", "--trials=1", "--seed", 7)
    good, broken, absent = (Result.read(tmp_path / "results" / name) for name in models)
    assert (ended.returncode, good.failure, absent.failure) == (1, "", "Not prepared.")
    assert (good.is_raced, good.builds_until_winner, good.builds) == (True, 1, 1)
    assert good.ratios["default"].low <= good.ratios["default"].value
    assert "model.onnx" in broken.failure
    assert '"seed": 7' in (tmp_path / "results/hubert/record.json").read_text("utf-8")
    alone = run("zoo", tmp_path / "results", "--table").stdout
    assert "| hubert |" in alone
    assert set(alone.splitlines()) <= set(ended.stdout.splitlines())


@posix_only
@pytest.mark.parametrize(
    ("limit", "failure"), [("--timeout=1e-6", "Stopped after"), ("--deadline=0", "Not started")]
)
def test_a_model_out_of_time_keeps_no_earlier_figure(tmp_path, limit, failure):
    prepare(tmp_path, "hubert")
    (earlier := tmp_path / "results/hubert").mkdir(parents=True)
    measured("hubert", None, 2.0).write(earlier)
    assert run("zoo", tmp_path, "hubert", "--backend=cpu", limit).returncode == 1
    assert Result.read(earlier).failure.startswith(failure)
    assert not Result.read(earlier).ratios
