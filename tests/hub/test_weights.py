"""A folder is known by the weights that its library would load, whatever they are called."""

import json

import pytest

from tacticopt.core.errors import InputError
from tacticopt.core.hub_names import HubName
from tacticopt.hub import checkpoint
from tacticopt.hub.checkpoint import Checkpoint, open_checkpoint

INDEX = "model.safetensors.index.json"
LAYOUTS = [
    ("ema.safetensors", {"config.json": {"transformers_weights": "ema.safetensors"}}),
    ("ema/a.safetensors", {"config.json": {"transformers_weights": "ema/a.safetensors"}}),
    ("parts/a.safetensors", {INDEX: {"weight_map": {"w": "parts/a.safetensors"}}}),
    (
        "parts/a.safetensors",
        {
            "config.json": {"transformers_weights": "ema.safetensors.index.json"},
            "ema.safetensors.index.json": {"weight_map": {"w": "parts/a.safetensors"}},
        },
    ),
]
IN_A_MODULE = {"model.safetensors": "", "modules.json": [{"path": ""}, {"path": "head"}]}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("weights", "files"), [*LAYOUTS, ("head/query/model.safetensors", IN_A_MODULE)]
)
def test_new_weights_make_another_model(tmp_path, weights, files):
    saved = open_checkpoint(write(tmp_path, {"config.json": {}, weights: 1} | files))
    assert saved.with_weights() == tmp_path
    before = saved.source
    assert open_checkpoint(write(tmp_path, {"checkpoint-9/model.safetensors": 1})).source == before
    assert open_checkpoint(write(tmp_path, {weights: 2})).source != before


@pytest.mark.parametrize(("weights", "files"), LAYOUTS)
def test_named_weights_are_fetched(tmp_path, monkeypatch, weights, files):
    asked = []
    monkeypatch.setattr(checkpoint, "_download", lambda _, patterns: asked.extend(patterns))
    Checkpoint("hf:a/b", HubName("a/b"), fetched=write(tmp_path, files)).with_weights()
    assert weights in asked


def test_a_named_pickle_needs_trust(tmp_path):
    config = {"transformers_weights": "adapter_model.bin"}
    write(tmp_path, {"config.json": config, "model.safetensors": 1, "adapter_model.bin": 1})
    with pytest.raises(InputError, match="a pickle can run code"):
        open_checkpoint(tmp_path).with_weights()
    assert open_checkpoint(tmp_path, is_trusted=True).with_weights() == tmp_path
