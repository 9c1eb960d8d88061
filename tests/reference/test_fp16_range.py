import numpy as np
import onnx
import pytest

from tacticopt.data.synthetic import make_inputs
from tacticopt.model.reading import read_model
from tacticopt.reference.activations import beyond_fp16, float_nodes
from tests import cases
from tests.cases import constant, node, value
from tests.rewrites.applying import rewritten


@pytest.mark.parametrize(
    ("factor", "suspects"),
    [(1e5, ["b_node", "c_node"]), (1e-6, ["b_node", "c_node"]), (10, []), (np.inf, [])],
)
def test_the_writer_and_readers_of_a_tensor_out_of_range_are_suspects(tmp_path, factor, suspects):
    nodes = [node("Exp", ["x"], "a"), node("Mul", ["a", "k"], "b"), node("Sigmoid", ["b"], "c")]
    nodes += [node("Shape", ["b"], "dims"), node("Reshape", ["c", "dims"], "y")]
    built = cases.model(nodes, [value("x", [4, 4])], [value("y", [4, 4])], [constant("k", factor)])
    onnx.save(built, path := tmp_path / "model.onnx")
    assert float_nodes(path) == ["a_node", "b_node", "c_node", "y_node"]
    assert beyond_fp16(path, make_inputs(read_model(path).inputs, {})) == suspects


def test_a_rewritten_graph_is_described_by_the_users_own_nodes(model):
    path = model("attention")
    assert set(float_nodes(rewritten(path, "merge_projections"))) == set(float_nodes(path))


def test_a_loud_set_does_not_hide_an_underflow_in_a_quiet_one(tmp_path):
    nodes = [node("Neg", ["x"], "a"), node("Mul", ["a", "a"], "y")]
    built = cases.model(nodes, [value("x", [8, 8])], [value("y", [8, 8])])
    onnx.save(built, path := tmp_path / "model.onnx")
    assert beyond_fp16(path, make_inputs(read_model(path).inputs, {})) == ["y_node"]
