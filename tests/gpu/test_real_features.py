"""Each builder feature through a whole search and `load`, on a real GPU."""

from pathlib import Path

import numpy as np
import pytest

import tacticopt as library
from tacticopt.store.entry import Entry
from tests.cases import constant, model, node, value
from tests.gpu.reference import reference
from tests.networks import pictures, residual_network, save

pytestmark = pytest.mark.gpu

LACKS = (" needs ", "no DLA", "no preview", "in the format")


@pytest.mark.parametrize(
    "features",
    [
        {"sparsity": True},
        {"version_compatible": True},
        {"hardware_compatibility": "ampere+"},
        {"refit": True},
        {"strip_weights": True},
        {"weight_budget": "0%"},
        {"input_formats": "hwc"},
        {"input_formats": "hwc8", "input_types": "fp16"},
        {"input_formats": "chw32", "input_types": "fp16"},
        {"layer_precisions": ["*=fp32", "up*=fp16"]},
        {"preview": "+fasterDynamicShapes0805"},
        {"dla_core": 0, "gpu_fallback": True},
    ],
    ids=str,
)
def test_the_stored_engine_has_the_feature_and_is_accurate(tmp_path, sources, features):
    path, inputs = save(residual_network(), tmp_path), {"image": pictures(4)}
    try:
        library.search(path, store=tmp_path, trials=1, tactic_sources=sources, **features)
    except library.InputError as error:
        if not any(words in error.cause for words in LACKS):
            raise
        pytest.skip(error.cause)
    with library.load(path, tmp_path) as engine:
        found = engine({"image": inputs["image"].astype(engine.inputs[0].dtype)})["logits"]
    np.testing.assert_allclose(found, reference(path, inputs)["logits"], atol=2e-2)


def test_a_rebuild_refits_the_engine(tacticopt, tmp_path, sources):
    (manifest := tmp_path / "tacticopt.toml").write_text(
        f'store = "store"\n[[models]]\npath = "network.onnx"\nrefit = true\ntrials = 3\n'
        f'allow_made_up_inputs = true\ntactic_sources = "{sources or ""}"\n'
    )
    for seed in range(2):
        save(residual_network(seed=seed), tmp_path)
        (result,) = tacticopt("rebuild", manifest, "--json").json["models"]
    trials = Entry.read(Path(result["entry"])).record.trials
    assert [(trial.origin, trial.status) for trial in trials] == [("refit", "passed")]


def test_a_search_of_pruned_weights_tries_sparse_kernels(tmp_path, sources):
    weights = np.random.default_rng(0).normal(0, 0.05, (256, 256, 1, 1)).astype("f")
    weights[:, ::2] = 0
    ends = [value("x", [4, 256, 16, 16])], [value("y", [4, 256, 16, 16])]
    path = save(model([node("Conv", ["x", "w"], "y")], *ends, [constant("w", weights)]), tmp_path)
    result = library.search(
        path, store=tmp_path, trials=4, precision="fp16", tactic_sources=sources
    )
    sparse = [trial for trial in result.record.trials if trial.settings.get("sparse_weights")]
    assert {trial.status for trial in sparse} == {"passed"}
