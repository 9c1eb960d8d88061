"""The whole driver, with real worker processes, against a builder whose truth is known."""

import json
import math

import numpy as np
import optuna
import pytest

from tacticopt import NoAccurateEngineError
from tests.fakes.noisy import BUILD_S, COSTS_MS, LAUNCH_MS, SPEED, pick_tactics, true_ms
from tests.searching import Recorder


def values(result, knob):
    return {trial.settings[knob] for trial in result.record.trials}


def test_the_stand_in_rewards_averaging_as_tensorrt_does():
    random = np.random.default_rng(0)

    def typical(averaging):
        picks = [pick_tactics(averaging, 1, random) for _ in range(50)]
        return np.mean([COSTS_MS[np.arange(20), pick].sum() for pick in picks])

    assert typical(32) < typical(8) < typical(1)


def test_a_five_minute_search(noisy, search):
    backend = noisy()
    result = search(backend, budget=300)
    record, outcome = result.record, result.record.outcome

    assert 240 < backend.now() <= 300
    assert [trial.origin for trial in record.trials[:3]] == ["expert", "default", "opening"]
    assert record.trials[-1].origin == "optuna"
    for knob in ("avg_timing_iterations", "min_timing_iterations", "workspace", "precision"):
        assert len(values(result, knob)) > 1, knob

    truth = true_ms(result.engine, cuda_graph=True)
    assert outcome.settings["precision"] == "fp16"
    assert outcome.settings["cuda_graph"] is True
    assert outcome.latency_ms.value == pytest.approx(truth, rel=0.005)
    assert outcome.baselines["expert"].verdict == "faster"
    assert outcome.confirmation.loads >= 8
    assert record.notices == ()
    best_screened = min(min(trial.screening_ms.values()) for trial in record.trials)
    assert truth < 1.01 * best_screened


def test_gains_name_their_causes_and_multiply_to_the_whole(noisy, search):
    outcome = search(noisy(), trials=6).record.outcome
    default = outcome.baselines["default"]
    assert math.prod(outcome.gains.values()) == pytest.approx(default.speedup.value)
    without_launches = default.latency_ms.value - LAUNCH_MS
    assert outcome.gains["cuda_graph"] == pytest.approx(
        default.latency_ms.value / without_launches, rel=0.01
    )
    assert outcome.gains["precision"] == pytest.approx(SPEED["tf32"], rel=0.08)


def test_the_reported_figure_is_not_from_the_samples_that_chose_the_winner(noisy, search):
    outcome = search(noisy(), trials=5).record.outcome
    lane = f"trial {outcome.trial} graph"
    confirmed = outcome.confirmation.lanes[lane].figures
    assert not set(confirmed) & set(outcome.race.lanes[lane].figures)
    assert outcome.latency_ms.value == pytest.approx(np.exp(np.log(confirmed).mean()))


def test_the_winner_is_stored_with_the_cache_of_its_own_build(noisy, search):
    result = search(noisy(), trials=6)
    cache = json.loads((result.entry / "timing.cache").read_text())
    assert cache["build"] == result.record.outcome.trial + 1


def test_an_inaccurate_precision_costs_one_build_and_cannot_win(noisy, search):
    result = search(noisy(errors={"fp16": 0.5}), trials=7)
    assert [t.status for t in result.record.trials if t.settings["precision"] == "fp16"] == [
        "rejected"
    ]
    assert result.settings["precision"] == "tf32"
    expert = result.record.outcome.baselines["expert"]
    assert (expert.standing, expert.verdict) == ("inaccurate", "slower")
    assert "precision" not in result.record.outcome.gains


def test_strict_fp32_is_the_last_resort(noisy, search):
    result = search(noisy(errors={"fp16": 0.5, "tf32": 0.1}), trials=1)
    assert result.settings["precision"] == "fp32"
    assert len(result.record.trials) == 3


def test_nothing_accurate_says_how_far_off_each_precision_was(noisy, search):
    with pytest.raises(NoAccurateEngineError) as raised:
        search(noisy(errors={"fp16": 0.5, "tf32": 0.2, "fp32": 0.1}), trials=20)
    assert "precision=fp16: l2 error 0.5" in raised.value.cause
    assert "precision=fp32: l2 error 0.1" in raised.value.cause
    assert "--tolerance 1.5e-01" in raised.value.cure


