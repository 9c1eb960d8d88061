"""What no builder flag reaches, each as a stage of a whole search."""

import json

import numpy as np
import pytest

from tacticopt import InputError, NoAccurateEngineError
from tacticopt.core.records.recipe import NO_RECIPE
from tacticopt.data.shapes.resolve import ShapeOptions
from tacticopt.store.entry import Entry
from tacticopt.tuning.strategy.warm_start import WarmStart
from tests.fakes.layered import ALONE_MS, MIB
from tests.fakes.noisy import BUILD_S, COSTS_MS

MIX = ["batch=1@2", "batch=8@1", "batch=32@1"]


def origins(result):
    return [trial.origin for trial in result.record.trials]


def test_an_overflow_keeps_its_two_nodes_in_fp32_at_the_first_try(search, layered, model):
    result = search(layered(), path=model("fp16_overflow"))
    record = result.record
    assert record.outcome.baselines["expert"].standing == "inaccurate"
    assert result.settings["precision"] == "fp16"
    assert record.winner.recipe.fp32_nodes == ("huge_node", "tamed_node")
    assert record.trials[2].recipe == record.winner.recipe
    assert record.accuracy.passed
    assert record.outcome.baselines["default"].verdict == "faster"


def test_tactics_are_spliced_by_their_times_in_the_engine(search, layered):
    result = search(layered(steers_tactics=True), trials=20)
    stage = [origin for origin in origins(result) if origin in ("survey", "runners-up", "splice")]
    assert stage[:5] == ["survey", "runners-up", "runners-up", "runners-up", "splice"]
    chosen = json.loads(result.engine.read_text())["tactics"]
    layers = np.arange(len(COSTS_MS))
    own, builders = (COSTS_MS[layers, t].sum() for t in (chosen, ALONE_MS.argmin(axis=1)))
    assert own < 1.01 * COSTS_MS.min(axis=1).sum() < 0.98 * builders
    assert result.record.outcome.gains["tactics"] == pytest.approx(builders / own, rel=0.01)


@pytest.mark.parametrize(
    ("trials", "stage"), [(4, []), (5, ["survey", "runners-up", "splice"])], ids=["none", "short"]
)
def test_the_tactics_stage_begins_only_if_it_can_end(search, layered, trials, stage):
    found = origins(search(layered(steers_tactics=True), trials=trials))
    assert [origin for origin in found if origin in ("survey", "runners-up", "splice")] == stage


@pytest.mark.parametrize("stubborn", [(), ("layer 3",)])
def test_a_replay_forces_the_stored_tactics_and_says_if_it_could_not(search, layered, stubborn):
    first = search(layered(steers_tactics=True), trials=7)
    recipe = first.record.winner.recipe
    warm_start = WarmStart(first.settings, replays=True, recipe=recipe)
    again = search(
        layered(steers_tactics=True, stubborn=stubborn), force=True, warm_start=warm_start
    )
    assert (origins(again), again.record.winner.recipe) == (["replay"], recipe)
    assert recipe.tactics
    complaints = [note for note in again.record.notices if "'layer 3'" in note]
    assert len(complaints) == len(stubborn)


def test_another_gpu_inherits_no_tactics(search, layered):
    first = search(layered(steers_tactics=True), trials=7)
    warm_start = WarmStart(first.settings, recipe=first.record.winner.recipe)
    other = search(layered(version="1.0"), trials=2, warm_start=warm_start)
    assert {trial.recipe == NO_RECIPE for trial in other.record.trials} == {True}


def test_served_shapes_get_profiles_and_are_ranked_by_weight(search, layered, model):
    result = search(layered(), path=model("open_batch"), serve=MIX)
    outcome = result.record.outcome
    assert result.settings["profiles"] == "exact"
    assert str(result.record.request.shapes["x"]) == "1x16 to 32x16"
    assert outcome.baselines["expert"].speedup.value > 1.3
    assert outcome.served_ms[2] / outcome.served_ms[0] == pytest.approx(32**0.5, rel=0.01)
    weighted = np.dot(outcome.served_ms, [0.5, 0.25, 0.25])
    assert result.latency_ms == pytest.approx(weighted, rel=0.015)
    workload = Entry.read(result.entry).workload()
    assert [(len(arrays["x"]), weight) for arrays, weight in workload] == [
        (1, 0.5),
        (8, 0.25),
        (32, 0.25),
    ]


