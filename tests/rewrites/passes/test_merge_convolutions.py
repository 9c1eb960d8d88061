import pytest

from tacticopt.rewrites.applying import describe_model
from tests.cases import value
from tests.networks import save
from tests.rewrites import examples
from tests.rewrites.applying import checked


def test_heads_merge_with_their_activation_once_batch_norm_is_folded(tmp_path, rng):
    counts = checked(tmp_path, examples.detector(rng), "fold_scales", "merge_convs")
    assert (counts["Conv"], counts["Split"], counts["Mul"]) == (2, 1, 1)


@pytest.mark.parametrize(
    ("kernel", "other", "activation"),
    [
        (1, {}, "Relu"),
        (3, {"pads": [1] * 4}, "Relu"),
        (3, {"strides": [2, 2]}, "Relu"),
        (3, {}, "Tanh"),
    ],
)
def test_light_or_unlike_convolutions_stay_apart(tmp_path, g, kernel, other, activation):
    first = g("Relu", g("Conv", "x", g.random(4, 4, kernel, kernel)))
    second = g(activation, g("Conv", "x", g.random(4, 4, kernel, kernel), **other))
    model = g.model([value("x", [1, 4, 8, 8])], (first, 4), (second, 4))
    assert not describe_model(save(model, tmp_path)).rewrites["merge_convs"]
