"""Night after night on the noisy back end, whose engines' true speeds are known."""

import numpy as np
import pytest

from tacticopt.store.lookup import find_entries
from tacticopt.store.names import Names
from tacticopt.store.pruning import Policy, prune
from tests import cases
from tests.searching import Recorder


def outcome(result):
    return result.reason, result.status, result.changed, result.exit_status


def test_the_second_night_checks_and_builds_nothing(site, noisy):
    assert outcome(site.one(noisy())) == ("new model", "promoted", True, 0)
    first = site.serving()
    result = site.one(noisy())
    assert outcome(result) == ("unchanged", "unchanged", False, 0)
    assert (site.builds, result.entry, site.serving()) == ([], first.folder, first)
    first.verify_all()


def test_new_weights_replay_the_winner_in_one_build(site, noisy):
    site.one(noisy())
    old = site.serving()
    site.train("a", seed=1)
    result = site.one(noisy())
    assert outcome(result) == ("new weights", "promoted", True, 0)
    assert [build["replays"] for build in site.builds] == [True]
    assert site.serving().record.outcome.settings == old.record.outcome.settings
    assert site.serving().record.outcome.baselines == {}
    assert result.speedup.value == pytest.approx(1, abs=0.01)
    assert result.previous_entry == old.folder


def test_new_weights_that_fail_the_gate_are_searched_and_held_if_slower(site, noisy):
    site.one(noisy())
    old = site.serving()
    site.train("a", seed=1)
    overflowing = noisy(errors={"fp16": 0.5})
    result = site.one(overflowing)
    assert outcome(result) == ("new weights", "held", False, 1)
    assert site.serving() == old
    assert "max_slowdown" in result.detail
    site.configure('max_slowdown = "200%"')
    assert outcome(site.one(overflowing)) == ("new weights", "promoted", True, 0)
    assert (site.builds, site.serving().record.outcome.settings["precision"]) == ([], "tf32")


def test_a_slow_replay_is_searched_further_before_it_is_held(site, noisy):
    site.one(noisy())
    site.train("a", seed=1)
    assert outcome(site.one(noisy(handicap=1.3))) == ("new weights", "held", False, 1)
    assert [build["replays"] for build in site.builds] == [True, False, False, False]
    assert outcome(site.one(noisy(handicap=0.9))) == ("new weights", "promoted", True, 0)


@pytest.mark.parametrize("change", ["new target", "new graph"])
def test_a_new_search_starts_from_the_old_winner(site, noisy, change):
    site.configure("knobs = { avg_timing_iterations = [32] }")
    site.one(noisy())
    winner = site.serving().record.outcome.settings
    site.configure()
    if change == "new graph":
        site.train("a", seed=0, case=cases.open_batch)
    result = site.one(noisy(version="1.0" if change == "new target" else "0.0"))
    assert outcome(result) == (change, "promoted", True, 0)
    assert winner["avg_timing_iterations"] == site.builds[0]["avg_timing_iterations"] == 32
    assert not any(build["replays"] for build in site.builds)


@pytest.mark.parametrize(
    ("handicap", "min_gain", "status"),
    [(1.2, "3%", "kept"), (0.85, "3%", "promoted"), (0.85, "40%", "kept")],
)
@pytest.mark.parametrize("how", ["improve", "force"])
def test_a_challenger_must_win_by_the_margin(site, noisy, how, handicap, min_gain, status):
    site.configure(f'min_gain = "{min_gain}"')
    site.one(noisy())
    old = site.serving()
    result = site.one(noisy(handicap=handicap), **{how: True})
    assert (result.status, result.changed, result.exit_status) == (status, status != "kept", 0)
    assert len(site.builds) == 3
    assert (site.serving() == old) == (status == "kept")
    assert find_entries(site.store, site.folder / "a.onnx") == [site.serving()]
    assert site.one(noisy()).status == "unchanged"


@pytest.mark.parametrize(
    ("option", "status"), [("tolerance = 0.02", "kept"), ("tolerance = 1e-4", "promoted")]
)
def test_under_new_options_the_champion_stays_only_while_it_is_valid(site, noisy, option, status):
    site.one(noisy())
    site.configure(option)
    result = site.one(noisy(handicap=1.2))
    assert (result.reason, result.status) == ("new options", status)
    assert "tolerance" in result.why
    assert result.changed == (status == "promoted")
    assert site.one(noisy()).status == "unchanged"


def test_new_weights_are_compared_even_when_options_change_with_them(site, noisy):
    site.one(noisy())
    site.train("a", seed=1)
    site.configure("tolerance = 0.02")
    assert outcome(site.one(noisy(handicap=2))) == ("new weights", "held", False, 1)


