import numpy as np
import onnx
import pytest

from tests.cases import value
from tests.networks import save
from tests.rewrites.applying import assert_same, checked, rewritten

PICTURE = [value("x", [2, 4, 6, 6])]
LAYERS = {
    "conv": lambda g: g("Conv", "x", g.random(6, 4, 3, 3)),
    "grouped": lambda g: g("Conv", "x", g.random(6, 2, 3, 3), g.random(6), group=2),
    "transposed": lambda g: g("ConvTranspose", "x", g.random(4, 3, 3, 3), g.random(6), group=2),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_chain_of_scales_and_shifts_goes_into_the_convolution(tmp_path, g, layer):
    y = g.batch_norm(LAYERS[layer](g), 6)
    y = g("Sub", g.random(6, 1, 1), g("Div", g("Mul", 2.0, y), 1 + g.rng.random((1, 6, 1, 1))))
    counts = checked(tmp_path, g.model(PICTURE, (g("Sub", y, [0.5]), 4)), "fold_scales")
    assert sum(counts.values()) == 1


@pytest.mark.parametrize("transposed", [0, 1])
def test_a_gemm_takes_its_batch_norm(tmp_path, g, transposed):
    y = g.batch_norm(g("Gemm", "x", g.random(4, 4), g.random(4), transB=transposed), 4)
    assert checked(tmp_path, g.model([value("x", [3, 4])], (y, 2)), "fold_scales") == {"Gemm": 1}


@pytest.mark.parametrize(
    "step",
    [
        pytest.param(lambda g, y: g("Mul", y, g.random(6)), id="along the width"),
        pytest.param(lambda g, y: g("Add", y, g.random(1, 6, 6, 6)), id="by position"),
        pytest.param(lambda g, y: g("Div", 1.0, y), id="a reciprocal"),
        pytest.param(lambda g, y: g("Add", g("Mul", y, 2.0), y), id="read twice"),
    ],
)
def test_anything_else_stays_as_it_is(tmp_path, g, step):
    y = step(g, g("Conv", "x", g.random(6, 4, 1, 1)))
    model = g.model(PICTURE, (y, 4))
    assert sum(checked(tmp_path, model, "fold_scales").values()) == len(model.graph.node)


def test_a_variance_beyond_fp16_is_gone_after_folding(tmp_path, g):
    features = g("Conv", "x", 1e3 * g.random(6, 4, 3, 3))
    y = g("BatchNormalization", features, *g.random(3, 6), np.full(6, 1e8))
    result = rewritten(path := save(g.model(PICTURE, (y, 4)), tmp_path), "fold_scales")
    assert_same(path, result)
    weights = onnx.load(result).graph.initializer
    assert max(np.abs(onnx.numpy_helper.to_array(each)).max() for each in weights) < 10


def restored(g, y, like):
    return g("Reshape", y, g("Shape", like))


def across(g, y):
    return g("Transpose", y, perm=[0, 2, 1])


# Of a product with 6 tokens and 6 channels, and whether its BatchNorm is on the channels.
MOVED = {
    "flattened": (lambda g, y: restored(g, g.batch_norm(g("Flatten", y, axis=2), 6), y), True),
    "reshaped": (lambda g, y: restored(g, g.batch_norm(g("Reshape", y, [-1, 6]), 6), y), True),
    "transposed": (lambda g, y: across(g, g.batch_norm(across(g, y), 6)), True),
    "on the tokens": (lambda g, y: g.batch_norm(y, 6), False),
    "mixed up": (lambda g, y: g.batch_norm(g("Reshape", y, [-1, 6, 2]), 6), False),
}


@pytest.mark.parametrize("name", MOVED)
def test_a_batch_norm_is_folded_through_moves_that_keep_the_channels(tmp_path, g, name):
    normalized, folds = MOVED[name]
    model = g.model([value("x", ["batch", 6, 4])], (normalized(g, g.linear("x", 4, 6)), 3))
    counts = checked(tmp_path, model, "fold_scales", dims=["batch=1:2:3"])
    assert (counts["MatMul"], counts["BatchNormalization"]) == (1, not folds)
