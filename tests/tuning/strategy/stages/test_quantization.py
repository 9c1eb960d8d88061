"""Whole searches that allow 8 bits: what they build, what they spare, and what they say."""

import re

import numpy as np
import pytest

from tacticopt import InputError
from tacticopt.store.entry import Entry
from tests.cases import constant, node
from tests.fakes import layered as fake
from tests.networks import attention_block, pictures, residual_network, save, tokens, two_branches
from tests.searching import Recorder


def quantized_trials(result):
    return [t for t in result.record.trials if t.settings["precision"].startswith("int8")]


@pytest.fixture
def branches(search, layered, tmp_path):
    def run(precision="fp16,int8", trials=4, tolerance=0.02):
        inputs, path = {"x": tokens(32)}, save(two_branches(), tmp_path)
        options = {"inputs": inputs, "precision": precision, "tolerance": tolerance}
        return search(layered(), trials=trials, path=path, **options)

    return run


def test_one_build_repairs_the_node_whose_error_reaches_the_output(branches):
    result = branches()
    whole, repaired = quantized_trials(result)[:2]
    assert (whole.status, whole.recipe.unquantized) == ("rejected", ())
    assert (repaired.status, repaired.recipe.unquantized) == ("passed", ("cancelled_node",))
    assert repaired.predicted_error == pytest.approx(repaired.error, rel=0.3)
    assert result.settings["precision"] == "int8+fp16"
    assert "calibration" in result.record.calibration_method


def test_no_build_is_spent_on_a_recipe_that_would_pass_but_lose_its_lead(branches, monkeypatch):
    monkeypatch.setitem(fake.NODE_COSTS, "int8", 0.9)
    result = branches(tolerance=2.5e-3, trials=6)
    assert len(quantized_trials(result)) == 1
    assert result.settings["precision"] == "fp16"


def test_nothing_is_simulated_for_a_build_that_the_limit_rules_out(search, layered, tmp_path):
    options = {"inputs": {"x": tokens(8)}, "precision": "fp16,int8", "progress": Recorder()}
    record = search(layered(), trials=3, path=save(two_branches(), tmp_path), **options).record
    assert (record.trials[-1].status, record.effort.stopped_by) == ("rejected", "trials")
    assert not any("effect" in stage for stage in options["progress"].stages)


def test_slow_quantization_costs_one_build_and_never_a_slower_winner(branches, monkeypatch):
    monkeypatch.setitem(fake.NODE_COSTS, "int8", 0.99)
    without, allowed = branches("fp16", trials=3), branches(trials=4)
    assert len(quantized_trials(branches(trials=6))) == 1
    assert allowed.settings == without.settings
    assert any("no clear gain, so no more builds" in each for each in allowed.record.notices)


def test_the_advised_tolerance_gets_the_faster_engine_at_the_first_build(branches):
    notices = "".join(branches(tolerance=2.5e-3, trials=3).record.notices)
    ((gain, tolerance),) = re.findall(r"at ([\d.]+)x the winner's.*--tolerance (\S+)", notices)
    assert float(gain) > 1.5
    result = branches(tolerance=tolerance, trials=1)
    assert (result.record.winner.number, result.record.winner.origin) == (0, "inherited")
    assert result.settings["precision"] == "int8+fp16"


def test_a_task_gate_is_repaired_by_the_same_ranking(search, layered, tmp_path):
    options = {"inputs": {"x": tokens(256)}, "precision": "fp16,int8", "gates": ["top1"]}
    path = save(two_branches(), tmp_path)
    result = search(layered(), trials=5, path=path, tolerance="2%", **options)
    assert quantized_trials(result)[0].status == "rejected"
    assert "cancelled_node" in result.record.winner.recipe.unquantized


def test_attention_is_quantized_on_request_once_the_rest_has_passed(search, layered, tmp_path):
    options = {"inputs": {"x": tokens(16)}, "precision": "fp16,int8", "tolerance": 0.1}
    options |= {"trials": 6, "path": save(attention_block(), tmp_path)}
    unasked = quantized_trials(search(layered(), **options))
    assert {trial.settings["quantize_attention"] for trial in unasked} == {False}
    result = search(layered(), knobs=["quantize_attention=off,on"], **options)
    plain, with_attention = quantized_trials(result)[:2]
    assert [t.settings["quantize_attention"] for t in (plain, with_attention)] == [False, True]
    assert with_attention.predicted_error == pytest.approx(with_attention.error, rel=0.2)
    assert result.settings["quantize_attention"]


