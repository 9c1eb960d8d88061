"""Forms in whole searches."""

import numpy as np
import onnx
import pytest
from onnx import helper

from tacticopt.report.summary import summary_text
from tacticopt.store.entry import Entry
from tacticopt.tuning.strategy.warm_start import WarmStart
from tests.fakes.formed import GROUPED_MS, FormedBackend
from tests.rewrites.forms.layers import Draft

# The two in the middle have like neighbours, and so one cut-out.
SLOW = "abcdef"
WIDENED = dict.fromkeys(SLOW, "wider_groups:32")


@pytest.fixture
def formed(tmp_path, noisy):
    return lambda **traits: FormedBackend(str(tmp_path), **traits)


@pytest.fixture
def network(tmp_path):
    def save(seed=0, groups=16, batch=1, prefix=""):
        draft, source = Draft(np.random.default_rng(seed), 64, [3, 3]), "x"
        draft.shape[0] = batch
        for name in SLOW:
            weight = draft.rng.standard_normal((64, 64 // groups, 1, 1)).astype("f") / 2
            operands = source, draft.stored(weight)
            source = draft.add(
                "Relu", draft.add("Conv", *operands, name=prefix + name, group=groups)
            )
        model = draft.model()
        model.graph.output[0].CopyFrom(helper.make_tensor_value_info(source, 1, draft.shape))
        model.graph.name = "network"
        onnx.save(model, path := tmp_path / f"network-{seed}.onnx")
        return path

    return save


def origins(record):
    return [trial.origin for trial in record.trials]


@pytest.mark.parametrize("parallel_builds", [1, 3])
def test_each_distinct_slow_layer_is_timed_once_and_the_winners_make_one_candidate(
    search, formed, network, parallel_builds
):
    backend = formed(parallel_builds=parallel_builds)
    result = search(backend, trials=4, path=network())
    record = result.record
    assert origins(record).index("forms") == max(2, parallel_builds)
    assert record.winner.recipe.forms == dict.fromkeys(SLOW, "wider_groups:64")
    assert sorted(backend.cutouts) == sorted(
        ["as written", "wider_groups:32", "wider_groups:64"] * 4
    )
    assert record.outcome.baselines["expert"].speedup.low > 5
    assert record.effort.forms_s > 0
    screen = " ".join(summary_text(Entry.read(result.entry), "tuned", "", str).split())
    assert "Forms wider_groups for 6 layers" in screen


def test_the_record_has_each_layers_form_and_its_least_time(search, formed, network):
    outcome = search(formed(), trials=3, path=network()).record.outcome
    layers = outcome.layers[outcome.lane]
    assert {layer.form for layer in layers} == {"wider_groups:64"}
    # The weights as the model has them, in FP16, through 16 MB a millisecond.
    assert [layer.floor_ms for layer in layers] == pytest.approx([64 * 4 * 2 / 16e6] * 6)


def test_like_layers_of_another_model_cost_no_build(search, formed, network):
    backend = formed()
    search(backend, trials=3, path=network())
    built = len(backend.cutouts)
    record = search(backend, trials=3, path=network(seed=1, prefix="other ")).record
    assert list(record.winner.recipe.forms.values()) == ["wider_groups:64"] * 6
    assert len(backend.cutouts) == built


@pytest.mark.parametrize("change", [{"version": "0.1"}, {"batch": 2}, "damage"])
def test_another_tensorrt_another_shape_or_a_damaged_file_is_timed_again(
    search, formed, network, tmp_path, change
):
    search(backend := formed(), trials=3, path=network())
    built = len(backend.cutouts)
    if change == "damage":
        for file in (tmp_path / "store" / "forms").glob("*/*.json"):
            file.write_text(file.read_text()[:-9])
    backend = formed(**change) if "version" in change else backend
    path = network(seed=1, **change if "batch" in change else {})
    assert search(backend, trials=3, path=path).record.winner.recipe.forms
    assert len(backend.cutouts) == 2 * built


def test_a_layer_that_loses_little_is_not_built(search, formed, network, monkeypatch):
    monkeypatch.setattr("tacticopt.tuning.forms.choice._SLOW_SHARE", 0.9)
    record = search(backend := formed(), trials=3, path=network()).record
    assert (backend.cutouts, record.winner.recipe.forms) == ([], {})


def test_forms_can_be_turned_off_and_the_expert_may_still_win(search, formed, network):
    recipe = search(formed(), trials=3, path=network()).record.winner.recipe
    earlier = WarmStart({"precision": "fp16"}, recipe=recipe)
    options = {"knobs": ["forms=off"], "warm_start": earlier}
    record = search(formed(), trials=3, path=network(seed=1), **options).record
    assert not any(trial.recipe.forms for trial in record.trials)
    assert record.outcome.baselines["expert"].standing == "eligible"


def test_a_night_replays_the_forms_without_timing_them(search, formed, network):
    earlier = search(backend := formed(), trials=3, path=network()).record
    start = WarmStart(earlier.outcome.settings, replays=True, recipe=earlier.winner.recipe)
    record = search(backend, path=network(seed=1), warm_start=start).record
    assert (origins(record), record.effort.forms_s) == (["replay"], 0)
    assert record.winner.recipe == earlier.winner.recipe


class TestWhereGroupsOf32AreFastest:
    @pytest.fixture(autouse=True)
    def fastest(self, monkeypatch):
        monkeypatch.setitem(GROUPED_MS, 32, 0.002)

    def test_they_win(self, search, formed, network):
        assert search(formed(), trials=3, path=network()).record.winner.recipe.forms == WIDENED

    @pytest.mark.parametrize("fault", ["refusal", "wrong"])
    def test_a_form_that_fails_alone_is_left_out(self, search, formed, network, fault):
        record = search(formed(fault_at_32=fault), trials=3, path=network()).record
        assert set(record.winner.recipe.forms.values()) == {"wider_groups:64"}

    def test_a_full_gpu_is_not_remembered(self, search, formed, network):
        search(formed(fault_at_32="full"), trials=3, path=network())
        record = search(formed(), trials=3, path=network(seed=1)).record
        assert record.winner.recipe.forms == WIDENED

    def test_the_gate_judges_them_in_the_whole_model(self, search, formed, network):
        backend = formed(fault_at_32="wrong", spares_cutouts=True)
        record = search(backend, trials=12, path=network()).record
        tried = [(t.status, len(t.recipe.forms)) for t in record.trials if t.origin == "forms"]
        assert tried == [("rejected", 6), ("rejected", 4)]
        assert not record.winner.recipe.forms
