"""What every stage must do, at every point of a search that reaches them all."""

from itertools import islice
from types import SimpleNamespace

import pytest

from tacticopt.tuning.strategy.stages import order
from tests.networks import pictures, residual_network, save


def checked(stage, calls):
    def propose(history, analysis):
        proposals = list(islice(stage.propose(history, analysis), 100))
        assert len(proposals) < 100, f"{stage} has no end"
        assert proposals == list(stage.propose(history, analysis)), f"{stage} keeps state"
        for each in proposals:
            assert each.settings.keys() == history.space.start.keys(), stage
            assert history.space.allows(each.settings), stage
            assert not any(map(each.repeats, history.trials)), f"{stage} repeats a trial"
        calls.append((stage, len(proposals)))
        return iter(proposals)

    return SimpleNamespace(propose=propose)


@pytest.mark.parametrize("parallel_builds", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_a_stage_keeps_no_state_and_proposes_only_what_is_new_and_allowed(
    search, layered, tmp_path, monkeypatch, parallel_builds
):
    stages, calls = order.STAGES, []
    monkeypatch.setattr(order, "STAGES", [checked(stage, calls) for stage in stages])
    gains = {"fold_stem": 0.9, "drop_aliases": 1.05}
    backend = layered(
        steers_tactics=True, has_routes=True, rewrite_gains=gains, parallel_builds=parallel_builds
    )
    options = {"inputs": {"image": pictures(8)}, "precision": "fp16,int8", "tolerance": 0.05}
    record = search(backend, trials=40, path=save(residual_network(), tmp_path), **options).record
    assert {stage for stage, _ in calls} == set(stages)
    assert (record.outcome.settings["fold_stem"], record.outcome.settings["drop_aliases"]) == (
        True,
        False,
    )
