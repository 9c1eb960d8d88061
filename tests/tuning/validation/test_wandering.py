"""No search stores an engine that is wrong on only some of its calls."""

import pytest

from tacticopt import BackendError, NoAccurateEngineError
from tacticopt.core.records.record import wanders
from tests.fakes.noisy import NoisySession
from tests.searching import Recorder


def test_a_graphs_answer_that_differs_from_the_plain_calls_names_both_launches(noisy, search):
    trials = search(noisy(races={"fp16": 2}), trials=2).record.trials
    assert [trial.status for trial in trials] == ["rejected", "passed"]
    assert trials[0].fault == (
        "'y' changes from call to call: an error of 0.001 on a plain launch, "
        "but an error of 0.2 under a CUDA graph"
    )


def test_an_engine_that_wanders_is_built_again_without_auxiliary_streams(noisy, search):
    record = search(noisy(races={"fp16": 2}, has_aux_streams=True), trials=4).record
    assert [trial.origin for trial in record.trials[:3]] == ["expert", "default", "steadied"]
    assert (record.outcome.settings["precision"], record.outcome.settings["aux_streams"]) == (
        "fp16",
        0,
    )
    assert record.outcome.baselines["expert"].standing == "inaccurate"
    assert not any(wanders(trial.accuracy) for trial in record.trials[1:])


def test_nothing_is_stored_if_every_engine_wanders(noisy, search):
    with pytest.raises(NoAccurateEngineError, match="wrong on some of its calls") as refusal:
        search(noisy(races={"tf32": 2}), trials=2, precision="tf32")
    assert refusal.value.cure.endswith("An engine with precision=fp16 was accurate.")


def test_a_winner_that_is_wrong_only_on_a_late_call_is_not_stored(noisy, search):
    progress = Recorder()
    record = search(noisy(races={"fp16": 7}), trials=2, progress=progress).record
    assert [trial.status for trial in progress.trials] == ["passed", "passed"]
    assert wanders(record.trials[0].accuracy)
    assert record.outcome.settings["precision"] == "tf32"
    assert record.evidence.repeated_calls >= 32
    assert any("Trial 0 is rejected, now that it has run hundreds" in n for n in progress.notices)
    assert not any("held-out" in notice for notice in record.notices)


def test_a_winner_that_wanders_late_is_mended_too(noisy, search):
    record = search(noisy(races={"fp16": 7}, has_aux_streams=True), budget=600).record
    settings = record.outcome.settings
    assert (settings["precision"], settings["aux_streams"]) == ("fp16", 0)


def test_a_winner_that_fails_on_repeated_calls_is_not_stored(noisy, search, monkeypatch):
    run = NoisySession.run

    def failing(session, inputs):
        if session.plan["precision"] == "fp16" and session.calls > 6:
            raise BackendError("CUDA reports CUDA_ERROR_ILLEGAL_ADDRESS.")
        return run(session, inputs)

    monkeypatch.setattr(NoisySession, "run", failing)
    record = search(noisy(), trials=2).record
    assert record.outcome.settings["precision"] == "tf32"
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in record.trials[0].fault


def test_a_reference_engine_that_wanders_is_refused(noisy, search, monkeypatch):
    monkeypatch.setattr("tacticopt.tuning.validation.reference.write_reference", lambda *_: False)
    with pytest.raises(BackendError, match="an FP32 engine, and its answers change"):
        search(noisy(races={"fp32": 7}), trials=2)