@pytest.mark.parametrize("batch", [1, 32])
def test_an_engine_that_is_wrong_at_an_end_of_its_range_loses(search, layered, model, batch):
    backend = layered(broken_batch={"fp16": batch})
    shapes = ShapeOptions(dims=["batch=1:8:32"])
    result = search(backend, trials=2, path=model("open_batch"), shapes=shapes)
    assert result.settings["precision"] == "tf32"
    assert result.record.evidence.resized_sets == 2


def test_a_memory_limit_buys_the_profiles_that_fit(search, layered, model):
    result = search(layered(), 2000, path=model("open_batch"), serve=MIX, max_memory="40MiB")
    record = result.record
    assert (result.settings["workspace"], result.settings["profiles"]) == ("16MiB", "exact-1")
    assert record.winner.memory_bytes == 32 * MIB
    assert record.outcome.baselines["expert"].standing == "not allowed"
    assert record.trials[0].excess == "it needs 100.0 MiB, above --max-memory 40.0 MiB"


@pytest.mark.parametrize("limit", [{"max_memory": "8MiB"}, {"max_engine_size": 100}])
def test_a_limit_that_nothing_meets_ends_the_search(search, layered, limit):
    with pytest.raises(NoAccurateEngineError, match=r"within the limits:\n.*above --max-"):
        search(layered(), **limit)


def test_routes_are_screened_alone_and_then_combined(search, layered):
    result = search(layered(has_routes=True), trials=12)
    screened = [
        " ".join(f"{k}={v}" for k, v in trial.settings.items() if k.startswith("-"))
        for trial in result.record.trials
        if trial.origin == "route"
    ]
    assert screened == ["-fuse=on", "-tile=big", "-tile=odd", "-idle=b", "-fuse=on -tile=big"]
    assert {k: v for k, v in result.settings.items() if k.startswith("-")} == {
        "-fuse": "on",
        "-tile": "big",
    }
    explored = [trial.settings for trial in result.record.trials if trial.origin == "optuna"]
    assert explored
    assert not any("-idle" in each or each.get("-tile") == "odd" for each in explored)


def test_an_expression_names_the_routes_and_their_values(search, layered):
    backend = layered(has_routes=True)
    result = search(backend, trials=8, build_routes="-tile=[ odd | big ]  -idle=b")
    assert {k: v for k, v in result.settings.items() if k.startswith("-")} == {
        "-idle": "b",
        "-tile": "big",
    }
    assert not any("-fuse" in build for build in backend.builds)


@pytest.mark.parametrize(
    ("expression", "has_routes", "message"),
    [
        ("-tiel=[big]", True, "Did you mean '?-tile"),
        ("-tile=[huge]", True, "-tile cannot be 'huge'"),
        ("-tile=[big|", True, "cannot be read"),
        ("-tile=[big|]", True, "cannot be read"),
        ("tile=big", True, "cannot be read"),
        ("-tile=big", False, "needs TensorRT 11.1"),
    ],
)
def test_a_bad_route_is_refused_before_any_build(search, layered, expression, has_routes, message):
    backend = layered(has_routes=has_routes)
    with pytest.raises(InputError, match=message):
        search(backend, build_routes=expression)
    assert not backend.builds


def test_the_record_says_where_the_time_went(search, layered):
    effort = search(layered(), trials=3).record.effort
    assert effort.building_s == 3 * BUILD_S
    assert effort.building_s + effort.timing_s <= effort.spent_s


def test_a_longer_search_goes_on_splicing_on_the_surveys_cache(search, layered):
    backend = layered(steers_tactics=True)
    survey = search(backend, trials=5).record.trials[2]
    assert (survey.origin, len(survey.recipe.tactics)) == ("survey", len(COSTS_MS))
    builds = zip(origins(search(backend, trials=7)), backend.builds, strict=True)
    assert [build["replays"] for origin, build in builds if origin == "runners-up"] == [True] * 2


def test_a_baseline_without_the_route_that_was_asked_for_cannot_win(search, layered):
    result = search(layered(has_routes=True), trials=3, build_routes="-tile=odd")
    assert result.settings["-tile"] == "odd"
