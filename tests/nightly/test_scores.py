"""New weights against the champion's, on the labels of the same samples."""

import json
import sys
from contextlib import contextmanager

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tacticopt.core.arrays.saved_sets import CLASS, INPUT_SIZE, OBJECTS, Samples
from tacticopt.nightly.results import write_reports
from tacticopt.nightly.scores import Answers, Scorer
from tacticopt.workers.machines import Machines
from tests import cases
from tests.accuracy import outputs
from tests.data.pictures.files import class_folders, classifier
from tests.fakes.noisy import NoisySession

# Each class is 5 points of accuracy.
CLASSES = 20
METRICS = """
def accuracy(outputs, labels):
    return float((outputs["y"].argmax(1) == labels).mean())
def both(reference, candidate, labels):
    return accuracy(reference, labels), accuracy(candidate, labels)
def drop(reference, candidate, labels):
    return max(0.0, accuracy(reference, labels) - accuracy(candidate, labels))
def distance(reference, candidate, labels):
    return float(abs(reference["y"] - candidate["y"]).max() / 100)
def agreement(reference, candidate, labels):
    return 1.0, accuracy(candidate, reference["y"].argmax(1))
"""


def train(site, forgotten=0, names=("x", "y"), batch=50, width=CLASSES, sign=1):
    """A classifier of one-hot rows, which gets so many classes wrong."""
    weights = sign * np.eye(width, CLASSES) * np.where(np.arange(CLASSES) < forgotten, -1, 1)
    nodes = [cases.node("MatMul", [names[0], "w"], names[1])]
    tensors = [cases.value(names[0], [batch, width])], [cases.value(names[1], [batch, CLASSES])]
    onnx.save(cases.model(nodes, *tensors, [cases.constant("w", weights)]), site.folder / "a.onnx")


def label(site, mislabelled=0, name="x", width=CLASSES, sign=1):
    truth = np.arange(200) % CLASSES
    rows = sign * np.eye(width)[truth] + np.random.default_rng(0).normal(0, 0.01, (200, width))
    labels = np.where(truth >= CLASSES - mislabelled, (truth + 1) % CLASSES, truth)
    np.savez(site.folder / "val.npz", **{name: rows.astype("f")}, labels=labels)


@pytest.fixture
def night(site, noisy, monkeypatch):
    """Runs a night with these keys, on a labelled dataset."""
    (site.folder / "own_scores.py").write_text(METRICS)
    monkeypatch.delitem(sys.modules, "own_scores", raising=False)
    train(site)
    label(site)

    def run(version="0.0", force=False, **keys):
        keys = {"inputs": "val.npz", "gate": "top1", "max_slowdown": "900%", **keys}
        lines = (f"{key} = {json.dumps(value)}" for key, value in keys.items() if value)
        site.configure(*lines, trials="trials = 1")
        return site.one(noisy(version=version), force=force)

    return run


def verdict(result):
    scores = result.scores
    return result.status, round(scores.champion, 6), round(scores.challenger, 6)


def test_worse_weights_are_held_every_night_until_they_are_allowed(site, night):
    assert night().scores is None
    champion = site.serving()
    train(site, forgotten=1)
    assert night().status == "held"
    for force in (False, True):
        result = night(force=force)
        assert (verdict(result), result.exit_status) == (("held", 1, 0.95), 1)
        assert (result.scores.samples, site.serving()) == (200, champion)
    assert "allow_lower_score" in result.detail
    assert (verdict(night(allow_lower_score=True)), site.builds) == (("promoted", 1, 0.95), [])
    train(site)
    assert verdict(night()) == ("promoted", 0.95, 1)


def test_every_report_has_both_scores(site, night, command, noisy, monkeypatch):
    night()
    train(site, forgotten=1)
    folder = site.store.root / "reports"
    write_reports(site.night(noisy()), folder)
    (result,) = json.loads((folder / "result.json").read_text())["models"]
    assert (result["scores"]["champion"], result["scores"]["challenger"]) == (1, 0.95)
    command("report", "--store", "store", "-o", folder / "night.html")
    texts = [(folder / name).read_text() for name in ("summary.md", "junit.xml", "night.html")]
    pools = contextmanager(lambda *_: iter([site.pools_of([noisy()], monkeypatch)]))
    monkeypatch.setattr(Machines, "pools", pools)
    texts.append(command("rebuild", "--store", "store", status=1).stdout)
    for text in texts:
        assert "100.00% for the champion and 95.00% for the new model" in " ".join(text.split())


def test_the_champion_is_scored_again_on_new_labels(site, night):
    label(site, mislabelled=4)
    night()
    label(site)
    train(site, forgotten=1)
    assert verdict(night()) == ("held", 1, 0.95)
    label(site, mislabelled=8)
    train(site, batch=25)
    assert verdict(night()) == ("promoted", 0.6, 0.6)


def test_arrays_in_a_new_form_do_not_make_any_weights_look_better(site, night):
    night()
    label(site, sign=-1)
    train(site, forgotten=1, sign=-1)
    assert verdict(night()) == ("held", 1, 0.95)
    train(site, sign=-1)
    assert verdict(night()) == ("promoted", 1, 1)


def test_a_new_graph_may_have_other_names_and_batches(site, night):
    night(gate=None)
    label(site, name="features")
    train(site, forgotten=2, names=("features", "logits"), batch=64)
    assert verdict(night()) == ("held", 1, 0.9)


