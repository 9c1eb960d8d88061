"""An operator in simpler ones computes what ONNX's evaluator computes for the operator itself."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

from tacticopt.model.graph import all_nodes
from tacticopt.model.node_names import origins_of
from tacticopt.model.trt8_workarounds import has_shorthands
from tacticopt.rewrites.decompose import decompose
from tests.cases import value
from tests.networks import save
from tests.rewrites.applying import assert_same, operators, request_for, run
from tests.rewrites.operators import EVERY, NODES, inputs_for, one_node


@pytest.mark.parametrize("name", NODES)
def test_the_simpler_nodes_compute_the_same_and_name_their_origin(name, tmp_path):
    before = one_node(*NODES[name])
    assert decompose(save(before, tmp_path), tmp_path / "spelled.onnx", EVERY)
    after = onnx.load(tmp_path / "spelled.onnx")
    onnx.checker.check_model(after, full_check=True)
    assert not decompose(tmp_path / "spelled.onnx", tmp_path / "again.onnx", EVERY)
    assert not has_shorthands(after)
    assert {origin for node in after.graph.node for origin in origins_of(node)} == {"own"}
    results = (ReferenceEvaluator(each).run(None, inputs_for(before)) for each in (after, before))
    for got, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


def test_a_node_in_a_branch_is_decomposed_too(tmp_path):
    text = """y = If(c) <then_branch = a () => (float[4] t) { t = Mish(x) },
                         else_branch = b () => (float[4] e) { e = Neg(x) }>"""
    before = one_node(18, "bool c, float[4] x", text)
    decompose(save(before, tmp_path), tmp_path / "spelled.onnx", EVERY)
    after = onnx.load(tmp_path / "spelled.onnx")
    onnx.checker.check_model(after, full_check=True)
    assert {node.op_type for node in all_nodes(after.graph)} == {
        "If",
        "Neg",
        "Softplus",
        "Tanh",
        "Mul",
    }


@pytest.mark.parametrize("equation", ["B i A, B a A -> B a i", "aBc,acZ", "...Ab,...bC"])
def test_an_einsum_gets_lower_case_letters_and_keeps_its_order(equation, tmp_path, g):
    x, weight = g.random(2, 3, 3, 3).astype("f")
    result = g("Einsum", "x", weight, equation=equation)
    rank = 2 if equation == "aBc,acZ" else 3
    path = save(g.model([value("x", [3, 3, 3])], (result, rank)), tmp_path)
    decompose(path, after := tmp_path / "spelled.onnx", ["Einsum"])
    np.testing.assert_allclose(run(after, {"x": x})[0], np.einsum(equation, x, weight), atol=1e-6)
    assert onnx.load(after).graph.node[0].attribute[0].s.islower()


@pytest.mark.parametrize(("tokens", "is_left"), [("6", False), ("2:4:6", True)])
def test_a_non_zero_goes_if_the_sizes_make_it_constant_and_no_other_node_does(
    tokens, is_left, tmp_path, g
):
    places = g("Range", 0, g("Gather", g("Shape", "x"), 0), 1)
    picked = g("Gather", "x", g("Squeeze", g("NonZero", g("Mod", places, 2)), [0]))
    result = g("MatMul", g("Identity", picked), g("Transpose", g.random(4, 4)))
    path = save(g.model([value("x", ["tokens", 4])], (result, 2)), tmp_path)
    request = request_for(path, dims=[f"tokens={tokens}"])
    decompose(path, after := tmp_path / "spelled.onnx", ["NonZero"], request)
    assert_same(path, after, request)
    assert ("NonZero" in operators(after)) == is_left
    assert {"Identity", "Squeeze", "Transpose"} <= set(operators(after))


@pytest.mark.parametrize("scale", [0.25, [0.5, 0.25, 2, 1]])
def test_an_integer_bias_becomes_a_float_one_and_a_weight_stays_quantized(scale, tmp_path, g):
    bias = g("DequantizeLinear", np.arange(4, dtype="i") - 9, scale, axis=0)
    weight = g("DequantizeLinear", np.eye(4, dtype="b"), 0.5)
    path = save(g.model([value("x", [2, 4])], (g("Gemm", "x", weight, bias), 2)), tmp_path)
    decompose(path, after := tmp_path / "spelled.onnx", ["DequantizeLinear"])
    assert_same(path, after)
    assert operators(after) == ["DequantizeLinear", "Gemm"]


@pytest.mark.parametrize(
    ("fill", "like", "goes"), [(0, "c", True), (1, "c", False), (0, "x", False)]
)
def test_only_zeros_of_its_own_shape_are_not_added_to_a_convolution(fill, like, goes, tmp_path):
    text = f"""c = Conv(x, w)  s = Shape({like})
               z = ConstantOfShape <value = float[1] {{{fill}}}> (s)  y = Add(z, c)"""
    before = one_node(17, "float[1, 2, 5] x, float[1, 2, 1] w", text)
    assert decompose(save(before, tmp_path), tmp_path / "out.onnx", ["ConstantOfShape"]) is goes
    if goes:
        assert [node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node] == ["Conv"]
