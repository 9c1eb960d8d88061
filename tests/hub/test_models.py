"""Models by name and by folder, end to end, against their own libraries."""

import os
import shutil
import zipfile
from importlib.util import find_spec

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import tacticopt
from tacticopt.frontends.objects import model_file
from tacticopt.store.store import Store
from tests.conftest import ROOT, run_python, skip_outside_ci
from tests.frontends.conftest import DEFAULTS
from tests.hub import checkpoints
from tests.hub.checkpoints import SENTIMENT, publish, save_bert, sentences, write_json
from tests.searching import Recorder

pytestmark = [pytest.mark.xdist_group("hub"), pytest.mark.usefixtures("quick_searches")]

ON_CPU = ("--backend", "cpu")
CACHED = """
import sys
import tacticopt
found = tacticopt.search(sys.argv[1], inputs="reviews.csv", gates="top1", backend="cpu", trials=1)
tacticopt.load(sys.argv[1], backend="cpu").close()
print(found.status, sorted({"torch", "transformers", "onnx", "optuna"} & set(sys.modules)))
print(found)
"""
TIMM = """
import numpy as np, timm, torch
from PIL import Image
import tacticopt
from tacticopt.core.arrays.saved_sets import SavedSets

module = timm.create_model("test_resnet", num_classes=3).eval()
timm.models.save_for_hf(module, "saved", safe_serialization=True)
found = tacticopt.search("saved", inputs="picture.png", backend="cpu", trials=1)
(inputs,), (outputs,) = (SavedSets(found.entry / f"{name}.npz") for name in ("inputs", "reference"))
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
pixels = transform(Image.open("picture.png"))[None]
np.testing.assert_allclose(inputs["pixel_values"], pixels, atol=1e-5)
np.testing.assert_allclose(outputs["logits"], module(pixels).detach(), atol=1e-5)
"""


def exported(model, store, **keywords):
    return model_file(model, DEFAULTS | keywords, Store(store), Recorder())


def test_a_name_and_a_table_are_enough(hub, command, tmp_path, reference_in_process):
    import transformers

    name, reviews = f"hf:{SENTIMENT}", checkpoints.write_reviews(tmp_path / "reviews.csv")
    done = command("search", name, "--inputs", reviews, "--gate", "top1", "--trials", 1, *ON_CPU)
    assert "Comparing BertForSequenceClassification with its export" in done.stderr
    assert "batches of 1 to 32 and sequences of 1 to 32" in done.stderr
    assert f'tacticopt.load("{name}")' in done.stdout
    record = command("show", name, "--json").json["record"]
    assert record["request"]["preprocess"] == f"{name}@{hub.commit}"
    assert record["outcome"]["traffic"]["origin"] == "inputs"

    texts, pipeline = sentences(3), transformers.pipeline("text-classification", SENTIMENT)
    with tacticopt.load(f"{name}@{hub.commit[:7]}", backend="cpu") as engine:
        logits = engine(dict(pipeline.tokenizer(texts, padding=True, return_tensors="np")))
    expected = pipeline(texts, function_to_apply="none")
    np.testing.assert_allclose(logits["logits"].max(1), [e["score"] for e in expected], atol=1e-4)

    again = run_python("-c", CACHED, name, cwd=tmp_path).stdout
    assert again.startswith("cached []")
    assert f"{name}@{hub.commit}" in again

    (tmp_path / "other.tsv").write_text("a\tb\ngood film\tbad film\nfine\tdull , slow\n")
    words = ("--inputs", "other.tsv", "--column", "a", "--column", "pair=b")
    checked = command("verify", name, *words, "--max-slowdown", "100000%", *ON_CPU)
    assert "2 pairs from 'a' and 'b'" in checked.stderr

    command("export", name, "--format", "archive", "-o", "entry.zip", *ON_CPU)
    with zipfile.ZipFile(tmp_path / "entry.zip") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert not any(text.encode() in content for text in sentences(40))


def test_a_night_follows_a_branch(hub, command, tmp_path, reference_in_process):
    first = publish(hub.cache, "team/moving", hub.sentiment)
    checkpoints.write_reviews(tmp_path / "reviews.csv", 8)
    (tmp_path / "tacticopt.toml").write_text(
        '[[models]]\npath = "hf:team/moving"\ninputs = "reviews.csv"\ncolumns = { label = "" }\n'
        'trials = 1\nmax_slowdown = "100000%"\ndims = { batch = 2, sequence = 24 }\n'
    )

    def night():
        (result,) = command("rebuild", "tacticopt.toml", "--json", *ON_CPU).json["models"]
        return result["name"], result["reason"], result["status"]

    assert night() == ("moving", "new model", "promoted")
    before = command("path", "hf:team/moving", *ON_CPU).stdout
    # The same weights, so only the commit tells the two apart.
    changed = write_json(shutil.copytree(hub.sentiment, tmp_path / "next") / "notes.json", new=True)
    publish(hub.cache, "team/moving", changed)
    assert command("path", "hf:team/moving", *ON_CPU).stdout == before
    assert night() == ("moving", "new weights", "promoted")
    assert command("path", "hf:team/moving@main", *ON_CPU).stdout != before
    assert command("path", f"hf:team/moving@{first}", *ON_CPU).stdout == before
    missed = command("path", "hf:team/moving@v2", *ON_CPU, status=1).stderr
    assert f"hf:team/moving@{first}" in missed


