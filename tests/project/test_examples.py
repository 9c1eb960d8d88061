"""The manual's commands and scripts run, in the order of their page, on the CPU back end.

A search whose entry nothing else on its page uses stops once its options and inputs are accepted.
"""

import json
import re
import shlex
import shutil
from functools import partial
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tacticopt as library
from tacticopt.cli.main import cli, main
from tacticopt.tuning.lifecycle import Search
from tests import cases, dynamic_shapes
from tests.accuracy.outputs import yolo
from tests.cases import INT64, node, value, weight
from tests.conftest import skip_outside_ci
from tests.cuts import models as cut_models
from tests.data.pictures.files import class_folders
from tests.hub.checkpoints import write_reviews
from tests.project.texts import TEXTS

# What needs a GPU, the zoo or PyTorch. test_docs.py checks that the commands among them parse.
NEEDS_MORE = re.compile(
    r"--cluster|--device 0,1|zoo/|ultralytics|--format onnxruntime|onnxruntime_ep_"
    r"|\(module|\.optimize\(|torch\.compile\("
)
BLOCKS = {
    page.name: blocks
    for page, text in TEXTS.items()
    if (blocks := re.findall(r"(?ms)^```(sh|console|python|toml)\n(.*?)^```", text))
    and any(re.search(r"(?m)^(\$ |import )?tacticopt", body) for _, body in blocks)
}
# What a how-to tells its reader to expect.
PRINTED = {
    "howto-classifier.md": ("top-1 accuracy", "held-out"),
    "howto-detector.md": ("boxes error", "1x640x640x3, uint8", "No regression"),
    "howto-triton.md": ("calls in mixed order", "--shapes ids:1x256,mask:1x256"),
    "howto-text.md": ("with the shapes of your input sets", "Whole calls", "top-1 accuracy"),
    "howto-nightly.md": ("weights have changed", "promoted"),
}


def classifier(seed):
    rng = np.random.default_rng(seed)
    nodes = [node("Conv", ["image", "a"], "patches", strides=[32, 32])]
    nodes += [
        node("GlobalAveragePool", ["patches"], "pool"),
        node("Flatten", ["pool"], "embedding"),
    ]
    nodes += [node("MatMul", ["embedding", "b"], "logits")]
    outputs = [value("logits", ["batch", 10]), value("embedding", ["batch", 8])]
    weights = [weight(rng, "a", (8, 3, 2, 2)), weight(rng, "b", (8, 10))]
    return cases.model(nodes, [value("image", ["batch", 3, 224, 224])], outputs, weights)


def retrained(model):
    weights = model.graph.initializer[0]
    weights.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weights) * 1.001, weights.name))
    return model


def detector():
    """The same three objects in every picture, whose brightness moves them a little."""
    nodes = [
        node("ReduceMean", ["images"], "mean", keepdims=0),
        node("Mul", ["mean", "tiny"], "shift"),
    ]
    nodes += [node("Add", ["table", "shift"], "output0")]
    table = numpy_helper.from_array(yolo(), "table")
    tiny = numpy_helper.from_array(np.float32(1e-4), "tiny")
    outputs = [value("output0", list(table.dims))]
    return cases.model(nodes, [value("images", [1, 3, 640, 640])], outputs, [table, tiny])


def encoder(ids, mask, dims):
    nodes = [node("Mul", [ids, mask], "kept"), node("Gather", ["table", "kept"], "hidden")]
    inputs = [value(name, dims, INT64) for name in (ids, mask)]
    table = weight(np.random.default_rng(0), "table", (50, 4))
    return cases.model(nodes, inputs, [value("hidden", [*dims, 4])], [table])


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """A folder with every file that the manual speaks of."""
    folder, rng = tmp_path_factory.mktemp("desk"), np.random.default_rng(0)
    (folder / "models").mkdir()
    for seed, name in enumerate(("model", "resnet50", "old", "new", "models/yolo")):
        onnx.save(classifier(seed), folder / f"{name}.onnx")
    onnx.save(retrained(classifier(1)), folder / "retrained.onnx")
    for name in ("yolo", "detr"):
        onnx.save(detector(), folder / f"{name}.onnx")
    onnx.save(cut_models.detector(rng), folder / "nms.onnx")
    onnx.save(cut_models.voice(rng), folder / "voice.onnx")
    write_reviews(folder / "reviews.csv")
    onnx.save(encoder("ids", "mask", ["batch", "sequence"]), folder / "bert.onnx")
    onnx.save(dynamic_shapes.optimum_decoder(rng), folder / "decoder.onnx")
    images = rng.normal(size=(2, 1, 3, 224, 224)).astype("f")
    (folder / "frames").mkdir()
    for number, image in enumerate(images):
        np.save(folder / "frames" / f"{number}.npy", image)
    class_folders(folder / "val")
    for name in ("photos", "footage", "night-footage"):
        class_folders(folder / name, [4])
    (folder / "data.yaml").write_text("val: footage\nnames: [thing]\n")
    (folder / "requests").mkdir()
    for length in (7, 20, 90):
        ids = rng.integers(50, size=(1, length))
        np.savez(folder / "requests" / f"{length}.npz", ids=ids, mask=np.ones_like(ids))
    (folder / "labels.csv").write_text("".join(f"0-{n:03}.png,{n}\n" for n in range(4)))
    np.save(folder / "pictures.npy", images[:, 0].repeat(16, axis=0))
    np.savez(folder / "bad.npz", image=images[0])
    (folder / "inputs.json").write_text(json.dumps({"image": images[0].tolist()}))
    for name in ("ids", "mask"):
        np.ones((8, 128), np.int64).tofile(folder / f"{name}.bin")
    return folder


