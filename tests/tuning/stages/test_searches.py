"""What no builder flag reaches, each as a stage of a whole search."""

import json
import re

import numpy as np
import pytest

from tacticopt import InputError, NoAccurateEngineError
from tacticopt.core.recipe import NO_RECIPE, Site
from tacticopt.data.shapes import ShapeOptions
from tacticopt.store.entry import Entry
from tacticopt.tuning.stages.precision_fallback import _noisiest_first
from tacticopt.tuning.warm_start import WarmStart
from tests.cases import constant, node
from tests.fakes.layered import ALONE_MS, MIB
from tests.fakes.noisy import BUILD_S, COSTS_MS
from tests.networks import fragile_chain, pictures, residual_network, save
from tests.searching import Recorder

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


def test_bisection_finds_a_node_that_no_range_betrays(search, layered, tmp_path):
    backend = layered()
    result = search(backend, trials=30, path=save(fragile_chain(), tmp_path))
    assert result.record.winner.recipe.fp32_nodes == ("t8_node",)
    assert origins(result).count("mixed") <= 8
    builds = zip(backend.builds, origins(result), strict=True)
    assert all(build["replays"] == (origin == "mixed") for build, origin in builds)
    later = [t for t in result.record.trials if t.settings["workspace"] == "16MiB"]
    assert {t.recipe.fp32_nodes for t in later if t.settings["precision"] == "fp16"} == {
        ("t8_node",)
    }


def test_an_interrupted_bisection_goes_on_where_it_was(search, layered, tmp_path):
    path, backend = save(fragile_chain(), tmp_path), layered()
    with pytest.raises(KeyboardInterrupt):
        search(backend, trials=30, path=path, progress=Recorder(interrupt_after=5))
    record = search(backend, trials=30, path=path).record
    probes = [trial.recipe.fp32_nodes for trial in record.trials if trial.origin == "mixed"]
    assert len(set(probes)) == len(probes)
    assert record.winner.recipe.fp32_nodes == ("t8_node",)


