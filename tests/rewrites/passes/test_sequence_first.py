"""Sequence-first layout on the ways in which libraries cut heads out of their projections."""

import numpy as np
import onnx
import pytest

from tacticopt.rewrites.applying import applied_rewrites
from tests.cases import value
from tests.networks import save
from tests.rewrites.applying import assert_same, rewritten

BATCH, TOKENS, HEADS = 2, 12, 3
HEADS_FIRST = [0, 2, 1, 3]


def by_head(g, x, size):
    return g("Transpose", g("Reshape", x, [0, 0, -1, size]), perm=HEADS_FIRST)


def gathered(g, x, size):
    """As timm does it."""
    packed = g("Reshape", g.linear(x, HEADS * size, 3 * HEADS * size), [0, 0, 3, HEADS, size])
    packed = g("Transpose", packed, perm=[2, 0, 3, 1, 4])
    return [g("Gather", packed, at) for at in range(3)]


def sliced(g, x, size):
    """As GPT-2 does it."""
    packed, width = g.linear(x, HEADS * size, 3 * HEADS * size), HEADS * size
    parts = (g("Slice", packed, [at * width], [(at + 1) * width], [2]) for at in range(3))
    return [by_head(g, part, size) for part in parts]


def interleaved(g, x, size):
    """Each head has its query, key and value side by side, and the value is the widest."""
    packed = by_head(g, g.linear(x, HEADS * size, 2 * HEADS * size), 2 * size)
    bounds = [(0, size // 2), (size // 2, size), (size, 2 * size)]
    return [g("Slice", packed, [start], [end], [3]) for start, end in bounds]


def fewer_keys(g, x, size):
    width, memory = HEADS * size, g("Tanh", g("Slice", x, [0], [4], [1]))
    return [by_head(g, g.linear(each, width, width), size) for each in (x, memory, memory)]


def across_tokens(g, x, size):
    """The Reshape mixes tokens and heads, so that a head is no fixed set of columns."""
    width = HEADS * size
    return [g("Reshape", g.linear(x, width, width), [BATCH, HEADS, TOKENS, size]) for _ in range(3)]


def joined(g, operands, on_scores=lambda g, scores: scores):
    query, key, values = operands
    scores = g("MatMul", g("Mul", query, 0.05), g("Transpose", key, perm=[0, 1, 3, 2]))
    context = g("MatMul", g("Softmax", on_scores(g, scores)), values)
    return g("Reshape", g("Transpose", context, perm=HEADS_FIRST), [0, 0, -1])


def converted(g, folder, tokens, size):
    """The head size that attention has afterwards, or None if the rewrite has left it alone."""
    result = g.linear(tokens, HEADS * size, HEADS * size)
    path = save(g.model([value("x", [BATCH, TOKENS, HEADS * size])], (result, 3)), folder)
    assert_same(path, after := rewritten(path, "sequence_first"))
    if "sequence_first" not in applied_rewrites(after):
        return None
    graph = onnx.shape_inference.infer_shapes(onnx.load(after)).graph
    (weights,) = (node.output[0] for node in graph.node if node.op_type == "Softmax")
    (context,) = (node.output[0] for node in graph.node if weights in node.input)
    (found,) = (each for each in graph.value_info if each.name == context)
    return found.type.tensor_type.shape.dim[-1].dim_value


@pytest.mark.parametrize("heads", [gathered, sliced, interleaved, fewer_keys])
@pytest.mark.parametrize(("size", "padded"), [(10, 16), (20, 24), (32, 32)])
def test_heads_are_found_and_padded_in_the_weights(tmp_path, g, heads, size, padded):
    assert converted(g, tmp_path, joined(g, heads(g, "x", size)), size) == padded


def test_windows_may_be_put_together_before_the_last_projection(tmp_path, g):
    windows = g("Transpose", g("Reshape", "x", [BATCH, 4, 3, 30]), perm=HEADS_FIRST)
    context = joined(g, gathered(g, g("Reshape", windows, [-1, 4, 30]), 10))
    together = g("Transpose", g("Reshape", context, [BATCH, 3, 4, 30]), perm=HEADS_FIRST)
    assert converted(g, tmp_path, g("Reshape", together, [BATCH, TOKENS, 30]), 10) == 16


def test_heads_that_mix_tokens_stay(tmp_path, g):
    assert converted(g, tmp_path, joined(g, across_tokens(g, "x", 16)), 16) is None


@pytest.mark.parametrize(
    "on_scores",
    [
        lambda g, scores: g("Mul", scores, g.random(TOKENS)),
        lambda g, scores: g("Tanh", scores),
        lambda g, scores: g("Where", np.tri(TOKENS, dtype=bool), scores, 0.0),
    ],
    ids=["scaled by key", "capped", "filled with zeros"],
)
def test_a_keys_bias_that_does_not_cancel_stays(tmp_path, g, on_scores):
    assert converted(g, tmp_path, joined(g, gathered(g, "x", 16), on_scores), 16) is None
