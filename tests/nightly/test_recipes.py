"""Nights for winners that are more than their settings."""

import numpy as np
import pytest

from tacticopt.tuning.budget import Budget, Limits
from tests import cases
from tests.fakes.layered import MIB
from tests.networks import pictures, residual_network, save


def test_new_weights_get_the_same_nodes_and_tactics_in_one_build(site, layered):
    site.train("a", seed=0, case=cases.fp16_overflow)
    site.configure(trials="trials = 12")
    site.one(layered(steers_tactics=True))
    recipe = site.serving().record.winner.recipe
    assert recipe.fp32_nodes
    assert recipe.tactics
    site.train("a", seed=1, case=cases.fp16_overflow)
    assert site.one(layered(steers_tactics=True)).status == "promoted"
    assert (len(site.builds), site.serving().record.winner.recipe) == (1, recipe)


def test_new_weights_get_the_same_barriers_in_one_build(site, layered):
    site.configure(trials="trials = 4")
    causes = []
    for seed in range(2):
        save(residual_network(seed=seed), site.folder, "a")
        assert site.one(layered(misfused=("down1_node",))).status == "promoted"
        assert "down1_node" in site.serving().record.winner.recipe.barriers
        causes.append(site.serving().record.cause)
    assert len(site.builds) == 1
    assert "wrongly fuses" in causes[0] == causes[1]


def test_new_weights_are_calibrated_anew(site, layered):
    np.save(site.folder / "pictures.npy", pictures(16))
    options = ('precision = "fp16,int8"', 'inputs = "pictures.npy"', "tolerance = 0.05")
    site.configure(*options, trials="trials = 4")
    calibrations = []
    for outlier in (1.0, 2.0):
        save(residual_network(outlier=outlier), site.folder, "a")
        assert site.one(layered()).status == "promoted"
        assert site.serving().record.outcome.settings["precision"] == "int8+fp16"
        calibrations.append(site.serving().record.files["calibration.json"])
    assert len(site.builds) == 1
    assert len(set(calibrations)) == 2
    assert site.one(layered()).status == "unchanged"


def test_a_new_limit_unseats_a_faster_champion_that_breaks_it(site, layered):
    site.train("a", seed=0, case=cases.open_batch)
    mix = 'serve = { "batch=1" = 2, "batch=8" = 1 }'
    site.configure(mix)
    site.one(layered())
    assert site.serving().record.winner.memory_bytes == 300 * MIB
    site.configure(mix, 'max-memory = "150MiB"')
    assert site.one(layered()).status == "promoted"
    assert site.serving().record.winner.memory_bytes <= 150 * MIB


@pytest.mark.parametrize("change", ["no longer allowed", "halves swapped"])
def test_a_quantized_champion_does_not_outlive_its_terms(site, layered, change):
    np.save(site.folder / "pictures.npy", stack := pictures(16))
    options = ['inputs = "pictures.npy"', "tolerance = 0.05", 'precision = "fp16,int8"']
    save(residual_network(), site.folder, "a")
    site.configure(*options)
    site.one(layered())
    champion = site.serving()
    assert champion.record.evidence.calibration_sets
    if change == "no longer allowed":
        site.configure(*options[:2])
    else:
        np.save(site.folder / "pictures.npy", np.roll(stack, 4, axis=0))
    assert site.one(layered()).status == "promoted"
    assert site.serving().fingerprint != champion.fingerprint


def test_a_champion_without_a_route_that_is_now_asked_for_gives_way(site, layered):
    site.one(layered(has_routes=True))
    site.configure('build_route = "-tile=odd"')
    site.one(layered(has_routes=True))
    assert site.serving().record.outcome.settings["-tile"] == "odd"


@pytest.mark.parametrize("fault", [None, "refusal", "stale weights"])
def test_new_weights_are_refitted_and_a_build_is_the_fallback(site, layered, fault):
    site.train("a", seed=0, case=cases.fp16_overflow)
    site.configure("refit = true", trials="trials = 4")
    site.one(layered())
    recipe = site.serving().record.winner.recipe
    site.train("a", seed=1, case=cases.fp16_overflow)
    result = site.one(layered(refit_fault=fault))
    record = site.serving().record
    assert (result.status, record.winner.recipe) == ("promoted", recipe)
    assert result.speedup is not None
    assert [trial.origin for trial in record.trials] == ["refit", *["replay"] * bool(fault)]
    assert len(site.builds) == bool(fault)
    assert Budget(Limits()).timeout_s(record.trials[:1]) == Budget(Limits()).timeout_s([])
    assert any("refit did not pass" in notice for notice in record.notices) == bool(fault)


def test_a_float_winner_is_replayed_whatever_the_8_bit_knobs_are_set_to(site, layered):
    np.save(site.folder / "pictures.npy", pictures(8))
    options = ('precision = "fp16,int8"', 'inputs = "pictures.npy"', "tolerance = 0.003")
    site.configure(*options, 'set = "quantize_attention=on"', trials="trials = 1")
    for outlier in (1.0, 2.0):
        save(residual_network(outlier=outlier), site.folder, "a")
        result = site.one(layered())
    assert (result.reason, len(site.builds)) == ("new weights", 1)
