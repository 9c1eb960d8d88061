"""An engine with the header that Ultralytics reads."""

import json
from dataclasses import replace

import onnx
import pytest

from tacticopt.core.records.request import Features, InputType
from tacticopt.core.records.tensors import ShapeRange
from tacticopt.diagnose.subjects import header_bytes
from tacticopt.model.reading import read_model
from tests import cases
from tests.store.targets import TARGET

NAMES = {0: "person", 1: 'café\'s "sign"'}
# As its exporter writes them for a dynamic model.
METADATA = {
    "task": "detect",
    "stride": "32",
    "batch": "1",
    "imgsz": "[640, 640]",
    "names": str(NAMES),
    "args": "{'batch': 1, 'half': False, 'dynamic': True, 'nms': False}",
    "version": "8.4",
}
FIXED = ShapeRange(*[(4, 3, 320, 480)] * 3)


@pytest.fixture
def exported(command, tuned, tmp_path):
    def export(status=0, metadata=METADATA, name="images", target=TARGET, shapes=FIXED, **changes):
        ends = ([cases.value(each, ["batch", 3, "height", "width"])] for each in (name, "output0"))
        model = cases.model([cases.node("Relu", [name], "output0")], *ends)
        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, path := tmp_path / "yolo.onnx")
        request = replace(tuned.record.request, shapes={name: shapes}, **changes)
        entry = tuned.add(
            model=read_model(path), model_path=str(path), request=request, target=target
        )
        words = "--format", "ultralytics", "--output", "yolo.engine"
        return command("export", entry.folder, *words, status=status)

    return export


def header_of(path):
    return json.loads(path.read_bytes()[4 : header_bytes(path)])


def test_the_header_has_the_models_metadata_and_the_engines_shapes(exported, tuned, tmp_path):
    for _ in range(2):
        assert not exported(input_types={"images": InputType("float16")}).stderr
    engine = tmp_path / "yolo.engine"
    assert header_of(engine) == {
        "task": "detect",
        "stride": 32,
        "batch": 4,
        "imgsz": [320, 480],
        "names": {str(number): name for number, name in NAMES.items()},
        "args": {"batch": 4, "half": True, "dynamic": False, "nms": False},
        "version": "8.4",
    }
    offset = json.loads((tmp_path / "yolo.engine.json").read_bytes())["launch"]["header_bytes"]
    assert engine.read_bytes()[offset:] == tuned.engine.read_bytes()


def test_a_dynamic_engine_says_how_to_call_it(exported, tmp_path):
    done = exported(shapes=replace(FIXED, min=(1, 3, 320, 480), max=(8, 3, 320, 480)))
    assert "imgsz=(320, 480) and rect=False" in " ".join(done.stderr.split())
    assert header_of(tmp_path / "yolo.engine")["args"]["dynamic"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"metadata": {}}, "lacks Ultralytics' metadata"),
        ({"metadata": METADATA | {"names": "__import__('os').getcwd()"}}, "is damaged"),
        ({"metadata": METADATA | {"args": "3"}}, "is damaged"),
        ({"name": "x"}, "one input, 'images'"),
        ({"target": replace(TARGET, backend="tensorrt-rtx")}, "--backend tensorrt"),
        ({"input_types": {"images": InputType("uint8", (1.0,), (0.0,), True)}}, "uint8"),
        ({"features": Features(version_compatible=True)}, "--version-compatible"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_ultralytics_cannot_run_is_refused(exported, tmp_path, changes, words):
    assert words in " ".join(exported(status=2, **changes).stderr.split())
    assert not list(tmp_path.glob("yolo.engine*"))


def test_the_file_must_be_named_as_an_engine(command, tuned):
    words = "--format", "ultralytics", "--output", "yolo.plan"
    assert ".engine" in command("export", tuned.entry, *words, status=2).stderr
