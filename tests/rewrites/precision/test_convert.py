"""Judged by ONNX's evaluator, which computes in the graph's types; ONNX Runtime hides overflow."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from tacticopt.data.shapes.resolve import ShapeOptions, resolve_shapes
from tacticopt.data.synthetic import make_inputs
from tacticopt.model.graph import all_nodes, all_tensors
from tacticopt.model.reading import read_model
from tests import cases
from tests.cases import constant, node, value
from tests.rewrites.lowered import converted, types_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def saved(tmp_path, proto):
    onnx.save(proto, tmp_path / "made.onnx")
    return tmp_path / "made.onnx"


def worst_error(path, proto, sets=None):
    specs = read_model(path).inputs
    ranges, _ = resolve_shapes(specs, ShapeOptions(cases.SHAPES.get(path.stem)))
    errors = []
    for inputs in sets or make_inputs(specs, ranges):
        pairs = zip(
            *(ReferenceEvaluator(m).run(None, inputs) for m in (onnx.load(path), proto)),
            strict=True,
        )
        errors += [np.linalg.norm(b - a) / np.linalg.norm(a) for a, b in pairs]
    return np.max(errors)


@pytest.mark.parametrize(
    "name",
    [
        "awkward_names",
        "external_data",
        "if_branches",
        "scalar_input",
        "shape_tensor_input",
        "token_ids",
        "uint8_image",
        "unnamed_dims",
    ],
)
def test_a_converted_model_is_valid_halved_and_close(model, name):
    path = model(name)
    before, after = onnx.load(path), converted(path)
    onnx.checker.check_model(after, full_check=True)
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
    assert (after.ir_version, after.opset_import) == (before.ir_version, before.opset_import)
    weights = (tensor for tensor in all_tensors(after.graph) if tensor.dims)
    assert TensorProto.FLOAT not in {tensor.data_type for tensor in weights}
    assert 0 < worst_error(path, after) < 5e-3


def test_an_overflow_shows_in_fp16(model):
    path = model("fp16_overflow")
    assert not np.isfinite(worst_error(path, converted(path)))


def test_bf16(model):
    types = types_of(converted(model("plain"), "bf16"))
    assert types["hidden_node"] == types["y_node"] == TensorProto.BFLOAT16


def test_nms_and_its_thresholds_stay_fp32(model):
    after = converted(model("nms_output"))
    onnx.checker.check_model(after, full_check=True)
    kept = {t.name for t in after.graph.initializer if t.data_type == TensorProto.FLOAT}
    assert kept == {"iou_limit", "score_limit"}


def test_shape_arithmetic_is_not_rounded(tmp_path):
    nodes = [
        node("Relu", ["x"], "active"),
        node("Shape", ["active"], "shape"),
        node("Cast", ["shape"], "size", to=cases.FLOAT),
        node("Mul", ["size", "two"], "doubled"),
        node("Cast", ["doubled"], "wanted", to=cases.INT64),
        node("Resize", ["active", "", "", "wanted"], "y"),
    ]
    path = saved(
        tmp_path,
        cases.model(nodes, [value("x", [2051])], [value("y", [None])], [constant("two", 2)]),
    )
    after = converted(path)
    assert types_of(after)["doubled_node"] == TensorProto.FLOAT
    assert ReferenceEvaluator(after).run(None, {"x": np.ones(2051, "f")})[0].shape == (4102,)


def test_the_variance_of_a_decomposed_normalization_stays_wide(tmp_path):
    nodes = [
        node("ReduceMean", ["x"], "mean", axes=[-1]),
        node("Sub", ["x", "mean"], "centred"),
        node("Pow", ["centred", "two"], "squared"),
        node("ReduceMean", ["squared"], "variance", axes=[-1]),
        node("Add", ["variance", "epsilon"], "padded"),
        node("Sqrt", ["padded"], "spread"),
        node("Div", ["centred", "spread"], "y"),
    ]
    weights = [constant("two", 2), constant("epsilon", 1e-12)]
    path = saved(
        tmp_path, cases.model(nodes, [value("x", [2, 64])], [value("y", [2, 64])], weights)
    )
    large = {"x": np.random.default_rng(0).normal(0, 1000, (2, 64)).astype("f")}
    assert worst_error(path, converted(path), [large]) < 2e-3


def test_conversion_goes_on_after_an_unknown_operator(tmp_path):
    proto = cases.unknown_operator(np.random.default_rng(0))
    proto.graph.node.append(node("MatMul", ["y", "w"], "z"))
    proto.graph.node.append(node("MatMul", ["z", "w"], "out"))
    proto.graph.output[0].name = "out"
    nodes = {each.name: each for each in all_nodes(converted(saved(tmp_path, proto)).graph)}
    assert nodes["y_node"].input == ["hidden/fp32"]
    assert nodes["z_node"].input == ["y/low", "w/low"]


def untyped_loop():
    steps = [node("Max", ["state", "x"], "next"), node("Identity", ["go"], "go_on")]
    turn, go, state, go_on, after = (
        onnx.ValueInfoProto(name=name) for name in ("turn", "go", "state", "go_on", "next")
    )
    body = helper.make_graph(steps, "body", [turn, go, state], [go_on, after])
    return node("Loop", ["turns", "always", "made"], "y", body=body)


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Max", ["x", "made"], "y")],
        [node("PRelu", ["x", "made"], "y")],
        [node("Relu", ["made"], "a"), node("Relu", ["a"], "b"), node("Min", ["x", "b"], "y")],
        [
            node("CastLike", ["turns", "made"], "like"),
            node("Mul", ["like", "made"], "scaled"),
            node("Sub", ["scaled", "x"], "y"),
        ],
        [untyped_loop()],
    ],
    ids=lambda nodes: nodes[-1].op_type,
)
def test_what_a_plugin_makes_is_lowered_with_the_other_operands(nodes, tmp_path):
    proto = cases.model(
        [node("Mystery", ["x"], "made", domain="plugins"), *nodes],
        [value("x", [4, 16])],
        [value("y", [4, 16])],
        [constant("turns", 3, np.int64), constant("always", 1, bool)],
    )
    proto.opset_import.append(helper.make_opsetid("plugins", 1))
    after = converted(saved(tmp_path, proto))
    # Only now does ONNX learn the type of the plugin's result.
    for each in (proto, after):
        each.graph.node[0].op_type, each.graph.node[0].domain = "Neg", ""
    onnx.checker.check_model(after, full_check=True)
    assert 0 < worst_error(saved(tmp_path, proto), after) < 5e-3


def test_two_branches_may_use_one_name_for_two_types(tmp_path):
    def branch(operand, element_type):
        steps = [
            node("Cast", [operand], "copy", to=element_type),
            node("Add", ["copy", operand], "sum"),
            node("Cast", ["sum"], "out", to=cases.FLOAT),
        ]
        return helper.make_graph(steps, operand, [], [value("out", [4])])

    whole, real = branch("counts", cases.INT64), branch("x", cases.FLOAT)
    proto = cases.model(
        [node("If", ["flag"], "y", then_branch=whole, else_branch=real)],
        [value("flag", [], cases.BOOL), value("x", [4]), value("counts", [4], cases.INT64)],
        [value("y", [4])],
    )
    after = converted(saved(tmp_path, proto))
    onnx.checker.check_model(after, full_check=True)
    inputs = {"flag": np.array(True), "x": np.ones(4, "f"), "counts": np.full(4, 2049)}
    assert ReferenceEvaluator(after).run(None, inputs)[0].tolist() == [4098] * 4


def test_large_weights_go_to_a_file_beside_the_model(tmp_path):
    random = np.random.default_rng(0)
    weights = [cases.weight(random, "w", (64, 64)), cases.weight(random, "power", (32, 64), 0.01)]
    nodes = [
        node("MatMul", ["x", "w"], "h"),
        node("Exp", ["power"], "e"),
        node("Mul", ["h", "e"], "y"),
    ]
    proto = cases.model(nodes, [value("x", [32, 64])], [value("y", [32, 64])], weights)
    onnx.save(proto, tmp_path / "made.onnx", save_as_external_data=True, location="w.data")
    assert worst_error(tmp_path / "made.onnx", converted(tmp_path / "made.onnx")) < 5e-3
    assert (tmp_path / "converted/model.onnx").stat().st_size < 1024
