"""Rewrites that must change no result, and the search for tensors beyond FP16's range."""

import numpy as np
import onnx
import onnxruntime
import pytest

from tacticopt.data.synthetic import make_inputs
from tacticopt.model.node_names import read_with_node_names, rewrite_file
from tacticopt.model.reading import read_model
from tacticopt.reference.fp16_range import beyond_fp16, float_nodes
from tacticopt.rewrites.identity_elimination import drop_aliases
from tacticopt.rewrites.space_to_depth import fold_stems
from tests import cases
from tests.cases import constant, node, value, weight
from tests.networks import residual_network, save


def assert_same(path, rewrite):
    rewrite_file(rewrite, path, rewritten := path.with_name("rewritten.onnx"))
    inputs = make_inputs(read_model(path).inputs, {})[0]
    before, after = (onnxruntime.InferenceSession(p).run(None, inputs) for p in (path, rewritten))
    np.testing.assert_allclose(after[0], before[0], atol=1e-4)
    return rewritten


def stem(size, kernel, stride, pads):
    weights = [weight(np.random.default_rng(0), "w", (8, 3, kernel, kernel))]
    conv = node("Conv", ["x", "w"], "y", strides=[stride] * 2, pads=pads)
    return cases.model([conv], [value("x", [2, 3, size, size])], [value("y", None)], weights)


@pytest.mark.parametrize(
    ("kernel", "stride", "pads"),
    [(7, 2, [3] * 4), (3, 2, [1] * 4), (3, 2, [0, 0, 1, 1]), (16, 16, [0] * 4), (11, 4, [2] * 4)],
)
def test_a_folded_stem_computes_the_same(tmp_path, kernel, stride, pads):
    path = save(stem(32, kernel, stride, pads), tmp_path)
    assert read_model(path).has_stem
    assert not read_model(assert_same(path, fold_stems)).has_stem


@pytest.mark.parametrize("size", [33, "side"])
def test_a_picture_that_may_not_be_whole_blocks_is_not_folded(tmp_path, size):
    assert not read_model(save(stem(size, 3, 2, [1] * 4), tmp_path)).has_stem


def test_shared_weights_are_read_directly(tmp_path):
    path = save(residual_network(), tmp_path)
    assert read_model(path).has_aliases
    rewritten = assert_same(path, lambda model, folder: drop_aliases(model))
    assert "Identity" not in read_model(rewritten).operators


def test_nameless_nodes_get_labels_of_their_own(tmp_path):
    built = residual_network()
    for each in built.graph.node:
        each.name = "" if each.op_type == "Relu" else "same"
    names = [each.name for each in read_with_node_names(save(built, tmp_path)).graph.node]
    assert names == [each.output[0] for each in built.graph.node]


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