def test_eight_bits_leave_out_the_noisy_layer_and_the_slow_one(search, layered, tmp_path):
    path = save(residual_network(outlier=300), tmp_path)
    inputs = {"image": pictures(32)}
    result = search(layered(), 1000, path=path, inputs=inputs, precision="fp16,int8")
    record, entry = result.record, Entry.read(result.entry)
    assert result.settings["precision"] == "int8+fp16"
    left_out = set(record.winner.recipe.unquantized)
    assert {"down1_node", "stem_node"} <= left_out
    assert left_out.isdisjoint({"up0_node", "down0_node", "up1_node"})
    assert record.outcome.baselines["expert"].verdict == "faster"
    assert (record.evidence.calibration_sets, record.evidence.input_sets) == (4, 4)
    checked = np.concatenate([arrays["image"] for arrays in entry.checked_sets()[0]])
    np.testing.assert_array_equal(checked, inputs["image"][np.arange(32) // 4 % 2 == 1])
    assert "calibration.json" in record.files
    assert entry.engine_files == ["model.engine"]


def test_of_equally_noisy_layers_those_with_small_tensors_are_left_out_first():
    def site(name, kind, size, work=0.0, partner=None):
        return Site(name, kind, 0, 1.0, {"int8": 1e-4}, work, partner=partner, size=size)

    sites = [
        site("early", "convolution", 6e6, 4e8),
        site("fused", "convolution", 8e5, 1.6e9),
        site("sum", "residual", 3e6, partner="fused"),
        site("late", "convolution", 8e5, 3.6e9),
        site("head", "product", 8e5, 6e7),
    ]
    order = [each.node for each in _noisiest_first(sites, "int8")]
    assert order == ["head", "late", "sum", "fused", "early"]


def test_eight_bits_are_judged_on_inputs_that_did_not_calibrate_them(search, layered, tmp_path):
    inputs = {"image": np.concatenate([pictures(4), 20 * pictures(4, seed=1)])}
    path = save(residual_network(), tmp_path)
    result = search(layered(), 1000, path=path, inputs=inputs, precision="fp16,int8")
    first = next(t for t in result.record.trials if t.settings["precision"] == "int8+fp16")
    assert first.accuracy.worst.error > 0.5
    assert result.settings["precision"] == "fp16"


def test_eight_bits_that_never_pass_are_accounted_for(search, layered, tmp_path):
    path, inputs = save(residual_network(), tmp_path), {"image": pictures(8)}
    result = search(layered(), path=path, inputs=inputs, precision="tf32,int8", tolerance=1e-5)
    assert any("No int8 candidate passed. The nearest: l2" in n for n in result.record.notices)
    (gain,) = re.findall(
        r"at ([\d.]+)x the winner's speed, with l2", "".join(result.record.notices)
    )
    assert float(gain) > 1


@pytest.mark.parametrize("inputs", [None, [{"image": pictures(4)}], [{"image": pictures(4)}] * 2])
def test_eight_bits_need_two_different_real_batches(search, layered, tmp_path, inputs):
    path, progress = save(residual_network(), tmp_path), Recorder()
    with pytest.raises(InputError, match="int8 needs real --inputs"):
        search(layered(), path=path, inputs=inputs, precision="int8")
    result = search(
        layered(), 1, path=path, inputs=inputs, precision="fp16,int8", progress=progress
    )
    assert result.record.request.knobs == {"precision": ("fp16",)}
    assert any("left out" in notice for notice in progress.notices)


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


@pytest.mark.parametrize("traits", [{"parallel_builds": 2}, {"faults": {"2": "refusal"}}], ids=str)
def test_bisection_outlasts_other_builds_beside_it_and_a_crash(search, layered, tmp_path, traits):
    result = search(layered(**traits), trials=30, path=save(fragile_chain(), tmp_path))
    assert result.record.winner.recipe.fp32_nodes == ("t8_node",)


def test_eight_bits_are_judged_at_an_end_that_only_calibration_had(search, layered, tmp_path):
    inputs = [{"image": pictures(count, seed)} for seed, count in enumerate([1, 8, 4, 4])]
    options = {"inputs": inputs, "precision": "fp16,int8", "tolerance": 0.1}
    path, backend = (
        save(residual_network("batch"), tmp_path),
        layered(broken_batch={"int8+fp16": 1}),
    )
    assert search(backend, trials=3, path=path, **options).settings["precision"] == "fp16"


def test_eight_bits_keep_in_fp32_what_fp16_had_to(search, layered, tmp_path):
    network = residual_network()
    network.graph.node[-1].output[0] = "raw"
    steps = (("Add", "raw", "two", "moved"), ("Mul", "moved", "big", "huge"))
    steps += (("Div", "huge", "big", "y"),)
    network.graph.node.extend(node(op, [a, b], result) for op, a, b, result in steps)
    network.graph.initializer.extend([constant("two", 2), constant("big", 6e4)])
    network.graph.output[0].name = "y"
    options = {"inputs": {"image": pictures(16)}, "precision": "fp16,int8", "tolerance": 0.05}
    result = search(layered(), trials=10, path=save(network, tmp_path), **options)
    assert result.settings["precision"] == "int8+fp16"
    assert "huge_node" in result.record.winner.recipe.fp32_nodes


def test_a_longer_search_goes_on_splicing_on_the_surveys_cache(search, layered):
    backend = layered(steers_tactics=True)
    survey = search(backend, trials=5).record.trials[2]
    assert (survey.origin, len(survey.recipe.tactics)) == ("survey", len(COSTS_MS))
    builds = zip(origins(search(backend, trials=7)), backend.builds, strict=True)
    assert [build["replays"] for origin, build in builds if origin == "runners-up"] == [True] * 2


def test_a_baseline_without_the_route_that_was_asked_for_cannot_win(search, layered):
    result = search(layered(has_routes=True), trials=3, build_routes="-tile=odd")
    assert result.settings["-tile"] == "odd"