def test_an_embedder_keeps_its_pooling_and_prompt(hub, tmp_path, reference_in_process):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    encoder = modules.Transformer(str(save_bert(tmp_path / "bert", "BertModel")))
    parts = [encoder, modules.Pooling(16, "mean"), modules.Dense(16, 4), modules.Normalize()]
    settings = {"prompts": {"q": "very "}, "default_prompt_name": "q", "truncate_dim": 3}
    model = SentenceTransformer(modules=parts, **settings)
    model.save(str(folder := tmp_path / "saved"), create_model_card=False)
    where, texts = {"store": tmp_path / "store", "backend": "cpu"}, sentences(4)
    options = {"inputs": {"text": texts, "label": [0, 1, 0, 1]}, "trials": 1, "dims": "batch=4"}
    with tacticopt.load(folder, build=options, **where) as engine:
        tokens = model.tokenizer([f"very {t}" for t in texts], padding=True, return_tensors="np")
        found = engine(dict(tokens))["sentence_embedding"]
    np.testing.assert_allclose(found, model.encode(texts), atol=1e-5)

    moved = folder.rename(tmp_path / "moved")
    tacticopt.load(moved, **where).close()
    write_json(moved / "2_Dense/config.json", activation_function="own.Activation")
    with pytest.raises(tacticopt.NoMatchingEntryError, match="as it is now"):
        tacticopt.load(moved, **where)
    with pytest.raises(tacticopt.InputError, match="trust_remote_code=True"):
        tacticopt.search(moved, **where)


def test_a_picture_model_is_converted_with_its_own_processor(hub, command, tmp_path):
    import torch
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    model = transformers.ResNetForImageClassification(config).eval()
    model.save_pretrained(tmp_path / "saved")
    write_json(tmp_path / "saved/preprocessor_config.json", **checkpoints.CONVNEXT)
    words = ("--precision", "fp32", "--backend", "tensorrt", "--dim", "batch=1:2:4")
    command("convert", "saved", *words, "--input-type", "uint8", "-o", "graph.onnx")
    assert not (tmp_path / "engines").exists()
    pixels = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    session = onnxruntime.InferenceSession(tmp_path / "graph.onnx")
    (found,) = session.run(["logits"], {"pixel_values": pixels})
    scaled = torch.tensor((pixels / 255 - [0.1, 0.2, 0.3]) / 0.25).float().permute(0, 3, 1, 2)
    np.testing.assert_allclose(found, model(scaled).logits.detach(), atol=1e-4)


def test_a_timm_model_gets_its_own_transform(hub, tmp_path):
    # Where `.ci/run` puts it.
    apart = ROOT / ".cache" / "timm"
    if not (find_spec("timm") or apart.is_dir()):
        skip_outside_ci("needs timm")
    noise = np.random.default_rng(0).integers(256, size=(200, 301, 3), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "picture.png")
    path = os.pathsep.join(map(str, [ROOT] if find_spec("timm") else [ROOT, apart]))
    run_python("-c", TIMM, cwd=tmp_path, PYTHONPATH=path)


def test_pickles_and_a_models_own_code_need_trust(hub, tmp_path):
    import torch
    from safetensors.torch import load_file

    pickled = shutil.copytree(hub.sentiment, tmp_path / "pickled")
    torch.save(load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    own = shutil.copytree(hub.sentiment, tmp_path / "own")
    (own / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    classes = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    write_json(own / "config.json", model_type="own", auto_map=classes)
    for folder, message in ((pickled, "a pickle can run code"), (own, "code of its own")):
        with pytest.raises(tacticopt.InputError, match=rf"(?s){message}.*--trust-remote-code"):
            exported(folder, tmp_path / "store")
    assert not (tmp_path / "ran").exists()
    assert exported(pickled, tmp_path / "store", trust_remote_code=True).path.is_file()


def test_a_head_without_weights_is_refused(hub, tmp_path):
    folder = save_bert(tmp_path / "bare", "BertModel")
    write_json(folder / "config.json", architectures=["BertForSequenceClassification"])
    with pytest.raises(tacticopt.InputError, match=r"no weights for classifier\.bias"):
        exported(folder, tmp_path / "store")
