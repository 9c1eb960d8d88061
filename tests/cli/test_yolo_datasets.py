"""A detector's data.yaml, from the command line, from Python and in a manifest."""

import json

import numpy as np
import pytest

import tacticopt
from tests import cases
from tests.cli.running import command
from tests.data.pictures.files import save_picture
from tests.networks import save

pytestmark = pytest.mark.usefixtures("reference_in_process")

MANIFEST = """
[[models]]
name = "detector"
path = "network.onnx"
inputs = "set/data.yaml"
preprocess = "yolo"
gate = "boxes"
trials = 1
budget = "1s"
"""


def detector(folder):
    """It finds one object of class 1 in the middle of every picture."""
    rows = np.zeros((1, 6, 300), "f")
    rows[0, :4] = np.array([[32], [32], [32], [16]])
    rows[0, 5, 0] = 0.9
    nodes = [
        cases.node("ReduceMean", ["x"], "mean", keepdims=0),
        cases.node("Mul", ["mean", "little"], "shift"),
        cases.node("Add", ["rows", "shift"], "found"),
    ]
    tensors = [cases.value("x", [1, 3, 64, 64])], [cases.value("found", [1, 6, 300])]
    weights = [cases.constant("rows", rows), cases.constant("little", 1e-4)]
    return save(cases.model(nodes, *tensors, weights), folder)


def test_boxes_scores_against_the_label_folder_and_a_night_sees_it_change(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, labels = detector(tmp_path), tmp_path / "set/labels/val"
    labels.mkdir(parents=True)
    for number in range(6):
        save_picture(tmp_path / f"set/images/val/{number}.png", (40 * number, 0, 0), (40, 20))
        (labels / f"{number}.txt").write_text("1 0.5 0.5 0.5 0.5\n")
    (tmp_path / "set/data.yaml").write_text("val: images/val\nnames: [ant, bee]\n")
    (tmp_path / "set/images/val/phone.heic").touch()
    (tmp_path / "models.toml").write_text(MANIFEST)

    def night():
        answer = command("rebuild", "models.toml", "--backend", "cpu", "--json")
        return json.loads(answer)["models"][0]["reason"]

    assert night() == "new model"
    assert night() == "unchanged"
    options = {"inputs": "set/data.yaml", "preprocess": "yolo", "backend": "cpu", "trials": 1}
    result = tacticopt.search(model, gates={"found": "boxes"}, budget="1s", **options)
    assert "phone.heic" in result.record.notices[0]
    assert result.record.task.is_labelled
    assert result.record.task.reference == pytest.approx(1)
    words = [word for option, value in options.items() for word in (f"--{option}", value)]
    answer = command("search", model, *words, "--gate", "found=boxes", "--budget", "1s", "--json")
    assert json.loads(answer)["status"] == "cached"
    (labels / "0.txt").write_text("")
    assert night() == "new options"
