import numpy as np
import pytest

from tacticopt import InputError
from tacticopt.accuracy.gate import Gate
from tacticopt.accuracy.kinds import parse_gates
from tacticopt.core.records.tensors import TensorSpec


def judge(reference, candidate, kind=None, selection=None):
    """Each side is an array, a dict of outputs, or a list of those for several input sets."""
    sides = [side if isinstance(side, list) else [side] for side in (reference, candidate)]
    sides = [[s if isinstance(s, dict) else {"y": s} for s in side] for side in sides]
    specs = [TensorSpec(name, "float32", (), selection=selection) for name in sides[0][0]]
    return Gate(specs, parse_gates([kind] if kind else [], specs).kinds, 1e-2).judge(*sides)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def blurred(array, random, amount=1e-3):
    return array * (1 + amount * random.standard_normal(array.shape))


def test_relative_l2_and_its_bound(random):
    y = random.normal(size=(4, 100))
    assert judge(y, y * 1.009).worst.error == pytest.approx(0.009)
    assert judge(y, y * 1.009).passed
    assert not judge(y, y * 1.011).passed


def test_a_zero_reference_is_judged_absolutely():
    assert judge(np.zeros(100), np.full(100, 0.005)).worst.error == pytest.approx(0.005)


def test_small_outputs_are_pooled_and_large_ones_are_not():
    near_zero = [np.array(1e-4), np.array(2.0)]
    assert judge(near_zero, [value + 1e-3 for value in near_zero]).passed
    large = [np.full(100, 1e-4), np.full(100, 2.0)]
    assert not judge(large, [array + 1e-3 for array in large]).passed