def test_a_search_without_quantization_has_none_of_its_knobs(search, layered):
    assert "quantize_attention" not in search(layered(), trials=1).settings
    with pytest.raises(InputError, match="only 8-bit engines"):
        search(layered(), knobs=["quantize_attention=on"])


def test_a_rewrite_that_lost_in_floats_is_taken_out_of_the_8_bit_engine(search, layered, tmp_path):
    options = {"inputs": {"image": pictures(16)}, "precision": "fp16,int8", "tolerance": 0.05}
    backend = layered(rewrite_gains={"fold_stem": 1.1, "drop_aliases": 0.97})
    settings = search(
        backend, trials=6, path=save(residual_network(), tmp_path), **options
    ).settings
    assert (settings["precision"], settings["fold_stem"]) == ("int8+fp16", False)


@pytest.mark.parametrize(("factor", "is_kept"), [(2.5, False), (1.01, True), (0.9, True)])
def test_the_first_8_bit_build_leaves_out_rewrites_that_clearly_lost(
    search, layered, tmp_path, factor, is_kept
):
    options = {"inputs": {"image": pictures(16)}, "precision": "fp16,int8", "tolerance": 0.05}
    backend = layered(rewrite_gains={"fold_stem": factor})
    result = search(backend, trials=4, path=save(residual_network(), tmp_path), **options)
    assert [trial.settings["fold_stem"] for trial in quantized_trials(result)] == [is_kept]
    assert result.settings["precision"] == "int8+fp16"


def test_quantization_leaves_out_the_noisy_layer_and_the_slow_one(search, layered, tmp_path):
    path = save(residual_network(outlier=2000), tmp_path)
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


def test_quantization_is_judged_on_inputs_that_did_not_calibrate_them(search, layered, tmp_path):
    inputs = {"image": np.concatenate([pictures(4), 20 * pictures(4, seed=1)])}
    path = save(residual_network(), tmp_path)
    result = search(layered(), 1000, path=path, inputs=inputs, precision="fp16,int8")
    first = next(t for t in result.record.trials if t.settings["precision"] == "int8+fp16")
    assert first.accuracy.worst.error > 0.5
    assert result.settings["precision"] == "fp16"


@pytest.mark.parametrize("inputs", [None, [{"image": pictures(4)}], [{"image": pictures(4)}] * 2])
def test_quantization_needs_two_different_real_batches(search, layered, tmp_path, inputs):
    path, progress = save(residual_network(), tmp_path), Recorder()
    with pytest.raises(InputError, match="int8 needs real --inputs"):
        search(layered(), path=path, inputs=inputs, precision="int8")
    result = search(
        layered(), 1, path=path, inputs=inputs, precision="fp16,int8", progress=progress
    )
    assert result.record.request.knobs == {"precision": ("fp16",)}
    assert any("left out" in notice for notice in progress.notices)


def test_quantization_is_judged_at_an_end_that_only_calibration_had(search, layered, tmp_path):
    inputs = [{"image": pictures(count, seed)} for seed, count in enumerate([1, 8, 4, 4])]
    options = {"inputs": inputs, "precision": "fp16,int8", "tolerance": 0.1}
    path, backend = (
        save(residual_network("batch"), tmp_path),
        layered(broken_batch={"int8+fp16": 1}),
    )
    assert search(backend, trials=3, path=path, **options).settings["precision"] == "fp16"


def test_quantization_keeps_in_fp32_what_fp16_had_to(search, layered, tmp_path):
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


def test_the_calibration_method_is_searched_on_one_graph_only(search, layered, tmp_path):
    path, progress = save(residual_network(outlier=40), tmp_path), Recorder()
    options = {"inputs": {"image": pictures(32)}, "precision": "int8+fp16", "tolerance": 0.1}
    backend = layered(rewrite_gains={"fold_stem": 1.1})
    search(backend, trials=12, path=path, progress=progress, **options)
    assert progress.stages.count("Calibrating for 8 bits") > 1
    assert progress.stages.count("Simulating max calibration") == 1
