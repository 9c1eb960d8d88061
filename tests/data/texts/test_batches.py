"""Texts become batches as a service makes them."""

import json
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

from tacticopt.backends.cpu.builder import CpuBuilder
from tacticopt.core.arrays.saved_sets import CLASS
from tacticopt.core.errors import InputError
from tacticopt.data.processor import Processor, Recipes, TextRecipe
from tacticopt.model.reading import read_model
from tacticopt.request.resolve import Options, resolve
from tests import cases
from tests.conftest import skip_outside_ci
from tests.hub.checkpoints import VOCABULARY, sentences

TEXTS = sentences(200)


@pytest.fixture
def resolved(tmp_path):
    """Resolves a search of a classifier of two classes, with a tokenizer that splits at spaces."""
    if not find_spec("tokenizers"):
        skip_outside_ci("needs tokenizers")
    import tokenizers

    vocabulary = {word: at for at, word in enumerate(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    recipe = TextRecipe(tokenizer.to_str(), (), pad_id=0, longest=32)

    def run(
        inputs, sizes=("b", "s"), rows=20, classes=("yes", "no"), text=None, width=2, **keywords
    ):
        names = ("tokens", "input_mask", "segment_ids")
        nodes = [
            cases.node("Gather", ["table", "tokens"], "hidden"),
            cases.node("ReduceMean", ["hidden"], "logits", axes=[1], keepdims=0),
        ]
        tensors = [cases.value(name, list(sizes), cases.INT64) for name in names]
        table = cases.weight(np.random.default_rng(0), "table", (rows, width))
        model = cases.model(nodes, tensors, [cases.value("logits", [sizes[0], width])], [table])
        onnx.save(model, path := tmp_path / "model.onnx")
        ids = {name: at for at, name in enumerate(classes)}
        recipes = Recipes(replace(recipe, **(text or {})), classes=ids)
        keywords |= {"inputs": inputs, "preprocess": Processor("hf:a/b", lambda: recipes)}
        return resolve(Options.from_keywords(keywords), read_model(path), CpuBuilder(1))

    return run


def test_batches_vary_and_are_as_long_as_their_longest_text(resolved):
    found = resolved(TEXTS)
    shapes = found.request.shapes["tokens"]
    assert (shapes.min, shapes.opt[0], shapes.max) == ((1, 1), 8, (32, 32))
    assert f"--dim b=1:8:32 --dim s=1:{shapes.opt[1]}:32" in found.notices[0]
    assert 18 <= shapes.opt[1] <= 22
    seen = {}
    for batch in found.dataset:
        assert batch.inputs["input_mask"][:, -1].any()
        for name, row in zip(batch.names, batch.inputs["tokens"], strict=True):
            seen[name] = " ".join(VOCABULARY[at] for at in row if at > 3)
    assert seen == {f"item {at}": text for at, text in enumerate(TEXTS, 1)}
    sizes = {len(batch.names) for batch in found.dataset}
    assert min(sizes) < 8 < max(sizes) <= 32


def test_long_texts_are_cut_and_short_ones_padded_to_the_range(resolved):
    found = resolved(TEXTS, dims=["b=4", "s=8:10:12"])
    (notice,) = found.notices
    longer = sum(len(text.split()) > 10 for text in TEXTS)
    assert f"Cut to 12 tokens, which is the end of the range: {longer} texts of 200" in notice
    for batch in found.dataset:
        tokens, mask = batch.inputs["tokens"], batch.inputs["input_mask"]
        assert (tokens[range(4), mask.sum(axis=1) - 1] == 3).all()
        assert 8 <= tokens.shape[1] <= 12
    assert "the model's limit" in resolved(["good " * 50], dims="s=1:8:64").notices[-1]


def test_a_model_of_one_shape_gets_that_shape(resolved):
    (batch,) = resolved([("good", "bad film")], sizes=(2, 8), text={"pads_left": True}).dataset
    assert batch.repeated == 1
    assert batch.inputs["tokens"].tolist() == [[0, 0, 2, 5, 3, 6, 7, 3]] * 2
    assert batch.inputs["segment_ids"][0].tolist() == [0, 0, 0, 0, 0, 1, 1, 1]


def test_the_key_follows_the_texts_and_labels_and_not_their_file(resolved, tmp_path):
    rows = [{"text": text, "label": at % 2} for at, text in enumerate(TEXTS)]
    (path := tmp_path / "rows.json").write_text(json.dumps(rows[::-1]))
    columns = {"text": TEXTS, "label": ["Yes", "NO"] * 100}
    first = resolved(rows).request
    assert resolved(path).request == resolved(columns).request == first
    assert resolved(np.array(TEXTS), labels=["yes", "no"] * 100).request == first
    assert resolved(TEXTS).request != first != resolved(rows[1:]).request


def test_the_class_names_of_another_task_are_not_used(resolved):
    def labels(classes):
        batches = resolved({"text": ["good", "bad"], "label": ["yes", "no"]}, classes=classes)
        return {
            n: c for b in batches.dataset for n, c in zip(b.names, b.labels[CLASS], strict=True)
        }

    assert labels(("yes", "no")) == {"item 1": 0, "item 2": 1}
    assert labels(("maybe", "never", "no", "yes")) == {"item 1": 1, "item 2": 0}


def test_minus_one_is_a_class_only_beside_one_alone(resolved):
    def request(labels):
        return resolved({"text": TEXTS[:4], "label": labels}).request

    assert request([1, -1, -1, -1]) == request([1, 0, 0, 0])
    assert resolved(TEXTS[:4], labels=[1, -1, -1, -1]).request == request([1, 0, 0, 0])
    assert request([1, 0, -1, -1]) != request([1, 0, 0, 0])
    assert request([-1] * 4) == resolved(TEXTS[:4]).request


@pytest.mark.parametrize("labels", [[1, -1, -1], [1, 0, -1]])
def test_signs_are_refused_for_three_classes(resolved, labels):
    with pytest.raises(InputError, match="from -1 to 1 for a model of 3 classes"):
        resolved({"text": TEXTS[:3], "label": labels}, width=3)


def test_arrays_keep_their_own_sizes(resolved, tmp_path):
    arrays = dict.fromkeys(("tokens", "input_mask", "segment_ids"), [[1] * 40] * 3)
    (path := tmp_path / "arrays.json").write_text(json.dumps(arrays))
    for inputs in (arrays, [arrays], path):
        assert resolved(inputs).request.shapes["tokens"].max == (3, 40)
    (batch, *_) = resolved(arrays, labels=["yes"] * 3).dataset
    assert batch.labels[CLASS].tolist() == [0, 0, 0]
    assert resolved(None).request.shapes["tokens"].max == (32, 32)


@pytest.mark.parametrize(
    ("inputs", "keywords", "message"),
    [
        ({"text": ["a", "a"], "label": ["yes", "noo"]}, {}, r"(?s)'noo'.*Did you mean 'no'"),
        ({"text": ["a", "a"], "label": ["yes"]}, {}, "no label for 1 sample, such as item 2"),
        (TEXTS, {"rows": 8}, "ids up to 14, but the model has 8 tokens"),
        (TEXTS, {"dims": "s=2"}, "leaves no room"),
        (iter(TEXTS), {}, "Give texts as a list"),
        (None, {"columns": "text"}, "--column needs --inputs"),
        ("absent.csv", {"columns": "text"}, "Check the path"),
    ],
)
def test_a_mistake_gets_its_cause(resolved, inputs, keywords, message):
    with pytest.raises(InputError, match=message):
        resolved(inputs, **keywords)
