"""No search stores an engine that is wrong on only some of its calls."""

import pytest

from tacticopt import NoAccurateEngineError
from tacticopt.accuracy.wandering import wanders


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
    with pytest.raises(NoAccurateEngineError, match="changes from call to call"):
        search(noisy(races={"tf32": 2}), trials=2, precision="tf32")