def test_reduced_precision_needs_real_inputs_or_permission(site, noisy):
    site.configure(allow="false")
    assert "held back" in site.one(noisy(), dry_run=True).detail
    result = site.one(noisy())
    assert outcome(result) == ("new model", "held", False, 1)
    assert Names(site.store).all() == []
    site.configure(allow="true")
    assert (site.one(noisy()).status, site.builds) == ("promoted", [])


@pytest.mark.parametrize("option", ['inputs = "x.npy"', 'precision = "tf32"'])
def test_real_inputs_and_full_precision_need_no_permission(site, noisy, option):
    np.save(site.folder / "x.npy", np.ones((4, 16), "f"))
    site.configure(option, allow="false")
    assert site.one(noisy()).status == "promoted"


@pytest.mark.parametrize("change", ["weights", "improve"])
def test_what_was_rolled_back_is_not_promoted_again(site, noisy, change):
    site.one(noisy())
    old, improve = site.serving(), change == "improve"
    if not improve:
        site.train("a", seed=1)
    assert site.one(noisy(handicap=0.8), improve=improve).changed
    assert site.roll_back() == old
    result = site.one(noisy(handicap=2), improve=improve)
    assert (result.status, result.changed, site.serving()) == ("kept", False, old)
    assert "rolled back" in result.why + result.detail


def test_withdrawn_weights_stay_out_whatever_else_changes(site, noisy):
    site.one(noisy())
    site.train("a", seed=1)
    site.one(noisy())
    old = site.roll_back()
    prune(site.store, Policy(max_bytes=0))
    site.configure("tolerance = 0.02")
    assert outcome(site.one(noisy(), force=True)) == ("rolled back", "kept", False, 0)
    assert outcome(site.one(noisy(version="1.0"))) == ("rolled back", "held", False, 1)
    assert (site.builds, site.serving()) == ([], old)
    old.engine.write_text("damaged")
    assert site.one(noisy()).status == "held"
    site.train("a", seed=2)
    assert site.one(noisy()).status == "promoted"


@pytest.mark.parametrize("moment", ["Building", "Racing the challenger"])
def test_a_rollback_during_a_night_stands(site, noisy, moment):
    site.one(noisy())
    site.train("a", seed=1)
    site.one(noisy())
    restored = []

    class Operator(Recorder):
        def stage(self, message, spent_s=0.0, budget_s=None):
            if message.startswith(moment) and not restored:
                restored.append(site.roll_back())

    result = site.one(noisy(handicap=0.8), improve=True, progress=Operator())
    assert (result.status, result.changed, [site.serving()]) == ("kept", False, restored)


@pytest.mark.parametrize("file", ["model.engine", "record.json"])
def test_a_damaged_entry_is_built_again(site, noisy, file):
    site.one(noisy())
    first = site.serving()
    site.train("a", seed=1)
    site.one(noisy())
    (site.serving().folder / file).write_text("{}")
    assert outcome(site.one(noisy(handicap=1.2))) == ("damaged", "promoted", True, 0)
    site.serving().verify_all()
    prune(site.store, Policy(max_bytes=0))
    assert site.roll_back() == first


def test_a_sound_engine_whose_inputs_are_gone_keeps_its_name(site, noisy):
    site.one(noisy())
    old = site.serving()
    (old.folder / "inputs.npz").unlink()
    assert outcome(site.one(noisy(handicap=2))) == ("damaged", "kept", False, 0)
    assert site.serving().fingerprint == old.fingerprint
    assert site.one(noisy()).status == "unchanged"


def test_an_engine_that_has_turned_inaccurate_wins_no_race(site, noisy):
    site.train("b", seed=0)
    site.configure(models=("a", "b"))
    site.night(noisy())
    night = site.night(noisy(errors={"fp16": 0.5}))
    assert [result.status for result in night.models] == ["promoted"] * 2
    assert site.serving("b").record.outcome.settings["precision"] == "tf32"


def test_the_quick_check_runs_the_engine(site, noisy):
    site.one(noisy())
    result = site.one(noisy(errors={"fp16": 0.5}))
    assert outcome(result) == ("damaged", "promoted", True, 0)
    assert "no longer accurate" in result.why
    assert site.serving().record.outcome.settings["precision"] == "tf32"


def test_a_champion_whose_answers_wander_is_replaced(site, noisy):
    site.night(noisy())
    result = site.one(noisy(races={"fp16": 7}))
    assert (result.reason, result.changed) == ("damaged", True)
    assert "changes from call to call" in result.why
    assert site.serving().record.outcome.settings["precision"] == "tf32"
