"""`bench`, `profile`, `verify` and `doctor` on the CPU back end. Nothing here asserts a speed."""

import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

from tacticopt.core.records.timing import Lane
from tests.conftest import ROOT, run_python

STORE = ("--store", "store")
CPU = ("--backend", "cpu")
ANY_SPEED = ("--max-slowdown", "1000000%")


@pytest.fixture
def classifier(tmp_path):
    run_python(ROOT / "examples/make_model.py", tmp_path / "classifier.onnx")
    return "classifier.onnx"


def test_bench_reports_what_its_samples_hold(tacticopt, tuned, tmp_path):
    words = ("bench", "demo", *STORE, "--duration", "0.3s", "--dim", "batch=8")
    (engine,) = tacticopt(*words, "--samples", "all.csv", "--json").json["engines"]
    with (tmp_path / "all.csv").open() as file:
        rows = list(csv.DictReader(file))
    watched = [float(row["device_ms"]) for row in rows if row["phase"] == "watch"]
    assert (engine["samples"], engine["shapes"]) == (len(watched), {"x": [8, 16]})
    assert engine["timed_at"] == "--shapes x:8x16"
    expected = [min(watched), *np.percentile(watched, (50, 90, 99)), np.mean(watched)]
    names = ("min_ms", "median_ms", "p90_ms", "p99_ms", "mean_ms")
    assert [engine[name] for name in names] == pytest.approx(expected, abs=1e-5)
    assert len({row["load"] for row in rows if row["phase"] == "race"}) == 8


@pytest.mark.slow
def test_a_race_gives_the_verdict_for_b_against_a(tacticopt, tuned, classifier):
    # The classifier has some ten thousand times the arithmetic, which no noise makes up for.
    assert (
        tacticopt("bench", classifier, "demo", *STORE, *CPU, "--json").json["verdict"] == "faster"
    )
    done = tacticopt("bench", "demo", classifier, *STORE, *CPU, "--flush-l2", "--interval", "2ms")
    for words in ("slower: B is slower than A", "flushed L2", "every 2 ms", "min-of-averages"):
        assert words in done.stdout


@pytest.mark.parametrize(
    ("words", "status", "expected"),
    [
        (("bench", "dem"), 1, "Did you mean 'demo'"),
        (("bench", "demo", "--shapes", "x:99x16"), 2, "1x16 to 8x16"),
        (("profile", "demo", "--dim", "batch=9"), 2, "shape options: --dim batch=1:4:9"),
        (("bench", "demo", "--interval", "33"), 2, "33ms"),
        (("bench", "demo", "--samples", "no/folder.csv"), 2, "folder that exists"),
        (("bench", "plain.engine", *CPU), 2, "not an .onnx file"),
        (("verify", "demo", "--max-slowdown", "5"), 2, "5%"),
        (("verify", "demo", "--locate", "--model", "plain.engine"), 2, "not the model"),
        (("profile", "demo", "--extract", "store"), 2, "not empty"),
        (("profile", "demo", "--extract", "new", "--stretch", "y_nod"), 2, "'y_node'"),
        (("profile", "demo", "--stretch", "wrong"), 2, "--extract"),
        (("doctor", "--compare", "plain.engine"), 2, "not a saved state"),
    ],
)
def test_mistakes_are_named(tacticopt, tuned, tmp_path, words, status, expected):
    (tmp_path / "plain.engine").write_bytes(b"ftrt" + bytes(100))
    assert expected in tacticopt(*words, *STORE, status=status).stderr


