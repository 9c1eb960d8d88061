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
from tests.networks import save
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
