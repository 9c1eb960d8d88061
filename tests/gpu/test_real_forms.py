"""Forms on a real GPU: their answers, and their choice by a search."""

import numpy as np
import pytest

import tacticopt as library
from tacticopt.core.records.recipe import Recipe
from tacticopt.rewrites.forms.registry import FORMS
from tests import cases
from tests.networks import save
from tests.rewrites.forms.layers import layer_with

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", FORMS)
def test_a_form_in_fp16_is_near_its_layer(built, needs_attention, tmp_path, name):
    if name == "padded_heads":
        needs_attention()
    path, form = layer_with(name, tmp_path)
    _, accuracy, _ = built(path, {"precision": "fp16"}, Recipe(forms={"layer": form}))
    assert accuracy.passed, accuracy


def long_convolution(seed):
    """As in wav2vec2's positional embedding."""
    weight = cases.weight(np.random.default_rng(seed), "w", (768, 48, 128), std=0.01)
    node = cases.node("Conv", ["x", "w"], "y", group=16, pads=[64, 63])
    ends = [cases.value("x", [2, 768, 500])], [cases.value("y", [2, 768, 500])]
    return cases.model([node], *ends, [weight])


def test_a_search_times_a_slow_layers_forms_once_for_every_model(tmp_path, sources):
    store, written = tmp_path / "store", []
    for seed in range(2):
        path = save(long_convolution(seed), tmp_path, f"weights-{seed}")
        options = {"precision": "fp16", "tactic_sources": sources, "trials": 5}
        record = library.search(path, store=store, **options).record
        written.append({file: file.read_bytes() for file in store.glob("forms/*/*.json")})
        assert record.accuracy.passed
    assert len(written[0]) == 1
    assert written[1] == written[0]
    (times,) = written[0].values()
    assert b"windows:4" in times
