"""The manual's commands and scripts run, in the order of their page, on the CPU back end."""

import json
import re
import shlex
import shutil

import numpy as np
import onnx
import pytest

import tacticopt as library
from tacticopt.cli.main import cli, main
from tests import cases, open_shapes
from tests.cases import INT64, node, value, weight
from tests.data.pictures import class_folders
from tests.project.test_docs import TEXTS

# What needs a GPU or PyTorch. test_docs.py checks that the commands among them parse.
NEEDS_MORE = re.compile(r"--cluster|--device 0,1|--build-route|\.cuda\(\)|\(module")
BLOCKS = {
    page.name: blocks
    for page, text in TEXTS.items()
    if (blocks := re.findall(r"(?ms)^```(sh|console|python|toml)\n(.*?)^```", text))
    and any(re.search(r"(?m)^(\$ |import )?tacticopt", body) for _, body in blocks)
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
    onnx.save(encoder("ids", "mask", ["batch", "sequence"]), folder / "bert.onnx")
    onnx.save(encoder("input_ids", "attention_mask", [1, 128]), folder / "bert-base.onnx")
    onnx.save(open_shapes.optimum_decoder(rng), folder / "decoder.onnx")
    images = rng.normal(size=(2, 1, 3, 224, 224)).astype("f")
    for name in ("samples", "pictures", "frames"):
        (folder / name).mkdir()
        for number, image in enumerate(images):
            np.save(folder / name / f"{number}.npy", image)
    class_folders(folder / "val")
    class_folders(folder / "photos", [4])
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


def on_the_cpu(text):
    text = re.sub(r"(?m) --require-tensorrt \S+|^require_tensorrt.*", "", text)
    text = re.sub(r'(?m)^budget = "\w+"', 'budget = "2s"', text)
    text = re.sub(r"--duration \S+", "--duration 1s", text).replace("/srv/", "srv/")
    text = re.sub(r"(old|new)\.engine", r"\1.onnx", text).replace("demo.engine", "demo/")
    # A shared processor's speed is not for a test to judge, and no tensor of its engine is wrong.
    text = text.replace("tacticopt verify", "tacticopt verify --max-slowdown 100000%")
    return text.replace("--stretch wrong", "--stretch slowest")


@pytest.mark.parametrize("page", BLOCKS)
def test_a_pages_examples_run(page, desk, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(desk, tmp_path / "desk"))
    search, load = library.search, library.load
    monkeypatch.setattr(library, "search", lambda *a, **k: search(*a, **k, backend="cpu", trials=1))
    monkeypatch.setattr(library, "load", lambda *a, **k: load(*a, **k, backend="cpu"))
    text = "".join(body for _, body in BLOCKS[page])
    for name, model in (("demo", "model.onnx"), ("detector", "old.onnx")):
        if re.search(rf"(?m)^tacticopt (?!search).* {name}\b", text):
            library.search(model, name=name)
    if "slow.json" in text:
        assert run("tacticopt doctor --save slow.json") == 0
    ids = np.ones((1, 128), np.int64)
    names = {"ids": ids, "mask": ids, "batch": np.zeros((1, 3, 224, 224), "f")}
    names["pictures"] = np.zeros((32, 3, 224, 224), "f")
    for language, body in BLOCKS[page]:
        body = on_the_cpu(body)
        if language == "toml":
            (tmp_path / "desk" / "tacticopt.toml").write_text(body)
        elif language == "python" and not NEEDS_MORE.search(body):
            exec(body, names)
        for line in re.findall(r"(?m)^(?:\$ )?(tacticopt .*)", body):
            assert NEEDS_MORE.search(line) or run(line) == 0, line