def run(line):
    _, name, *words = shlex.split(line, comments=True)
    options = {spelling for each in cli.commands[name].params for spelling in each.opts}
    words += ["--backend", "cpu"] if "--backend" in options and name != "convert" else []
    words += ["--trials", "1"] if name == "search" else []
    with pytest.raises(SystemExit) as ended:
        main([name, *words])
    return ended.value.code


class AcceptedError(Exception):
    pass


def check_accepted(line, monkeypatch):
    def stop(search):
        raise AcceptedError

    with monkeypatch.context() as patch:
        patch.setattr(Search, "run", stop)
        with pytest.raises(AcceptedError):
            run(line)


def is_unused_search(line, text):
    _, name, *words = shlex.split(line, comments=True)
    if name != "search":
        return False
    references = [words[0], *re.findall(r"--name (\S+)", line)]
    users = re.findall(r"(?m)(?:tacticopt (?!search)|tacticopt\.load\().*", text)
    return not any(reference in user for reference in references for user in users)


def on_the_cpu(text):
    text = re.sub(r"(?m) --require-tensorrt \S+|^require_tensorrt.*", "", text)
    text = re.sub(r'(?m)^budget = "\w+"', 'budget = "2s"', text)
    text = text.replace("[[models]]", '[[models]]\ntrials = 1\nmax_slowdown = "100000%"')
    text = re.sub(r"--p99 \S+", "--p99 60s --budget 1s", text)
    text = re.sub(r"--duration \S+", "--duration 0.3s", text).replace("/srv/", "srv/")
    text = re.sub(r"(old|new)\.engine", r"\1.onnx", text)
    text = re.sub(r"(demo|detector)\.engine", r"\1/", text)
    # A shared processor's speed is not for a test to judge, and no tensor of its engine is wrong.
    text = text.replace("tacticopt verify", "tacticopt verify --max-slowdown 100000%")
    return text.replace("--stretch wrong", "--stretch slowest")


@pytest.fixture(autouse=True)
def one_trial_on_the_cpu(monkeypatch, quick_searches):
    search, load = library.search, library.load
    monkeypatch.setattr(library, "search", lambda *a, **k: search(*a, **k, backend="cpu", trials=1))
    quick = {"backend": "cpu", "trials": 1, "min_speedup": 0}
    monkeypatch.setattr(library, "optimize", partial(library.optimize, **quick))
    monkeypatch.setattr(library, "load", lambda *a, **k: load(*a, **k, backend="cpu"))


def test_the_readmes_first_example_runs_in_an_empty_folder(tmp_path, monkeypatch):
    if not find_spec("torch"):
        skip_outside_ci("needs PyTorch")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(next(body for language, body in BLOCKS["README.md"] if language == "python"), names)
    assert library.status(names["model"]).engine_calls == {"Sequential": 1}
    expected = library.restore(names["model"])(names["images"]).detach()
    np.testing.assert_allclose(names["features"].cpu(), expected.cpu(), atol=1e-3)


def needs_the_hub(page):
    return any("hf:" in body for _, body in BLOCKS[page])


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, marks=[pytest.mark.xdist_group("hub")] * needs_the_hub(p)) for p in BLOCKS],
)
def test_a_pages_examples_run(page, desk, tmp_path, monkeypatch, capsys, request):
    if needs_the_hub(page):
        request.getfixturevalue("hub")
    monkeypatch.chdir(shutil.copytree(desk, tmp_path / "desk"))
    text = "".join(body for _, body in BLOCKS[page])
    for name, model in (("demo", "model.onnx"), ("detector", "old.onnx")):
        is_used = re.search(rf"(?m)^tacticopt (?!search).* {name}\b", text)
        if is_used and not re.search(rf"(?m)--name {name}$", text):
            library.search(model, name=name)
    if "slow.json" in text:
        assert run("tacticopt doctor --save slow.json") == 0
    names = {"batch": np.zeros((1, 3, 224, 224), "f")}
    for language, body in BLOCKS[page]:
        body = on_the_cpu(body)
        if language == "toml":
            (tmp_path / "desk" / "tacticopt.toml").write_text(body)
        elif language == "python" and not NEEDS_MORE.search(body):
            exec(body, names)
        for line in re.findall(r"(?m)^(?:\$ )?((?:tacticopt|cp) .*)", body):
            if line.startswith("cp "):
                shutil.copy(*line.split()[1:])
            elif NEEDS_MORE.search(line):
                continue
            elif is_unused_search(line, text):
                check_accepted(line, monkeypatch)
            else:
                assert run(line) == 0, line
    printed = capsys.readouterr().out
    assert [words for words in PRINTED.get(page, ()) if words not in printed] == []
