import numpy as np
import pytest

from tacticopt.accuracy.gate import Gate
from tacticopt.core.arrays.saved_sets import CLASS, Samples
from tacticopt.core.records.tensors import TensorSpec
from tests.accuracy.outputs import (
    OBJECTS,
    discs,
    logits,
    normal,
    rounded,
    softmax,
    spoken,
    without_some,
    yolo,
)

RESIZED = Samples(is_resized=True)


def judged(kind, real, *resized, labels=None, samples=RESIZED):
    """Each set is the reference's output and the candidate's."""
    gate = Gate([TensorSpec("y", "float32", ())], {"y": kind}, 0.01)
    sides = ([{"y": pair[side]} for pair in (real, *resized)] for side in (0, 1))
    first = Samples(None if labels is None else {CLASS: labels})
    return gate.judge(*sides, [first, *[samples] * len(resized)])


def noisy(scores, share, seed=1):
    return scores, scores + normal(scores.shape, seed, share * scores.std())


@pytest.mark.parametrize("usual", [0.001, 0.08])
def test_many_changed_answers_fail_though_l2_is_moderate(usual):
    clear = 20 * np.eye(100, dtype="f")[np.arange(200) % 100] + normal((200, 100))
    result = judged("top1", noisy(clear, usual), noisy(normal((64, 100), 2), 0.22))
    assert (result.passed, result.task.candidate) == (False, 1)
    assert "top-1 agreement" in str(result)


def test_sets_of_one_sample_are_counted_together():
    real, scores = normal((100, 10)), normal((16, 1, 10), 2) + 100
    pairs = [(row, row[:, ::-1] if number >= 11 else row) for number, row in enumerate(scores)]
    assert judged("top1", (real, real), *pairs[:12]).passed
    assert not judged("top1", (real, real), *pairs).passed


def test_one_flip_that_was_tiled_is_one_flip():
    real, scores = normal((100, 10)), normal((8, 10), 2) + 100
    flipped = np.r_[scores[:1, ::-1], scores[1:]]
    pair = tuple(np.tile(side, (8, 1)) for side in (scores, flipped))
    tiled = RESIZED._replace(size=64, copies=tuple(range(8, 64)))
    assert judged("top1", (real, real), pair, samples=tiled).passed
    assert not judged("top1", (real, real), pair).passed


@pytest.mark.parametrize("noise", [0.001, 0.06], ids=["fp16", "int8"])
@pytest.mark.parametrize("rows", [1, 4, 32])
def test_a_healthy_engine_is_not_rejected_by_chance(noise, rows):
    real = noisy(normal((500, 50)), noise)
    labels = np.where(np.arange(500) % 10, real[0].argmax(axis=1), 0)
    for seed in range(30):
        resized = noisy(normal((rows, 50), 100 + seed), noise, seed)
        assert "another of its shapes" not in str(judged("top1", real, resized, labels=labels))


def test_masks_objects_and_characters_are_held_there_too():
    crowd = [((40 * n + 30, 90, 30, 30), n % 8, 0.9) for n in range(12)]
    for kind, real, reference, spoiled in (
        ("iou", discs(), discs(), discs(1)),
        ("boxes", yolo(objects=OBJECTS), yolo(objects=crowd), yolo(objects=crowd[:8])),
        ("ctc", logits(spoken()), logits(spoken(8)), logits(without_some(spoken(8)))),
    ):
        assert judged(kind, (real, real), (reference, rounded(reference))).passed
        assert "another of its shapes" in str(judged(kind, (real, real), (reference, spoiled)))


def test_the_same_text_may_lie_in_other_frames_there():
    real, line = softmax(logits(spoken())), spoken(1)
    pair = softmax(logits(line)), softmax(logits(np.roll(line, 1)))
    assert judged("ctc", (real, real), pair).passed
