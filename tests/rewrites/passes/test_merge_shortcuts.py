import pytest

from tests.cases import value
from tests.rewrites import examples
from tests.rewrites.applying import checked


def test_a_projection_shortcut_joins_its_block_once_batch_norm_is_folded(tmp_path, rng):
    counts = checked(tmp_path, examples.bottleneck(rng), "fold_scales", "merge_shortcuts")
    assert (counts["Conv"], counts["Concat"], counts["Add"]) == (3, 1, 1)


@pytest.mark.parametrize("kind", ["strided", "broadcast", "read again", "one channel"])
def test_other_sums_stay(tmp_path, g, kind):
    smaller = g("MaxPool", "x", kernel_shape=[2, 2], strides=[2, 2])
    source = {"strided": "x", "broadcast": g("GlobalAveragePool", "x")}.get(kind, smaller)
    weight = g.random(1 if kind == "one channel" else 6, 4, 1, 1)
    shortcut = g("Conv", source, weight, strides=[1 + (kind == "strided")] * 2)
    total = g("Add", g("Conv", smaller, g.random(6, 4, 1, 1)), shortcut)
    result = g("Mul", total, shortcut if kind == "read again" else 2.0)
    model = g.model([value("x", [2, 4, 8, 8])], (result, 4))
    assert checked(tmp_path, model, "merge_shortcuts")["Conv"] == 2
