import numpy as np
import pytest

from tacticopt.rewrites.applying import describe_model
from tests import cases
from tests.cases import node, value, weight
from tests.networks import save
from tests.rewrites.applying import assert_same, checked, rewritten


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
    assert describe_model(path).rewrites["fold_stem"]
    assert_same(path, result := rewritten(path, "fold_stem"))
    assert not describe_model(result).rewrites["fold_stem"]


@pytest.mark.parametrize(
    ("size", "dims", "is_folded"),
    [
        (33, [], False),
        ("side", ["side=32"], True),
        ("side", ["side=33"], False),
        ("side", ["side=16:32:32"], False),
    ],
)
def test_only_a_picture_that_is_sure_to_be_whole_blocks_is_folded(tmp_path, size, dims, is_folded):
    counts = checked(tmp_path, stem(size, 3, 2, [1] * 4), "fold_stem", dims=dims)
    assert ("SpaceToDepth" in counts) == is_folded


def test_a_channels_last_picture_is_folded_after_its_transpose(tmp_path, g):
    picture = g("Transpose", g("Sub", g("Mul", 2.0, "x"), g.random(3)), perm=[0, 3, 1, 2])
    y = g("Conv", picture, g.random(8, 3, 3, 3), strides=[2, 2], pads=[0, 0, 1, 1])
    assert "SpaceToDepth" in checked(
        tmp_path, g.model([value("x", [1, 8, 12, 3])], (y, 4)), "fold_stem"
    )