@pytest.mark.parametrize("kind", [None, "abs", "cosine", "topk", "detections"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_no_gate_lets_a_new_nan_through(random, kind, bad):
    y = random.random((1, 20, 6))
    broken = y.copy()
    broken[0, 3, 2] = bad
    assert judge(y, y, kind).passed
    assert "NaN" in str(judge(y, broken, kind))


def test_an_infinity_in_the_reference_is_no_excuse_for_the_rest():
    y = np.array([-np.inf, 1.0, 2.0])
    assert judge(y, np.array([-65504, 1.0, 2.0])).passed
    assert not judge(y, np.array([-np.inf, 1.0, 3.0])).passed


def test_shapes_must_be_equal():
    assert "shape 2x4, not 2x5" in str(judge(np.ones((2, 5), int), np.ones((2, 4), int)))


def test_integers_are_judged_by_the_share_that_differ():
    labels = np.full(1000, 900)
    assert judge(labels, labels + (np.arange(1000) < 10)).passed
    assert not judge(labels, labels + (np.arange(1000) < 11)).passed


def yolo(random, classes=80, logit=-6.0):
    boxes = random.uniform(10, 640, (1, 4, 2100))
    return boxes, random.normal(logit, 1.5, (1, classes, 2100))


@pytest.mark.parametrize("classes", [1, 80])
@pytest.mark.parametrize("channels_last", [False, True])
def test_boxes_do_not_swamp_scores(random, classes, channels_last):
    boxes, logits = yolo(random, classes)

    def output(boxes, scores):
        joined = np.concatenate([boxes, scores], axis=1)
        return joined.transpose(0, 2, 1) if channels_last else joined

    reference = output(boxes, 1 / (1 + np.exp(-logits)))
    zeroed = output(boxes, np.zeros_like(logits))
    assert np.linalg.norm(zeroed - reference) / np.linalg.norm(reference) < 1e-3
    assert f"{classes} of the {classes + 4} channels" in str(judge(reference, zeroed))
    assert not judge(reference, zeroed).passed
    healthy = output(blurred(boxes, random), 1 / (1 + np.exp(-blurred(logits, random))))
    assert judge(reference, healthy).passed


def test_dead_channels_are_not_held_to_a_relative_error(random):
    features = np.maximum(random.normal(size=(1, 64, 7, 7)), 0)
    features[:, :20] *= 1e-7
    assert judge(features, features + 1e-6 * random.random(features.shape)).passed


def candidates(random, count=1000):
    corners = random.uniform(0, 640, (count, 4))
    return np.column_stack([corners, random.uniform(0, 1, count), random.integers(0, 80, count)])


def top_rows(rows, random=None, keep=300):
    rows = rows.copy()
    if random:
        rows[:, :5] = blurred(rows[:, :5], random)
    return rows[np.argsort(-rows[:, 4])[:keep]]


LAYOUTS = {
    "one tensor": lambda rows: rows[np.newaxis],
    "no batch": lambda rows: rows,
    "padded": lambda rows: np.pad(rows, ((0, 400 - len(rows)), (0, 0)))[np.newaxis],
    "three tensors": lambda rows: {
        "boxes": rows[:, :4],
        "scores": rows[:, 4],
        "labels": rows[:, 5].astype(int),
    },
    "with a count": lambda rows: {
        "count": np.array([[len(rows)]]),
        "boxes": np.resize(rows[:, :4], (1, 400, 4)),
        "scores": np.resize(rows[:, 4], (1, 400)),
        "labels": np.resize(rows[:, 5].astype(int), (1, 400)),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_rows_may_reorder_under_healthy_noise(layout):
    for seed in range(5):
        random = np.random.default_rng(seed)
        rows = candidates(random)
        reference = layout(top_rows(rows))
        for keep in (300, 299):
            healthy = layout(top_rows(rows, random, keep))
            assert not judge(reference, healthy).passed
            assert judge(reference, healthy, selection="nms").passed
            assert judge(reference, healthy, "detections").passed


DAMAGE = {
    "scores zeroed": lambda rows: rows * [1, 1, 1, 1, 0, 1],
    "scores lowered": lambda rows: rows * [1, 1, 1, 1, 0.95, 1],
    "boxes moved": lambda rows: rows + np.array([15, 15, 15, 15, 0, 0]),
    "classes wrong": lambda rows: rows + np.outer(np.arange(300) % 10 == 0, [0, 0, 0, 0, 0, 1]),
    "best rows lost": lambda rows: rows[10:],
    "nothing found": lambda rows: rows[:0],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damaged_detections_fail(random, layout, damage):
    rows = top_rows(candidates(random))
    assert not judge(layout(rows), layout(damage(rows)), selection="nms").passed


def test_scores_that_all_but_tie_are_still_checked(random):
    rows = candidates(random)
    rows[:, 4] = 1e-3 * (1 + 0.01 * rows[:, 4])
    reference = top_rows(rows)[np.newaxis]
    assert judge(reference, top_rows(rows, random)[np.newaxis], "detections").passed
    assert not judge(reference, reference * [1, 1, 1, 1, 0, 1], "detections").passed
    assert not judge(reference, reference * [0, 0, 0, 0, 1, 1], "detections").passed


def test_top_k_forgives_ties_and_nothing_else():
    logits = np.array([[9.0, 5.0, 4.999, 3, 2, 1, 0]])
    assert judge(logits, 10 * logits[:, [0, 2, 1, 3, 4, 5, 6]], "topk").passed
    assert not judge(logits, logits[:, [1, 0, 2, 3, 4, 5, 6]], "topk").passed


def test_cosine_ignores_scale_and_abs_does_not(random):
    y = random.normal(size=(4, 32))
    assert judge(y, 3 * y, "cosine").passed
    assert not judge(y, y * [[1], [1], [1], [-1]], "cosine").passed
    assert judge(y, y + 0.02, "y=abs").worst.error == pytest.approx(0.02)


def test_a_gate_of_the_users_own(tmp_path, monkeypatch):
    (tmp_path / "my_gates.py").write_text(
        "def same_sign(a, b): return (a * b > 0).all()\n"
        "def gap(a, b): return abs(a - b).max()\n"
        "def broken(a, b): return 1 / 0\n"
    )
    monkeypatch.chdir(tmp_path)
    y = np.ones(3)
    assert judge(y, 5 * y, "y=my_gates:same_sign").passed
    assert not judge(y, -y, "y=my_gates:same_sign").passed
    assert judge(y, 5 * y, "y=my_gates:gap").worst.error == 4
    for kind, words in (("my_gates:broken", "ZeroDivision"), ("nowhere:f", "cannot be imported")):
        with pytest.raises(InputError, match=words):
            judge(y, y, f"y={kind}")


@pytest.mark.parametrize(("gate", "words"), [("z=l2", "no output 'z'"), ("y=cosin", "'cosine'")])
def test_gate_mistakes_are_named(gate, words):
    with pytest.raises(InputError, match=words):
        judge(np.ones(1), np.ones(1), gate)
