"""What a search says about rewrites that its engine never had."""

from tacticopt.core import version
from tacticopt.core.records.request import Request
from tacticopt.rewrites import registry
from tacticopt.rewrites.applying import describe_model
from tests import cases
from tests.searching import Recorder

SPECS = {spec.knob: spec for spec in registry.REWRITES}


def test_a_cached_search_tells_of_new_rewrites(search, noisy, model, monkeypatch):
    path = model("plain")
    with monkeypatch.context() as earlier:
        earlier.setattr(registry, "REWRITES", registry.REWRITES[:-2])
        search(noisy(), trials=1, path=path)
        search(noisy(), path=path, progress=(unchanged := Recorder()))
    progress = Recorder()
    assert search(noisy(), path=path, progress=progress).status == "cached"
    (notice,) = progress.notices
    assert f"{version.__version__}, which has 2 more graph rewrites" in notice
    assert unchanged.notices == []


def test_a_failing_matcher_costs_only_its_own_rewrite(search, noisy, model, tmp_path, monkeypatch):
    monkeypatch.setattr(SPECS["tanh_gelu"].load(), "matches", lambda model: {}["axis"])
    strided = describe_model(cases.write(lambda rng: cases.convolution(rng, None), tmp_path))
    assert strided.rewrites["fold_stem"]
    assert "KeyError: 'axis'" in SPECS["tanh_gelu"].why_absent(strided, Request(), "tensorrt")
    path = model("plain")
    for status in ("tuned", "cached"):
        result = search(noisy(), trials=1, path=path, progress=(progress := Recorder()))
        assert (result.status, *result.record.model.unchecked_rewrites) == (status, "tanh_gelu")
        assert sum("left out: tanh_gelu" in notice for notice in progress.notices) == 1
