import numpy as np
import pytest

from tacticopt.rewrites.matching import describe_model
from tests import cases
from tests.cases import node, value, weight
from tests.networks import save
from tests.rewrites.applying import assert_same, rewritten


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
    assert describe_model(path).has_stem
    assert_same(path, result := rewritten(path, "fold_stem"))
    assert not describe_model(result).has_stem


@pytest.mark.parametrize("size", [33, "side"])
def test_a_picture_that_may_not_be_whole_blocks_is_not_folded(tmp_path, size):
    assert not describe_model(save(stem(size, 3, 2, [1] * 4), tmp_path)).has_stem
