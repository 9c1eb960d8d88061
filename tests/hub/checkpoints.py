"""Tiny random models, saved by their own libraries, and a Hub cache on disk that holds some."""

import csv
import hashlib
import json
import os
import shutil
from importlib.util import find_spec
from random import Random
from types import SimpleNamespace

import pytest

# The names that the manual uses.
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DETR = "facebook/detr-resnet-50"

WORDS = ("good", "bad", "film", "fine", "dull", "long", "warm", "slow", "a", "very", ",", ".")
VOCABULARY = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS)
LONGEST = 32
# Not in sorted order, so that a label's number shows where it came from.
CLASSES = {0: "POSITIVE", 1: "NEGATIVE"}
CONVNEXT = {
    "image_processor_type": "ConvNextImageProcessor",
    "size": {"shortest_edge": 32},
    "image_mean": [0.1, 0.2, 0.3],
    "image_std": [0.25, 0.25, 0.25],
}
TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


def sentences(count, longest=20):
    chance = Random(0)
    return [
        " ".join(chance.choices(WORDS[:-2], k=chance.randint(3, longest))) for _ in range(count)
    ]


def write_reviews(path, count=40):
    with path.open("w", newline="") as file:
        rows = ((text, CLASSES[at % 2].lower()) for at, text in enumerate(sentences(count)))
        csv.writer(file).writerows([("text", "label"), *rows])
    return path


def save_bert(folder, head="BertForSequenceClassification", seed=0):
    import torch
    import transformers

    torch.manual_seed(seed)
    sizes = {"vocab_size": len(VOCABULARY), "max_position_embeddings": LONGEST, **TINY}
    config = transformers.BertConfig(id2label=CLASSES, initializer_range=0.5, **sizes)
    getattr(transformers, head)(config).save_pretrained(folder)
    vocabulary = {word: at for at, word in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocabulary, model_max_length=LONGEST).save_pretrained(folder)
    return folder


def write_json(path, **content):
    """Adds to the file, if it is there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | content))
    return path.parent


def publish(cache, repository, folder, branch="main"):
    """Put a folder's files into the cache, as a download leaves them. Returns their commit."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    commit = hashlib.sha1(b"".join(path.read_bytes() for path in files)).hexdigest()
    home = cache / f"models--{repository.replace('/', '--')}"
    shutil.copytree(folder, home / "snapshots" / commit, dirs_exist_ok=True)
    (home / "refs").mkdir(exist_ok=True)
    (home / "refs" / branch).write_text(commit)
    return commit


@pytest.fixture(scope="session")
def _hub_cache(tmp_path_factory):
    if not all(map(find_spec, ("torch", "transformers", "sentence_transformers"))):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs transformers and its kin")
    folder = tmp_path_factory.mktemp("hub")
    commit = publish(folder / "cache", SENTIMENT, save_bert(folder / "sentiment"))
    write_json(folder / "detr/config.json", model_type="detr")
    write_json(folder / "detr/preprocessor_config.json", image_processor_type="DetrImageProcessor")
    publish(folder / "cache", DETR, folder / "detr")
    return SimpleNamespace(cache=folder / "cache", sentiment=folder / "sentiment", commit=commit)


@pytest.fixture
def hub(_hub_cache, monkeypatch):
    """The Hub is offline, here and in child processes, and its cache has the manual's models."""
    from huggingface_hub import constants

    for name, value in (("HF_HUB_CACHE", str(_hub_cache.cache)), ("HF_HUB_OFFLINE", True)):
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv(name, str(value))
    return _hub_cache