def test_a_champion_that_cannot_take_the_samples_holds_the_new_model(site, night):
    night()
    label(site, width=24)
    train(site, width=24)
    result = night()
    assert (result.status, "cannot be scored" in result.detail) == ("held", True)
    assert night(allow_lower_score=True).status == "promoted"


@pytest.mark.parametrize(("gate", "samples"), [("top1", 100), (None, 200)])
def test_a_new_tensorrt_lets_no_worse_weights_in(site, night, gate, samples):
    night(gate=gate)
    train(site, forgotten=1)
    result = night(gate=gate, version="1.0")
    assert (result.status, result.reason, result.scores.samples) == ("held", "new target", samples)
    assert result.scores.loss == pytest.approx(0.05, abs=0.011)


def test_small_losses_add_up_until_one_is_accepted(site, night):
    def after_forgetting(classes, **keys):
        train(site, classes)
        return night(tolerance="5%", **keys).status

    assert [after_forgetting(n) for n in (0, 1, 2)] == ["promoted", "promoted", "held"]
    assert after_forgetting(2, allow_lower_score=True) == "promoted"
    assert after_forgetting(3) == "promoted"
    site.roll_back()
    site.roll_back()
    assert after_forgetting(1, force=True) == "kept"
    train(site, 2, batch=25)
    assert night(tolerance="5%").scores.below_best == pytest.approx(0.1)


def test_each_engine_gets_pictures_as_it_was_made_for(site, night):
    def night_with(preprocess, side, weights):
        model = onnx.load(classifier(site.folder, side=side))
        model.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.float32(weights), "w"))
        onnx.save(model, site.folder / "a.onnx")
        return night(inputs="val", preprocess=preprocess)

    class_folders(site.folder / "val")
    # It takes green for red unless the pixels are centred.
    night_with("imagenet", 8, [[1, 0, 0], [1.2, 1, 0], [0, 0, 1]])
    assert verdict(night_with("unit", 12, np.diag([1, -1, 1]))) == ("held", 1, round(2 / 3, 6))


@pytest.mark.parametrize("gate", ["both", "drop", "distance", "agreement"])
def test_a_users_metric_holds_worse_weights_and_passes_better_ones(site, night, gate):
    statuses = []
    for forgotten in (1, 2, 0):
        train(site, forgotten)
        statuses.append(night(gate=f"own_scores:{gate}"))
    assert [each.status for each in statuses] == ["promoted", "held", "promoted"]
    assert statuses[1].scores.loss == pytest.approx(0.05)
    assert statuses[1].scores.measure == (gate if gate in ("both", "drop") else "top-1 accuracy")


def compared(old, new, labels, gates=None):
    samples = [Samples(labels if isinstance(labels, dict) else {CLASS: labels})]
    return Scorer(gates or {}, {}, 0.01).compare(Answers([old], samples), Answers([new], samples))


def test_a_detector_is_scored_by_map_whatever_its_layout():
    found = outputs.rows()
    truth = np.c_[np.zeros(len(found)), found[:, [0, 1, 2, 3, 5, 5]], np.zeros(len(found))]
    labels = {OBJECTS: truth, INPUT_SIZE: np.array([640, 640])}
    scores = compared({"raw": outputs.yolo()}, outputs.detr(outputs.OBJECTS[:1]), labels)
    assert (scores.measure, scores.champion) == ("mAP", pytest.approx(1))
    assert scores.loss > 0.3


def test_a_sound_head_does_not_hide_a_broken_one():
    truth = np.arange(100) % 10
    right, noise = np.eye(10, dtype="f")[truth], outputs.normal((100, 10))
    old = {"logits": right, "aux": right, "embedding": noise}
    assert compared(old, old | {"logits": noise}, truth).loss > 0.7
    assert compared(old, old | {"embedding": -right}, truth).loss == 0


@pytest.mark.parametrize(
    ("labels", "measure"),
    [
        (np.linspace(0, 0.9, 100), "R-squared"),
        (np.arange(100) % 5, "R-squared"),
        (np.eye(4)[np.arange(100) % 4], "precision at 1"),
        (np.arange(100) % 2, "top-1 accuracy"),
    ],
)
def test_labels_that_no_gate_uses_are_scored_as_what_they_are(labels, measure):
    right = labels.reshape(100, -1).astype("f")
    worse = np.r_[right[19::-1], right[20:]]
    scores = compared({"y": right}, {"y": worse}, labels)
    assert (scores.measure, scores.champion) == (measure, pytest.approx(1))
    assert scores.loss > 0.01


def test_labels_say_nothing_about_embeddings():
    old, new = ({"y": outputs.normal((100, 32), seed)} for seed in (0, 1))
    assert compared(old, new, np.arange(100) % 10) is None


@pytest.mark.parametrize(
    ("key", "words"), [("output_types", "gives 'y' in fp16"), ("input_types", "takes 'x' in fp16")]
)
def test_narrower_tensors_need_real_inputs_even_on_a_first_night(
    site, noisy, monkeypatch, key, words
):
    run = NoisySession.run
    monkeypatch.setattr(NoisySession, "run", lambda own, x: run(own, {"x": x["x"].astype("f")}))
    lines = f'{key} = "fp16"', 'precision = "fp32"'
    backend = noisy()
    site.configure(*lines, allow="false", trials="trials = 1")
    for _ in range(2):
        result = site.one(backend)
        assert (result.status, words in result.detail) == ("held", True)
    site.configure(*lines, trials="trials = 1")
    assert site.one(backend).status == "promoted"