def test_profile_maps_layers_to_nodes_and_extracts_a_model_that_runs(
    tacticopt, classifier, tmp_path
):
    found = tacticopt("profile", classifier, *CPU, "--extract", "slow", "--json").json
    layers = found["engines"][0]["layers"]
    convolutions = {f"{kind}{stage}" for kind in ("down", "mix") for stage in (1, 2, 3)}
    assert convolutions <= {node for layer in layers for node in layer["nodes"]}
    assert sum(layer["share"] for layer in layers) == pytest.approx(1)
    assert {layer["precision"] for layer in layers} == {"fp32"}

    mapped = [layer for layer in layers if layer["nodes"]]
    assert found["excerpt"]["nodes"] == max(mapped, key=lambda layer: layer["ms"])["nodes"]
    session = onnxruntime.InferenceSession(str(tmp_path / "slow/model.onnx"))
    reference = dict(np.load(tmp_path / "slow/reference.npz"))
    outputs = session.run(list(reference), dict(np.load(tmp_path / "slow/inputs.npz")))
    np.testing.assert_allclose(outputs[0], next(iter(reference.values())), atol=1e-4)


@pytest.mark.slow
def test_profile_compares_two_engines_node_by_node(tacticopt, classifier, tmp_path):
    words = ("search", classifier, "--set", "graph_optimization=none", "--trials", 1, *CPU)
    unfused = tacticopt(*words, "--json").json["entry"]
    shutil.copy(tmp_path / classifier, tmp_path / "copy.onnx")
    comparison = tacticopt("profile", unfused, "copy.onnx", "--store", "none", *CPU, "--json").json
    pair = next(pair for pair in comparison["comparison"] if "down2" in pair["nodes"])
    assert (pair["a_layers"], len(pair["b_layers"])) == (["down2", "relu2"], 1)
    assert pair["changes"] == ["fusion"]
    assert (
        "fusion"
        in tacticopt("profile", unfused, "copy.onnx", "--store", "none", *CPU, "--top", 99).stdout
    )


def test_verify_passes_a_sound_entry_without_its_model(tacticopt, tuned):
    tuned.add("demo", model_path="/gone.onnx")
    found = tacticopt("verify", "demo", *STORE, *ANY_SPEED, "--json").json
    assert (found["ok"], found["differences"], found["findings"]) == (True, [], [])
    assert "--model" in tacticopt("verify", "demo", *STORE, "--locate", status=2).stderr
    done = tacticopt("verify", "demo", *STORE, *ANY_SPEED, "--locate", "--model", tuned.model)
    assert "no tensor departs" in done.stdout


def test_verify_exits_with_one_and_lists_what_changed(tacticopt, tuned):
    record, outcome = tuned.record, tuned.record.outcome
    quick = {outcome.lane: Lane((), (1e-9, 1.01e-9, 0.99e-9))}
    once_quicker = replace(outcome, confirmation=replace(outcome.confirmation, lanes=quick))
    environment = {**record.environment, "usable_cores": 999}
    tuned.add("demo", outcome=once_quicker, environment=environment)
    found = tacticopt("verify", "demo", *STORE, "--json", status=1).json
    assert found["regressions"] == ["latency"]
    assert [(d["name"], d["before"]) for d in found["differences"]] == [("usable_cores", 999)]
    assert "usable_cores went from 999" in found["findings"][0]["evidence"]
    assert "Regression in latency" in tacticopt("verify", "demo", *STORE, status=1).stdout


def test_doctor_saves_and_compares_states(tacticopt, tmp_path):
    assert "onnxruntime" in tacticopt("doctor", *CPU, "--save", "here.json").stdout
    saved = json.loads((tmp_path / "here.json").read_text())
    assert saved["state"]["onnxruntime"] == onnxruntime.__version__
    saved["state"] |= {"numpy": "1.0", "power_limit_w": 70}
    (tmp_path / "there.json").write_text(json.dumps(saved), encoding="utf-16")
    found = tacticopt("doctor", "--compare", "here.json", "there.json", "--json").json
    assert [change["name"] for change in found["differences"]] == ["power_limit_w", "numpy"]
    assert "lower limit" in tacticopt("doctor", *CPU, "--compare", "there.json").stdout


def test_doctor_exits_with_three_when_the_back_end_cannot_run(tacticopt):
    done = tacticopt("doctor", "--backend", "tensorrt", "--json", status=3, CUDA_VISIBLE_DEVICES="")
    assert (done.json["fit"], done.json["findings"][-1]["kind"]) == (False, "broken")
