"""A model's saved settings give the tokens and the classes that its library gives."""

import shutil

import pytest

from tacticopt.data.texts.tokens import Encoder
from tacticopt.hub.checkpoint import open_checkpoint
from tacticopt.hub.kinds import kind_of
from tacticopt.hub.recipes import read_recipes
from tests.hub.checkpoints import sentences, write_json

pytestmark = pytest.mark.xdist_group("hub")

TEXTS = [*sentences(4, 50), "good [SEP] bad [MASK]"]
SETTINGS = "sentence_bert_config.json"


@pytest.fixture
def folder(hub, tmp_path):
    return shutil.copytree(hub.sentiment, tmp_path / "saved")


def recipes(folder):
    return read_recipes(open_checkpoint(folder))


def tokens(folder, samples):
    encoder = Encoder(text := recipes(folder).text)
    return encoder.padded(encoder.encode(samples, text.longest))["ids"].tolist()


def embedder(folder, **settings):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(str(folder)).save(str(saved := folder / "own"), create_model_card=False)
    return write_json(saved / SETTINGS, **settings)


@pytest.mark.parametrize("splits", [False, True])
def test_special_tokens_in_a_text_are_split_if_the_tokenizer_does(folder, splits):
    from transformers import AutoTokenizer

    write_json(folder / "tokenizer_config.json", split_special_tokens=splits)
    expected = AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, truncation=True)
    assert tokens(folder, list(zip(TEXTS))) == expected["input_ids"]


@pytest.mark.parametrize(
    ("kind", "positions", "padding", "longest"),
    [("bert", 34, 0, 34), ("roberta", 34, 1, 32), ("roberta", 40, 0, 39), ("mpnet", 40, 0, 38)],
)
def test_a_text_may_fill_the_models_positions(folder, kind, positions, padding, longest):
    write_json(folder / "tokenizer_config.json", model_max_length=512)
    config = {"model_type": kind, "max_position_embeddings": positions, "pad_token_id": padding}
    assert recipes(write_json(folder / "config.json", **config)).text.longest == longest


def test_a_cross_encoder_keeps_its_prompt_and_limit(folder):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(str(folder), prompts={"q": "very "}, default_prompt_name="q")
    model.save(str(saved := folder / "own"), create_model_card=False)
    write_json(saved / SETTINGS, processing_kwargs={"text": {"max_length": 20}})
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    expected = CrossEncoder(str(saved)).preprocess(pairs, prompt="very ")["input_ids"]
    assert tokens(saved, pairs) == expected.tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"processing_kwargs": {"text": {"max_length": 9, "truncation": True}}},
        {"processing_kwargs": {"text": {"max_length": 20}, "common": {"max_length": 9}}},
        {"tokenizer_args": {"model_max_length": 9}, "max_seq_length": 20},
        {"max_seq_length": 9},
    ],
)
def test_an_embedder_keeps_its_limit(folder, settings):
    from sentence_transformers import SentenceTransformer

    saved = embedder(folder, **settings)
    expected = SentenceTransformer(str(saved)).preprocess(TEXTS)["input_ids"]
    assert tokens(saved, list(zip(TEXTS))) == expected.tolist()


def test_another_setting_needs_arrays(folder):
    from tacticopt.hub.networks import load_network

    saved = embedder(folder, processing_kwargs={"text": {"add_special_tokens": False}})
    cause, cure = recipes(saved).refusal
    assert "add_special_tokens=False" in cause
    assert ".npz" in cure
    checkpoint = open_checkpoint(saved)
    assert "input_ids" in load_network(checkpoint, kind_of(checkpoint), None).inputs


@pytest.mark.parametrize("count", [2, 12])
def test_classes_without_names_have_the_librarys(hub, tmp_path, count):
    from transformers import BertConfig

    config = BertConfig(num_labels=count, architectures=["BertForSequenceClassification"])
    config.save_pretrained(tmp_path)
    assert recipes(tmp_path).classes == config.label2id
