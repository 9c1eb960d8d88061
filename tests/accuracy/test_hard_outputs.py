"""Outputs on which a plain error is wrong, one way or the other."""

import numpy as np
import pytest

import tacticopt
from tacticopt import InputError
from tests.accuracy.outputs import compared, normal, passes, rounded, sigmoid

pytestmark = pytest.mark.filterwarnings("error")

LOGITS, OTHERS = normal((8, 200)), normal((8, 200), 1)
HIDDEN = np.random.default_rng(2).random(LOGITS.shape) < 0.3
MASKS = [-100, -1e3, -1e4, -65504, -1e9, np.finfo("f").min, -np.inf, 1e9]
GATES = [None, "cosine", "topk", "top1"]


def masked(array, value):
    return np.where(HIDDEN, np.float32(value), array)


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("value", MASKS)
def test_a_mask_hides_neither_garbage_nor_its_own_loss(gate, value):
    reference = masked(LOGITS, value)
    assert passes(reference, masked(rounded(LOGITS), value), gate)
    assert not passes(reference, masked(OTHERS, value), gate)
    assert "mask" in str(compared(reference, LOGITS, gate))
    assert not passes(reference, masked(LOGITS, np.nan), gate)


@pytest.mark.parametrize("clamped", [-2e4, -65504, -np.inf])
@pytest.mark.parametrize("value", [-1e9, np.finfo("f").min, -np.inf])
def test_a_clamped_mask_passes(value, clamped):
    assert passes(masked(LOGITS, value), masked(rounded(LOGITS), clamped))
    assert not passes(masked(LOGITS, value), masked(LOGITS, -clamped))


def test_a_mask_that_was_added_to_the_scores_is_one_too():
    assert passes(LOGITS - 1e4 * HIDDEN, rounded(LOGITS - 1e4 * HIDDEN))
    assert not passes(LOGITS - 1e4 * HIDDEN, OTHERS - 1e4 * HIDDEN)


@pytest.mark.parametrize(
    "values",
    [LOGITS * 4e4, np.where(HIDDEN, -2e5 + 1e4 * OTHERS, LOGITS), masked(LOGITS, 3e5), [1, -3e5]],
    ids=["all large", "some large", "positive", "one outlier"],
)
def test_real_values_may_not_saturate(values):
    values = np.array(values, "f")
    assert not passes(values, values.clip(-65504, 65504))


@pytest.mark.parametrize("gate", ["topk", "cosine"])
@pytest.mark.parametrize("shape", [(4, 300, 1, 1), (4, 300, 1), (64, 1), (1, 1), (6, 1, 1, 1), ()])
def test_trailing_axes_of_one_do_not_blind_a_gate(gate, shape):
    reference = sigmoid(normal(shape, spread=1))
    assert passes(reference, rounded(reference), gate)
    assert not passes(reference, sigmoid(normal(shape, 5, spread=1)), gate)


@pytest.mark.parametrize("gate", [None, "topk", "cosine"])
@pytest.mark.parametrize("samples", [256, 50_000])
def test_one_wrong_sample_fails_however_large_the_batch(gate, samples):
    reference = normal((samples, 20))
    candidate = rounded(reference)
    assert passes(reference, candidate, gate)
    candidate[17] = normal(20, 3)
    assert not passes(reference, candidate, gate)


def test_one_wrong_row_of_ids_fails():
    ids = np.arange(256 * 16).reshape(256, 16)
    assert not passes(ids, ids + (np.arange(256) == 3)[:, None])


@pytest.mark.parametrize(
    "shape", [(1, 1, 64, 64), (2, 1, 8, 8), (2, 64, 64), (64, 64), (1, 64, 48, 1)]
)
@pytest.mark.parametrize("level", [-7, -9, -12, -20])
def test_an_empty_mask_may_differ_but_not_gain_an_object(shape, level):
    logits = level + normal(shape, spread=0.5)
    healthy = sigmoid(logits + normal(shape, 1, 0.05)).astype("e").astype("f")
    assert passes(sigmoid(logits), healthy)
    healthy.reshape(-1)[100:110] = 0.9
    assert not passes(sigmoid(logits), healthy)


def test_an_empty_picture_may_share_its_batch_with_a_full_one():
    logits = normal((4, 1, 32, 32), spread=0.5) - 9
    logits[0, 0, :8] += 15
    assert passes(sigmoid(logits), sigmoid(logits + normal(logits.shape, 1, 0.04)))


def test_tiny_values_that_are_no_mask_are_still_compared():
    assert not passes(normal((1, 1, 64, 64), 0, 1e-5), normal((1, 1, 64, 64), 1, 1e-5))
    weights = [np.exp(normal((1, 32, 4096), seed, 0.2)) for seed in (0, 1)]
    assert not passes(*(each / each.sum(axis=-1, keepdims=True) for each in weights))


DECISIONS = {
    "argmax": lambda logits: logits.argmax(axis=1),
    "kept axis": lambda logits: logits.argmax(axis=1, keepdims=True),
    "top 3": lambda logits: np.argsort(-logits, axis=1)[:, :3],
}


@pytest.mark.parametrize("decide", DECISIONS.values(), ids=DECISIONS)
@pytest.mark.parametrize("shape", [(4, 30), (2, 30, 3, 3)])
def test_an_id_may_flip_only_where_its_scores_tie(decide, shape):
    logits = normal(shape)
    logits[0, 7], logits[0, 9] = 20, 19.998
    twin = logits.copy()
    twin[0, 9] = 20.004
    reference = {"logits": logits, "ids": decide(logits)}
    assert passes(reference, {"logits": twin, "ids": decide(twin)})
    twin[0, 11] = 30
    assert not passes(reference, {"logits": logits, "ids": decide(twin)})
    assert not passes(reference, {"logits": logits, "ids": decide(logits) + 30})


def test_a_flag_may_flip_only_at_its_threshold():
    scores = np.array([0.1, 0.4999, 0.9], "f")
    reference = {"p": scores, "is_spam": scores > 0.5}
    assert passes(reference, {"p": scores, "is_spam": np.array([False, True, True])})
    assert not passes(reference, {"p": scores, "is_spam": np.array([True, False, True])})


def test_compare_takes_what_search_takes():
    reference, candidate = {"a": LOGITS, "b": LOGITS}, {"a": 2 * LOGITS, "b": 1.015 * LOGITS}
    assert not tacticopt.compare(reference, candidate)
    assert tacticopt.compare(reference, candidate, {"a": "cosine"}, "2%")
    assert tacticopt.compare(reference, candidate, {"a": "cosine", "*": "l2"}, 0.02)
    assert tacticopt.compare(reference, candidate, "cosine")
    assert str(tacticopt.compare(reference, {"a": LOGITS})) == "'b' is missing"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((LOGITS, LOGITS), "not a dict"),
        (({}, {}), "not a dict"),
        (({"y": "text"}, {"y": "text"}), "not an array of numbers"),
        (({"y": LOGITS}, {"y": LOGITS}, {"z": "l2"}), "no output 'z'"),
        (({"y": LOGITS}, {"y": LOGITS}, "boxes"), "cannot judge 'y' .float32, 8x200"),
        (({"y": LOGITS[:, :5]}, {"y": LOGITS[:, :5]}, "top5"), "more than five classes"),
        (({"y": LOGITS}, {"y": LOGITS}, None, "-1%"), "tolerance cannot be"),
    ],
)
def test_compare_names_a_mistake(arguments, words):
    with pytest.raises(InputError, match=words):
        tacticopt.compare(*arguments)
