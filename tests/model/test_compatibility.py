"""Versions, links and functions that a reader does not take as they are."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tacticopt
from tacticopt.model.compatibility import make_compatible
from tacticopt.model.graph import attributes
from tacticopt.model.reading import read_model
from tacticopt.model.trt8_workarounds import has_shorthands
from tests import cases, spellings
from tests.cases import node, value, weight


def test_no_operator_changes_its_meaning(tmp_path):
    """Softmax took all later axes together until opset 13, and was then left alone for years."""
    proto = cases.model([node("Softmax", ["x"], "y")], [value("x", [2, 3])], [value("y", [2, 3])])
    for given, lowest in ((12, 11), (17, 13)):
        proto.opset_import[0].version = given
        onnx.save(proto, tmp_path / "m.onnx")
        older = onnx.load_from_string(make_compatible(tmp_path / "m.onnx").data)
        assert (older.opset_import[0].version, older.graph) == (lowest, proto.graph)


def test_spellings_that_a_parser_refuses_are_noted(tmp_path):
    def noted(proto):
        onnx.save(proto, tmp_path / "m.onnx")
        return read_model(tmp_path / "m.onnx").refused_spellings

    head = '<ir_version: 8, opset_import: ["": 17, "own": 1]>'
    twice = '<domain: "own", opset_import: ["": 17]> Twice (a) => (b) { b = Add(a, a) }'
    graph = head + " g (float[{0}, 3] x) => (float[{0}, 3] y) {{ y = {1}(x) }} {2}"
    parsed = lambda *parts: onnx.parser.parse_model(graph.format(*parts))  # noqa: E731
    assert noted(parsed(2, "Relu", "")) == ()
    assert noted(parsed(0, "Relu", "")) == ("sizes of 0",)
    assert noted(parsed(2, "own.Twice", twice)) == ("local functions",)
    assert noted(onnx.load(spellings.write(spellings.opset_6, tmp_path))) == ("opset",)


def test_an_old_opset_computes_what_it_says(tmp_path):
    path = spellings.write(spellings.opset_6, tmp_path)
    w, b = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    x = np.linspace(-1, 1, 64, dtype="f").reshape(4, 16)
    result = tacticopt.search(path, store=tmp_path / "store", backend="cpu", trials=1)
    with tacticopt.load(result.entry) as engine:
        np.testing.assert_allclose(engine({"x": x})["y"], np.tanh(x @ w + b), atol=1e-5)


def test_an_opset_that_nobody_here_knows_is_refused_by_its_number(tmp_path):
    proto = cases.dense(np.random.default_rng(0))
    proto.opset_import[0].version = 99
    onnx.save(proto, tmp_path / "m.onnx")
    with pytest.raises(tacticopt.InputError, match=r"(?s)Opset 99.*pip install -U") as caught:
        tacticopt.search(tmp_path / "m.onnx", store=tmp_path / "store", backend="cpu")
    assert "onnxruntime::" not in caught.value.cause


def test_weights_may_be_a_link_to_anywhere(tmp_path):
    """As DVC and Bazel leave them, beside a model that is a real file."""
    (tmp_path / "models").mkdir()
    path = cases.write(cases.external_data, tmp_path / "models")
    path.with_suffix(".data").symlink_to(path.with_suffix(".data").rename(tmp_path / "cached"))
    result = tacticopt.search(path, store=tmp_path / "store", backend="cpu", trials=1)
    assert result.record.evidence.reference.startswith("ONNX Runtime")


@pytest.mark.parametrize("part", [{"end": 1}, {"start": 1}, {"start": -2, "end": -1}, {"start": 9}])
def test_shorthands_are_decomposed_inside_branches_too(tmp_path, part):
    def branch(name):
        nodes = [node("Shape", ["x"], f"{name}_part", **part)]
        nodes += [node("Constant", [], f"{name}_more", value_ints=[7, 8])]
        nodes += [node("Concat", [f"{name}_part", f"{name}_more"], name, axis=0)]
        return onnx.helper.make_graph(nodes, name, [], [value(name, [None], cases.INT64)])

    nodes = [node("Constant", [], "one", value_int=1), node("Cast", ["one"], "yes", to=cases.BOOL)]
    nodes += [node("If", ["yes"], "y", then_branch=branch("a"), else_branch=branch("b"))]
    proto = cases.model(nodes, [value("x", [2, 3, 4])], [value("y", [None], cases.INT64)])
    onnx.save(proto, tmp_path / "m.onnx")
    assert read_model(tmp_path / "m.onnx").has_shorthands
    plain = make_compatible(tmp_path / "m.onnx").data
    assert not has_shorthands(onnx.load_from_string(plain))
    (found,) = onnxruntime.InferenceSession(plain).run(None, {"x": np.zeros((2, 3, 4), "f")})
    assert found.tolist() == [*[2, 3, 4][part.get("start") : part.get("end")], 7, 8]


def test_kernel_shapes_are_stated_wherever_the_weights_come_from(tmp_path):
    rng = np.random.default_rng(0)
    nodes = [node("Conv", ["x", "stored"], "a"), node("Mul", ["raw", "raw"], "computed")]
    nodes += [node("Conv", ["a", "computed"], "b"), node("Conv", ["b", "given"], "y")]
    inputs = [value("x", [1, 32, 9, 9]), value("given", [4, 32, "height", "width"])]
    weights = [weight(rng, "stored", (32, 32, 3, 1)), weight(rng, "raw", (32, 32, 2, 5))]
    proto = cases.model(nodes, inputs, [value("y", [1, 4, None, None])], weights)
    onnx.save(proto, tmp_path / "m.onnx")
    graph = onnx.load_from_string(make_compatible(tmp_path / "m.onnx").data).graph
    stated = [attributes(each).get("kernel_shape") for each in graph.node if each.op_type == "Conv"]
    assert stated == [[3, 1], [2, 5], None]
    assert graph.initializer == proto.graph.initializer
