"""Bisection, which repairs a precision where there is nothing to trace."""

import pytest

from tacticopt.tuning.strategy.tracing import Tracer
from tests.networks import fragile_chain, save
from tests.searching import Recorder


@pytest.fixture(autouse=True)
def _nothing_to_trace(monkeypatch):
    monkeypatch.setattr(Tracer, "tensors", lambda self, settings: ())


def origins(result):
    return [trial.origin for trial in result.record.trials]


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


@pytest.mark.parametrize("traits", [{"parallel_builds": 2}, {"faults": {"2": "refusal"}}], ids=str)
def test_bisection_outlasts_other_builds_beside_it_and_a_crash(search, layered, tmp_path, traits):
    result = search(layered(**traits), trials=30, path=save(fragile_chain(), tmp_path))
    assert result.record.winner.recipe.fp32_nodes == ("t8_node",)
