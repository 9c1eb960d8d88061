from dataclasses import replace

import pytest

from tests.fakes.noisy import NoisyBuilder

EXPERT = {"precision": "fp16", "avg_timing_iterations": 8, "min_timing_iterations": 1}


@pytest.fixture(autouse=True)
def _plain_flag(monkeypatch):
    build = NoisyBuilder.build_engine

    def unguarded_expert(self, graph, source, settings, folder, timing_cache, recipe):
        built = build(self, graph, source, settings, folder, timing_cache, recipe)
        is_expert = settings == self.__dict__.setdefault("first", settings)
        return replace(built, unguarded=("sin",) if is_expert and not recipe.fp32_nodes else ())

    monkeypatch.setattr(NoisyBuilder, "build_engine", unguarded_expert)


@pytest.mark.parametrize("options", [{"trials": 3}, {"trials": 1, "precision": "fp16"}])
def test_the_guarded_twin_wins_in_the_place_of_an_unguarded_expert(search, noisy, options):
    record = search(noisy(), **options).record
    assert record.winner.settings.items() >= EXPERT.items()
    assert record.winner.recipe.fp32_nodes == ("sin",)
    assert record.outcome.baselines["expert"].standing == "not allowed"
    assert any("1 node, such as 'sin'" in notice for notice in record.notices)


def test_with_no_build_left_for_the_twin_the_slower_default_wins(search, noisy):
    assert search(noisy(), trials=2).settings["precision"] == "tf32"
