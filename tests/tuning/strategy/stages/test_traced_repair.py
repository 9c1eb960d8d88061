"""Repair by tracing, in whole searches."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tacticopt import BackendError, NoAccurateEngineError
from tacticopt.backends.matching import stored_plan
from tacticopt.core.records.recipe import NO_RECIPE, Recipe
from tacticopt.report.summary import summary_text
from tacticopt.store.entry import Entry
from tacticopt.tuning.strategy.proposal import Proposal
from tacticopt.tuning.strategy.stages import order, precision_fallback
from tacticopt.tuning.strategy.stages.precisions import GuardedExpert
from tacticopt.tuning.strategy.tracing import Tracer
from tacticopt.tuning.strategy.warm_start import WarmStart
from tests.cases import node
from tests.networks import fragile_chain, residual_network, save
from tests.report.pages import page_of
from tests.searching import Recorder

MISFUSED = {"misfused": ("down1_node",)}


@pytest.fixture
def chain(tmp_path):
    return save(fragile_chain(), tmp_path)


@pytest.fixture
def network(tmp_path):
    return save(residual_network(), tmp_path)


def origins(record):
    return [trial.origin for trial in record.trials]


def test_one_trace_finds_the_block_and_bisection_shrinks_it(search, layered, chain):
    result = search(layered(), trials=5, path=chain)
    record = result.record
    assert origins(record) == ["expert", "default", "trace", "repair", "mixed"]
    assert record.trials[3].recipe.fp32_nodes == ("twice_node", "t8_node")
    assert record.winner.recipe.fp32_nodes == ("t8_node",)
    assert record.cause.startswith("FP16 loses accuracy in the block that ends at 't8_node', where")
    screen = " ".join(summary_text(Entry.read(result.entry), "tuned", "", str).split())
    assert f"Cause {record.cause} In FP32 t8_node" in screen
    assert record.cause in page_of(record).sections["gain"]


@pytest.mark.parametrize("parallel_builds", [1, 4])
def test_a_wrong_fusion_is_prevented_before_anything_else_is_built(
    search, layered, network, parallel_builds
):
    gains = {"drop_aliases": 0.95, "fold_stem": 0.9}
    traits = {"rewrite_gains": gains, "parallel_builds": parallel_builds, "has_broken_bf16": True}
    backend = layered(**MISFUSED, **traits)
    result = search(backend, trials=5, path=network)
    record = result.record
    assert origins(record) == ["expert", "default", "opening", "trace", "repair"]
    assert (record.winner.number, result.settings["precision"]) == (4, "fp16")
    assert record.winner.recipe == Recipe(barriers=("down0_node", "down1_node"))
    assert "wrongly fuses a Conv with the Add behind it" in record.cause
    plan = stored_plan(result.entry, record, ())
    assert list(backend.runtime().open(plan).run(Entry.read(result.entry).workload()[0][0])) == [
        "logits"
    ]


@pytest.mark.parametrize(("few", "probes"), [(1, []), (2, [("down1_node",)])])
def test_a_repair_that_costs_no_time_is_shrunk_only_if_it_is_small(
    search, layered, network, monkeypatch, few, probes
):
    monkeypatch.setattr(precision_fallback, "_FEW_NODES", few)
    trials = search(layered(**MISFUSED), trials=7, path=network).record.trials
    assert [trial.recipe.barriers for trial in trials if trial.origin == "mixed"] == probes


def test_the_set_that_fails_is_the_one_that_is_traced(search, layered, tmp_path):
    model = fragile_chain(6, 3)
    model.graph.node.insert(0, node("Relu", ["x"], "t0"))
    model.graph.input[0].name = "x"
    sets = np.random.default_rng(0).normal(size=(7, 8, 32)).astype("f")
    sets[np.arange(7) != 3] = -1
    inputs = [{"x": each} for each in sets]
    record = search(layered(), trials=4, path=save(model, tmp_path), inputs=inputs).record
    assert record.winner.recipe.fp32_nodes == ("twice_node", "t4_node")


def test_rounding_that_adds_up_is_named_as_such(search, layered, tmp_path):
    path = save(fragile_chain(24, None), tmp_path)
    record = search(layered(), trials=5, path=path, tolerance=1.2e-3).record
    assert record.winner.origin == "repair"
    assert record.cause.startswith("FP16's rounding adds up over 24 blocks")


def test_a_search_with_no_engine_says_what_the_trace_showed(search, layered, network):
    backend = layered(broken_batch={"fp16": 4})
    with pytest.raises(NoAccurateEngineError, match="FP16 loses accuracy in the block"):
        search(backend, trials=3, path=network, precision="fp16")


def test_no_trace_is_built_without_a_build_left_for_its_repair(search, layered, chain):
    assert "trace" not in origins(search(layered(), trials=3, path=chain).record)


def test_a_resumed_search_does_not_trace_again(search, layered, chain):
    with pytest.raises(KeyboardInterrupt):
        search(layered(), trials=4, path=chain, progress=Recorder(interrupt_after=3))
    record = search(layered(), trials=4, path=chain).record
    assert origins(record) == ["expert", "default", "trace", "repair"]


def test_bisection_takes_over_from_a_trace_that_fails(search, layered, chain, monkeypatch):
    def fail(*_):
        raise BackendError("It failed.")

    monkeypatch.setattr(Tracer, "repairs", fail)
    record = search(layered(), trials=14, path=chain).record
    assert origins(record).count("trace") == 1
    assert record.winner.recipe.fp32_nodes == ("t8_node",)
    assert "bisection" in record.cause


def test_a_refit_keeps_the_repair_and_its_cause(search, layered, network, tmp_path):
    first = search(layered(**MISFUSED), trials=4, path=network)
    plan, recipe = stored_plan(first.entry, first.record, ()), first.record.winner.recipe
    warm_start = WarmStart(first.settings, replays=True, recipe=recipe, refittable=plan)
    retrained = save(residual_network(seed=1), tmp_path, "retrained")
    record = search(layered(**MISFUSED), path=retrained, warm_start=warm_start).record
    assert origins(record) == ["refit"]
    assert (record.winner.recipe.barriers, record.cause) == (recipe.barriers, first.record.cause)


def test_an_inherited_repair_needs_no_trace(search, layered, network):
    warm_start = WarmStart({"precision": "fp16"}, recipe=Recipe(barriers=("down1_node",)))
    record = search(layered(**MISFUSED), trials=6, path=network, warm_start=warm_start).record
    assert {"trace", "repair", "mixed"}.isdisjoint(origins(record))
    assert record.winner.recipe == warm_start.recipe


@pytest.fixture
def forms(monkeypatch):
    """A stage that gives the first accurate FP16 engine these forms."""
    given = {"nowhere": "aligned:8"}

    def propose(history, analysis):
        leader = history.leader_in("fp16")
        if leader and not any(each.recipe.forms for each in (*history.trials, *history.pending)):
            yield Proposal(leader.settings, "opening", recipe=replace(leader.recipe, forms=given))

    stages = list(order.STAGES)
    stages.insert(stages.index(GuardedExpert()) + 1, SimpleNamespace(propose=propose))
    monkeypatch.setattr(order, "STAGES", stages)
    return given


@pytest.mark.parametrize("parallel_builds", [1, 4])
def test_later_stages_keep_the_leaders_forms(search, layered, chain, forms, parallel_builds):
    backend = layered(form_gain=0.5, parallel_builds=parallel_builds)
    record = search(backend, trials=14, path=chain).record
    assert record.winner.recipe == Recipe(("t8_node",), forms=forms)


def test_forms_that_spoil_an_engine_are_repaired_too(search, layered, network, forms):
    backend = layered(**MISFUSED, misfuses_only_in_forms=True, form_gain=0.5)
    record = search(backend, trials=7, path=network).record
    assert origins(record)[2:] == ["opening", "trace", "repair", "mixed", "opening"]
    assert record.trials[-1].recipe == Recipe(forms=forms, barriers=("down1_node",))


def test_a_precision_that_failed_to_load_is_not_built_again(search, layered, chain):
    record = search(layered(has_broken_bf16=True), trials=20, path=chain).record
    (bf16,) = (trial for trial in record.trials if trial.settings["precision"] == "bf16")
    assert bf16.failed_to_load
    assert bf16.number > origins(record).index("repair")


def test_each_rewrite_is_toggled_once_however_many_steps_a_repair_has(search, layered, tmp_path):
    model = fragile_chain()
    model.graph.node[0].input[1] = "alias"
    model.graph.node.insert(0, node("Identity", ["w0"], "alias"))
    backend = layered(rewrite_gains={"drop_aliases": 0.9})
    record = search(backend, trials=30, path=save(model, tmp_path)).record
    toggles = [t for t in record.trials if t.origin == "opening" and t.recipe != NO_RECIPE]
    assert len({repr(trial.settings) for trial in toggles}) == len(toggles) > 1
    assert record.winner.recipe.fp32_nodes == ("t8_node",)
