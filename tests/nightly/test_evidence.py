"""What a night must notice: a failing champion, drift, and a new gate or release."""

import sys

import numpy as np
import onnx
import pytest

from tacticopt.accuracy.comparing import WHOLESALE, drift
from tacticopt.core import version
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.nightly.results import explanation
from tacticopt.rewrites import registry
from tacticopt.tuning.validation.reference import ReferenceOutputs
from tests import cases
from tests.fakes.noisy import NoisyRuntime, NoisySession


def save_inputs(site, seed, last=1.0):
    stack = np.random.default_rng(seed).random((6 * 4, 16), np.float32)
    stack[-1] *= last
    np.save(site.folder / "x.npy", stack)


@pytest.mark.parametrize(("last", "status"), [(1e6, "promoted"), (1.0, "kept")])
def test_the_champion_is_judged_on_every_new_set(site, noisy, monkeypatch, last, status):
    run = NoisySession.run

    def overflowing(session, inputs):
        overflows = session.plan["precision"] == "fp16" and inputs["x"].max() > 65504
        return {name: a + (np.inf if overflows else 0) for name, a in run(session, inputs).items()}

    monkeypatch.setattr(NoisySession, "run", overflowing)
    monkeypatch.setattr("tacticopt.tuning.validation.validator._KEPT_BYTES", 1)
    site.configure(trials="trials = 1")
    site.one(noisy())
    save_inputs(site, 0, last)
    site.configure('inputs = "x.npy"', trials="trials = 1")
    result = site.one(noisy(handicap=2))
    record = site.serving().record
    assert (result.status, "champion fails" in result.detail) == (status, status == "promoted")
    assert (record.outcome.settings["precision"] == "fp16") == (status == "kept")
    assert (record.evidence.input_sets, record.evidence.made_up_inputs) == (6, False)
    assert record.winner.accuracy == record.accuracy
    assert not list(site.store.root.glob(".judging-*"))


def test_a_champion_that_stays_gets_the_answer_about_its_batch(site, noisy, monkeypatch):
    site.train("a", 0, cases.open_batch)
    site.configure('dims = ["batch=1:4:8"]', trials="trials = 1")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(ReferenceOutputs, "noted_in", lambda _, record: record)
        site.one(noisy())
    site.configure('dims = ["batch=1:4:8"]', "tolerance = 0.02", trials="trials = 1")
    assert site.one(noisy(handicap=2)).status == "kept"
    assert [each.is_batch for each in site.serving().record.dimensions] == [True]


def test_wholesale_drift_is_noticed_and_may_be_held_back(site, noisy):
    def night(*lines):
        site.configure('inputs = "x.npy"', *lines, trials="trials = 1")
        result = site.one(noisy())
        return result.status, "drift" in explanation(result)

    save_inputs(site, 0)
    night()
    model = onnx.load(site.folder / "a.onnx")
    for weight in model.graph.initializer:
        tuned = onnx.numpy_helper.to_array(weight) * np.float32(1.01)
        weight.CopyFrom(onnx.numpy_helper.from_array(tuned, weight.name))
    onnx.save(model, site.folder / "a.onnx")
    save_inputs(site, 1)
    assert night('max_drift = "20%"') == ("promoted", False)
    champion = site.serving()
    site.train("a", seed=1)
    assert (night('max_drift = "20%"'), site.serving()) == (("held", True), champion)
    assert (night(), site.builds) == (("promoted", True), [])


@pytest.mark.parametrize(
    "answer",
    [lambda x: x, lambda x: 0.5 + x / 50, lambda x: (x > 0).astype(np.int64)],
    ids=["logits", "scores near a half", "two classes"],
)
def test_unrelated_answers_drift_whatever_their_form(answer):
    old, other = np.random.default_rng(0).standard_normal((2, 64, 8), np.float32)
    specs = [TensorSpec("y", answer(old).dtype.name, old.shape)]
    slight, wholesale = (
        drift(specs, {}, [{"y": answer(old)}], [{"renamed": answer(new)}]).error
        for new in (old + other / 50, other)
    )
    assert slight < WHOLESALE / 5 < WHOLESALE < wholesale


def test_a_gate_beside_the_manifest_is_found_and_an_edit_judges_again(site, noisy, monkeypatch):
    site.configure('gate = "beside:f"', trials="trials = 1")
    for error, reason in ((0.0, "new model"), (0.001, "new options")):
        (site.folder / "beside.py").write_text(f"def f(reference, candidate):\n    return {error}")
        monkeypatch.delitem(sys.modules, "beside", raising=False)
        assert site.one(noisy()).reason == reason
        assert site.serving().record.accuracy.worst.error == error


@pytest.mark.parametrize("news", ["version", "rewrite"])
def test_an_upgrade_is_noticed_and_reopens_a_finished_search(site, noisy, monkeypatch, news):
    monkeypatch.setattr(NoisyRuntime, "environment", lambda _: {"tacticopt": version.__version__})
    site.configure(trials="trials = 1")
    with monkeypatch.context() as earlier:
        earlier.setattr("tacticopt.tuning.strategy.stages.order.STAGES", ())
        earlier.setattr("tacticopt.tuning.strategy.proposer.explore", lambda *arguments: None)
        if news == "version":
            earlier.setattr(version, "__version__", "0.0.1")
        else:
            earlier.setattr(registry, "REWRITES", registry.REWRITES[1:])
        site.one(noisy())
        assert site.serving().record.effort.stopped_by == "exhausted"
        assert (site.one(noisy(), improve=True).notices, site.builds) == ((), [])
    result = site.one(noisy())
    assert (result.status, "--improve" in explanation(result)) == ("unchanged", True)
    result = site.one(noisy(handicap=2), improve=True)
    assert (result.status, result.notices, len(site.builds)) == ("kept", (), 1)


def test_a_renamed_output_is_compared_beside_kept_and_added_ones():
    y, other, kept = np.random.default_rng(0).standard_normal((3, 64, 8), np.float32)
    specs = [TensorSpec(name, "float32", y.shape) for name in ("y", "kept")]
    same, changed = (
        drift(specs, {}, [{"y": y, "kept": kept}], [{"added": y[0], "kept": kept, "logits": new}])
        for new in (y, other)
    )
    assert (same.error, changed.output) == (0, "y")
    assert changed.error > WHOLESALE


def test_a_damaged_record_lets_no_new_model_past_max_drift(site, noisy):
    def night(*lines):
        site.configure('inputs = "x.npy"', *lines, trials="trials = 1")
        result = site.one(noisy())
        return result.status, result.reason, "could not be compared" in explanation(result)

    save_inputs(site, 0)
    night()
    (site.serving().folder / "record.json").write_text("{")
    site.train("a", seed=1)
    assert night('max_drift = "20%"') == ("held", "damaged", True)
    assert (night(), site.builds) == (("promoted", "damaged", True), [])
    assert night() == ("unchanged", "unchanged", False)
