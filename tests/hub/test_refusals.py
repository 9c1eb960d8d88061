"""What is not loaded by name is refused by its configuration, before any library is imported."""

import sys

import pytest

import tacticopt
from tacticopt.hub.processors import opened_preprocess
from tacticopt.store.store import Store
from tests.hub.checkpoints import write_json

BERT = {"model_type": "bert", "vocab_size": 9}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config": BERT | {"architectures": ["GPT2LMHeadModel"]}}, "generates"),
        (
            {"config": BERT | {"architectures": ["T5Model"], "is_encoder_decoder": True}},
            "generates",
        ),
        (
            {"config": BERT | {"architectures": ["BertForMultipleChoice"]}},
            "task that is not loaded",
        ),
        ({"config": BERT | {"vision_config": {}}}, "both texts and pictures"),
        ({"config": BERT, "preprocessor_config": {"sampling_rate": 16000}}, "takes sound"),
        ({"config": BERT | {"quantization_config": {"bits": 4}}}, "is quantized"),
        ({"config": BERT, "adapter_config": {"r": 8}}, "merge_and_unload"),
        ({"config": {"name": "x"}}, "no config.json of transformers"),
        ({"notes": {}}, "is a folder, not the model"),
    ],
)
def test_another_kind_of_model_gets_its_cure(command, tmp_path, files, message):
    for name, content in files.items():
        write_json(tmp_path / "saved" / f"{name}.json", **content)
    assert message in command("search", "saved", "--backend", "cpu", status=2).stderr


def test_a_damaged_configuration_is_named(command, tmp_path):
    (tmp_path / "config.json").write_text("{")
    assert "config.json of . is damaged" in command("search", ".", status=2).stderr


@pytest.mark.parametrize(
    ("model", "library", "requirement"),
    [
        ("hf:a/b", "huggingface_hub", "huggingface-hub>="),
        ("saved", "transformers", "transformers>="),
    ],
)
def test_a_missing_library_gets_its_command(
    command, tmp_path, monkeypatch, model, library, requirement
):
    (write_json(tmp_path / "saved/config.json", **BERT) / "vocab.txt").touch()
    monkeypatch.setitem(sys.modules, library, None)
    assert f"pip install '{requirement}" in command("search", model, status=3).stderr


@pytest.mark.xdist_group("hub")
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf:team/absent", "not in the Hugging Face cache"),
        ("hf:a b/c/d", "not a model's id"),
        ("team/absent", "write hf:team/absent"),
        ("hf:", "not a model's id"),
        ("hf:./absent", "no saved model at ./absent"),
    ],
)
def test_a_name_that_leads_nowhere_says_so(hub, tmp_path, name, message):
    with pytest.raises(tacticopt.TacticoptError, match=message):
        tacticopt.search(name, store=tmp_path)


def test_a_function_in_a_module_called_hf_is_still_one(tmp_path):
    assert opened_preprocess("hf:prepare", Store(tmp_path)) == "hf:prepare"
