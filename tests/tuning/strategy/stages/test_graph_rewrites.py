"""Graph rewrites in a whole search: their order, the blame for a miss, and their calibration."""

from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import onnx_ir as ir
import pytest

from tacticopt.core.records.recipe import Calibration
from tacticopt.rewrites import registry
from tacticopt.rewrites.match.patterns import nodes_of
from tacticopt.rewrites.registry import RewriteSpec
from tacticopt.tuning.strategy.warm_start import WarmStart
from tests.fakes.layered import _Session
from tests.networks import pictures, residual_network, save

EXACT = {"drop_aliases": 0.95, "fold_stem": 0.9}


@pytest.fixture
def network(tmp_path):
    return save(residual_network(), tmp_path)


@pytest.fixture
def add_rewrite(monkeypatch):
    """Registers the rewrite `new`, which multiplies the head's weight by a factor."""

    def add(factor, exact):
        def apply(model, request):
            weight = next(nodes_of(model, "Gemm")).inputs[1]
            if factor != 1:
                weight.const_value = ir.tensor(weight.const_value.numpy() * factor)

        class Spec(RewriteSpec):
            def load(self):
                return SimpleNamespace(matches=lambda model: True, apply=apply)

        spec = Spec("new", "", "", "", exact=exact)
        monkeypatch.setattr(registry, "REWRITES", (*registry.REWRITES, spec))

    return add


def switched_on(trial):
    return {name for name, value in trial.settings.items() if value is True}


@pytest.mark.parametrize("parallel_builds", [1, 4])
def test_exact_rewrites_follow_the_baselines_together_and_inexact_ones_next(
    search, layered, network, add_rewrite, parallel_builds
):
    add_rewrite(1.001, exact=False)
    backend = layered(rewrite_gains=EXACT | {"new": 0.8}, parallel_builds=parallel_builds)
    record = search(backend, trials=4, path=network).record
    assert list(map(switched_on, record.trials)) == [set(), set(), set(EXACT), {*EXACT, "new"}]
    assert record.winner.number == 3
    assert record.outcome.gains["rewrites"] == pytest.approx(1 / (0.95 * 0.9 * 0.8), rel=0.1)
    assert any("new is an approximation" in notice for notice in record.notices)


def test_an_inexact_rewrite_takes_the_blame_for_a_miss_and_not_the_precision(
    search, layered, network, add_rewrite
):
    add_rewrite(1.5, exact=False)
    backend, earlier = layered(rewrite_gains=EXACT | {"new": 0.8}), {"precision": "int8+fp16"}
    options = {"inputs": {"image": pictures(16)}, "precision": "fp16,int8", "tolerance": 0.05}
    warm_start = WarmStart(earlier | {"new": True})
    record = search(backend, trials=12, path=network, warm_start=warm_start, **options).record
    first, *later = (t for t in record.trials if t.settings["precision"] == "int8+fp16")
    assert (first.status, switched_on(first)) == ("rejected", {"new"})
    assert (later[0].status, switched_on(later[0])) == ("passed", set(EXACT))
    assert record.outcome.settings["precision"] == "int8+fp16"
    assert not any(t.settings["new"] for t in record.trials if t.origin in ("mixed", "leave-out"))


@pytest.mark.parametrize("factor", [1.5, None], ids=["wrong", "crashing"])
def test_one_bad_rewrite_does_not_cost_the_others(search, layered, network, add_rewrite, factor):
    add_rewrite(factor, exact=True)
    record = search(layered(rewrite_gains=EXACT | {"new": 0.8}), trials=6, path=network).record
    assert record.trials[2].status == ("rejected" if factor else "failed")
    assert factor or "--set new=off" in record.trials[2].failure
    assert (switched_on(record.winner), record.winner.settings["precision"]) == (set(EXACT), "fp16")


def test_the_last_resort_is_built_without_rewrites_that_wander(
    search, layered, network, monkeypatch
):
    run, calls = _Session.run, count()

    def faulty(session, inputs):
        settings = session.opened.settings
        error = {"fp16": 0.5, "tf32": 0.015}.get(settings["precision"], 0)
        error += 0.2 * settings["fold_stem"] * (next(calls) % 2)
        return {name: array * (1 + error) for name, array in run(session, inputs).items()}

    monkeypatch.setattr(_Session, "run", faulty)
    winner = search(layered(rewrite_gains=EXACT), trials=2, path=network).record.winner
    assert (winner.settings["precision"], switched_on(winner)) == ("fp32", set())


def test_rewrites_that_lose_together_are_taken_away_one_by_one(search, layered, network):
    backend = layered(rewrite_gains={"drop_aliases": 1.5, "fold_stem": 0.9})
    assert switched_on(search(backend, trials=4, path=network).record.winner) == {"fold_stem"}


def test_a_rewrite_that_changes_nothing_costs_no_build(search, layered, network, add_rewrite):
    add_rewrite(1.0, exact=True)
    record = search(layered(rewrite_gains=EXACT | {"new": 1.0}), trials=30, path=network).record
    assert [trial.settings["new"] for trial in record.trials].count(False) == 2


def test_the_rewritten_graph_is_the_one_that_is_calibrated(search, layered, network):
    options = {"inputs": {"image": pictures(16)}, "precision": "fp16,int8", "tolerance": 0.05}
    result = search(layered(rewrite_gains=EXACT), trials=4, path=network, **options)
    assert (result.settings["precision"], result.settings["fold_stem"]) == ("int8+fp16", True)
    stem = Calibration.read(result.entry / "calibration.json").sites[0]
    assert (stem.node, len(stem.peaks)) == ("stem_node", 4 * 2 * 2)


@pytest.mark.parametrize(
    "again", [{"force": True}, {"trials": 4}, {"knobs": ["new=on"]}, {"tolerance": 0.02}], ids=str
)
def test_a_stored_description_hides_no_later_rewrite(search, layered, network, add_rewrite, again):
    backend = layered(rewrite_gains={"new": 0.8})
    assert "new" not in search(backend, trials=2, path=network).record.model.rewrites
    add_rewrite(1.0, exact=True)
    assert search(backend, trials=2, path=network).status == "cached"
    assert search(backend, **{"trials": 3, "path": network} | again).settings["new"] is True


def test_a_rewrite_that_learned_a_pattern_is_offered_too(search, layered, network, monkeypatch):
    backend, specs = layered(rewrite_gains=EXACT), registry.REWRITES
    with monkeypatch.context() as patch:
        blind = (replace(s, module="fuse_qkv") if s.knob == "fold_stem" else s for s in specs)
        patch.setattr(registry, "REWRITES", tuple(blind))
        assert not search(backend, trials=2, path=network).record.model.rewrites["fold_stem"]
    assert search(backend, trials=3, path=network, force=True).settings["fold_stem"]
