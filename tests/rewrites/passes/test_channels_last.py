import numpy as np
import onnx
import pytest

from tacticopt.rewrites.applying import describe_model
from tests.cases import value
from tests.networks import save
from tests.rewrites.applying import checked, rewritten
from tests.rewrites.examples import Graph
from tests.rewrites.hybrids import (
    TO_PICTURE,
    TO_TOKENS,
    conv,
    mixed_block,
    norm,
    picture_of,
    tokens_of,
)

KNOB = "channels_last"
PICTURE = [value("x", [2, 8, 4, 6])]


def moves(folder, model):
    nodes = onnx.load(rewritten(save(model, folder), KNOB)).graph.node
    return [tuple(n.attribute[0].ints) for n in nodes if n.op_type == "Transpose"]


@pytest.mark.parametrize("opset", [17, 18])
@pytest.mark.parametrize("batch", [1, 2, "batch"])
def test_the_layers_around_a_convolution_work_on_pictures(tmp_path, rng, batch, opset):
    inputs = {"x": rng.normal(size=(3 if batch == "batch" else batch, 3, 4, 6)).astype("f")}
    model = mixed_block(Graph(rng, opset), batch)
    counts = checked(tmp_path, model, KNOB, inputs=inputs)
    assert (counts["Conv"], counts["MatMul"], counts["LayerNormalization"]) == (5, 1, 0)
    assert moves(tmp_path, model) == [TO_TOKENS]


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_an_mlp_between_two_transposes_becomes_convolutions(tmp_path, g, axes):
    x = conv(g, "x", 8, 8, axes)
    tokens = norm(g, g("Transpose", x, perm=[0, *range(2, axes + 2), 1]))
    tokens = g("Mul", g.linear(g("Relu", g.linear(tokens, 8, 16)), 16, 8, False), g.random(8))
    result = g("Add", x, g("Transpose", tokens, perm=[0, axes + 1, *range(1, axes + 1)]))
    model = g.model([value("x", [2, 8, *[8] * axes])], (result, axes + 2))
    counts = checked(tmp_path, model, KNOB)
    assert (counts["Conv"], counts["MatMul"], counts["Transpose"]) == (3, 0, 0)


def test_tokens_that_no_normalization_writes_are_moved_by_one_transpose(tmp_path, g):
    tokens = g.linear(g("Softmax", tokens_of(g, conv(g, "x", 8, 8)), axis=1), 8, 8)
    model = g.model(PICTURE, (conv(g, picture_of(g, tokens), 8, 8), 4))
    assert checked(tmp_path, model, KNOB)["MatMul"] == 1
    assert moves(tmp_path, model) == [TO_TOKENS, TO_PICTURE]


@pytest.mark.parametrize("batch", [2, "batch"])
def test_patches_are_folded_before_their_normalization(tmp_path, g, batch):
    """As in MobileViT, where the channels share an axis with the batch on the way."""
    patches = g("Reshape", norm(g, "x"), [-1, 4, 6, 8])
    patches = g("Reshape", g("Transpose", patches, perm=(0, 3, 2, 1)), [-1, 3, 2, 2])
    picture = g("Reshape", g("Transpose", patches, perm=(0, 2, 1, 3)), [-1, 8, 4, 6])
    model = g.model([value("x", [batch, 4, 6, 8])], (conv(g, picture, 8, 8), 4))
    inputs = {"x": g.random(2, 4, 6, 8).astype("f")}
    assert checked(tmp_path, model, KNOB, inputs=inputs)["LayerNormalization"] == 0
    assert [order[-1] == len(order) - 1 for order in moves(tmp_path, model)] == [True, False]


@pytest.mark.parametrize("seed", range(24))
def test_any_chain_of_moves_keeps_its_meaning(tmp_path, seed):
    g = Graph(rng := np.random.default_rng(seed))
    x = tokens_of(g, conv(g, "x", 8, 8))
    for _ in range(2):
        last = [8] if seed % 4 else [2, 4]
        shape = [*rng.permutation([2, 2, 3, 4]), *last]
        order = [*rng.permutation(4), *range(4, len(shape))] if seed % 3 else None
        x = g("Transpose", g("Reshape", x, shape), perm=order or rng.permutation(len(shape)))
        x = norm(g, g("Reshape", x, [2, 24, 8])) if seed % 2 else g("Reshape", x, [2, 24, 8])
    model = g.model(PICTURE, (conv(g, picture_of(g, x), 8, 8), 4))
    assert checked(tmp_path, model, KNOB)["Conv"] == 2


@pytest.mark.parametrize("kind", ["direct", "no picture", "channels cut"])
def test_a_model_with_nothing_to_gain_does_not_match(tmp_path, g, kind):
    x = "x" if kind == "no picture" else conv(g, "x", 8, 8)
    if kind == "direct":
        x = g("Reshape", g("Transpose", x, perm=TO_TOKENS), [2, 24, 8])
    else:
        x = g("Transpose", g("Reshape", x, [4, 4, 24]), perm=(0, 2, 1))
    model = g.model(PICTURE, (g("Softmax", x), 3))
    assert not describe_model(save(model, tmp_path)).rewrites[KNOB]


def test_sizes_that_only_the_request_fixes_are_enough(tmp_path, g):
    x = conv(g, "x", 8, 8)
    tokens = g("Transpose", norm(g, tokens_of(g, x)), perm=(0, 2, 1))
    result = conv(g, g("Reshape", tokens, g("Shape", x)), 8, 8)
    model = g.model([value("x", ["n", 8, "h", "w"])], (result, 4))
    assert describe_model(save(model, tmp_path)).rewrites[KNOB]
    counts = checked(tmp_path, model, "fold_constants", KNOB, shapes={"x": (2, 8, 4, 6)})
    assert (counts["Transpose"], counts["Reshape"]) == (0, 0)