def test_a_baseline_that_is_not_allowed_races_but_cannot_win(noisy, search):
    result = search(noisy(), trials=4, precision="fp32", cuda_graph=False)
    assert result.record.trials[0].settings["precision"] == "fp32"
    assert (result.settings["precision"], result.settings["cuda_graph"]) == ("fp32", False)
    baselines = result.record.outcome.baselines
    assert {baseline.standing for baseline in baselines.values()} == {"not allowed"}
    assert baselines["expert"].settings["cuda_graph"] is True


def test_set_confines_the_search_to_the_given_values(noisy, search):
    result = search(noisy(), trials=8, knobs=["avg_timing_iterations=3,5", "workspace=64M"])
    searched = [t for t in result.record.trials if t.origin not in ("expert", "default")]
    assert {trial.settings["avg_timing_iterations"] for trial in searched} == {3, 5}
    assert {trial.settings["workspace"] for trial in searched} == {"64MiB"}
    assert result.settings["workspace"] == "64MiB"


def test_an_engine_that_cannot_be_captured_is_not_said_to_use_a_graph(noisy, search):
    result = search(noisy(can_capture=False), trials=2)
    assert result.settings["cuda_graph"] is False
    assert "cuda_graph" not in result.record.outcome.gains


def test_repeated_builds_stand_in_for_min_find(noisy, search):
    trials = search(noisy(has_min_find=False), trials=9).record.trials
    repeats = [trial for trial in trials if trial.origin == "repeat"]
    assert len(repeats) >= 2
    for repeat in repeats:
        earlier = [t for t in trials[: repeat.number] if t.settings == repeat.settings]
        assert earlier
        assert all(trial.files != repeat.files for trial in earlier)


def test_identical_engines_are_measured_once_and_the_space_runs_out(noisy, search):
    backend = noisy(deterministic=True)
    result = search(backend, budget=3000)
    record = result.record
    assert record.effort.stopped_by == "exhausted"
    assert [trial.number for trial in record.trials if trial.same_as is None] == [0, 1]
    assert values(result, "workspace") == {"default", "16MiB", "256MiB", "1GiB"}
    assert record.outcome.baseline == "expert"
    assert len({build["pid"] for build in backend.builds}) == 3
    assert search(backend, budget=6000).status == "cached"


def test_a_budget_too_small_still_stores_a_passing_engine(noisy, search):
    result = search(noisy(), budget=5)
    assert [trial.origin for trial in result.record.trials] == ["expert"]
    assert result.record.accuracy.passed
    notices = " ".join(result.record.notices)
    assert "too small" in notices
    assert "no default baseline" in notices


def test_the_default_budget_grows_with_the_first_build(noisy, search):
    effort = search(noisy()).record.effort
    assert 12 * BUILD_S <= effort.budget_s < 13 * BUILD_S
    assert effort.spent_s <= effort.budget_s


@pytest.mark.parametrize(("budget", "loads"), [(None, 3), (3000, 8)])
def test_slow_loads_shorten_a_race_unless_a_budget_has_room(noisy, search, budget, loads):
    outcome = search(noisy(load_s=4), trials=2, budget=budget).record.outcome
    assert outcome.confirmation.loads == loads
    assert outcome.baselines["default"].verdict == "faster"


def test_losers_do_not_stay_on_disk(noisy, search):
    result = search(noisy(), trials=9)
    slot = result.entry.parent
    assert len(list((slot / "candidates").iterdir())) <= 3
    assert not (slot / "work").exists()


def test_engines_that_do_not_fit_together_race_one_at_a_time(noisy, search):
    outcome = search(noisy(fits_at_once=1), trials=3).record.outcome
    assert outcome.baselines["default"].verdict == "faster"


def test_the_objective_decides_the_figure_but_not_the_latency(noisy, search):
    result = search(noisy(), trials=2, objective="throughput")
    truth = true_ms(result.engine, cuda_graph=True)
    assert result.record.outcome.latency_ms.value == pytest.approx(0.9 * truth, rel=0.01)
    assert result.latency_ms == pytest.approx(truth, rel=0.02)


def test_the_study_is_an_ordinary_optuna_study(noisy, search):
    progress = Recorder()
    result = search(noisy(faults={"3": "refusal"}), trials=5, progress=progress)
    study = optuna.load_study(study_name=None, storage=f"sqlite:///{result.entry.parent}/study.db")
    assert [trial.params for trial in study.trials] == [t.settings for t in progress.trials]
    assert [trial.state.name for trial in study.trials].count("FAIL") == 1
    assert study.best_value == min(
        min(trial.screening_ms.values()) for trial in progress.trials if trial.screening_ms
    )
