"""An engine with the model through which ONNX Runtime runs it."""

from dataclasses import replace

import onnx
import onnxruntime
import pytest

from tacticopt.core.records.request import Features, InputType
from tacticopt.core.records.tensors import ShapeRange
from tacticopt.model.reading import read_model
from tests import cases
from tests.store.targets import TARGET

RTX = replace(TARGET, backend="tensorrt-rtx", version="1.5.0.114")
RANGE = ShapeRange((1, 3, 32), (2, 3, 32), (8, 3, 32))


@pytest.fixture
def exported(command, tuned, tmp_path):
    ends = ([cases.value(each, ["batch", 3, "width"])] for each in "xy")
    onnx.save(cases.model([cases.node("Relu", ["x"], "y")], *ends), path := tmp_path / "net.onnx")
    entries = []

    def export(output, *more, status=0, target=RTX, **changes):
        request = replace(tuned.record.request, shapes={"x": RANGE}, **changes)
        parts = {"model": read_model(path), "model_path": str(path), "target": target}
        entries[:] = entries or [tuned.add(request=request, **parts)]
        words = "--format", "onnxruntime", "--output", output, *more
        return command("export", entries[0].folder, *words, status=status)

    return export


def test_the_node_names_the_engine_beside_it_and_has_its_tensors(exported, tuned, tmp_path):
    for _ in range(2):
        done = exported("out/context.onnx", input_types={"x": InputType("float16")})
    assert "TensorRT-RTX 1.5.0.114" in " ".join(done.stderr.split())
    graph = onnx.load(path := tmp_path / "out/context.onnx").graph
    (node,) = graph.node
    given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    assert (given["embed_mode"], given["hardware_architecture"]) == (0, b"89")
    engine = path.with_name(given["ep_cache_context"].decode())
    assert engine.read_bytes() == tuned.engine.read_bytes()
    assert engine.with_name("context.engine.json").exists()
    declared = [onnx.helper.printable_type(each.type) for each in (*graph.input, *graph.output)]
    assert declared == ["FLOAT16, ?x3x32", "FLOAT, ?x3x?"]
    # ONNX Runtime has read and checked the graph when it misses a provider for the node.
    with pytest.raises(Exception, match=r"NOT_IMPLEMENTED.*EPContext"):
        onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def test_another_file_is_replaced_only_by_force_and_the_model_never(exported, tmp_path):
    (other := tmp_path / "other.onnx").write_text("mine")
    assert "--force" in exported(other, status=2).stderr
    model = (tmp_path / "net.onnx").read_bytes()
    assert "made from" in " ".join(exported("net.onnx", "--force", status=2).stderr.split())
    assert ((tmp_path / "net.onnx").read_bytes(), other.read_text()) == (model, "mine")
    assert not list(tmp_path.glob("*.engine*"))
    exported(other, "--force")
    assert onnx.load(other).graph.node[0].op_type == "EPContext"


@pytest.mark.parametrize(
    ("output", "changes", "words"),
    [
        ("out.onnx", {"target": TARGET}, "--backend tensorrt-rtx"),
        ("out.onnx", {"features": Features(input_formats={"x": "hwc"})}, "--input-format"),
        ("out..v2.onnx", {}, "'..'"),
        ("out.engine", {}, "with .onnx"),
    ],
)
def test_what_the_provider_cannot_run_is_refused(exported, tmp_path, output, changes, words):
    assert words in " ".join(exported(output, status=2, **changes).stderr.split())
    assert not list(tmp_path.glob("out*"))
