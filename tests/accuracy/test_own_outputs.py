"""Which outputs and which labels a gate takes."""

import numpy as np
import pytest

from tacticopt import InputError, compare
from tacticopt.accuracy.gate import Gate
from tacticopt.core.arrays.saved_sets import CLASS, Samples
from tacticopt.core.records.tensors import TensorSpec
from tests.accuracy.outputs import compared, detr, discs, normal, passes, rounded, sigmoid, softmax

pytestmark = pytest.mark.filterwarnings("error")

LOGITS = normal((300, 10))
HEADS = {
    "a positive number": 40 + normal((300, 1), 1),
    "a signed number": normal((300, 1), 1),
    "a rating": sigmoid(normal((300,), 1)),
    "coordinates": normal((300, 4), 1),
    "a vector": normal((300, 128), 1),
    "a map": normal((300, 8, 8), 1),
}


def gates_of(outputs, gate, **options):
    return [each.gate for each in compared(outputs, outputs, gate, **options).outputs]


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize("gate", ["top1", "top5", "topk"])
def test_a_head_beside_class_scores_keeps_l2(head, gate):
    for scores in ({"logits": LOGITS}, {"a": softmax(LOGITS)}, {"a": np.log(softmax(LOGITS))}):
        assert gates_of({"b": head, **scores}, gate) == ["l2", gate]
    assert not passes({"a": LOGITS, "b": head}, {"a": LOGITS, "b": 1.05 * head}, gate)


def test_unnamed_logits_are_shown_by_labels_by_ids_or_by_standing_alone():
    outputs, ids = {"a": LOGITS, "b": HEADS["coordinates"]}, LOGITS.argmax(axis=1)
    assert gates_of(outputs, "top1") == ["l2", "l2"]
    assert gates_of(outputs, "top1", labels=ids) == ["top1", "l2"]
    assert gates_of(outputs | {"c": ids}, "top1") == ["top1", "l2", "top1"]
    assert gates_of(outputs | {"b": HEADS["a positive number"]}, "top1") == ["top1", "l2"]
    assert (
        gates_of(outputs | {"aux": LOGITS + normal((300, 10), 2, 0.5)}, "top1")[::2] == ["top1"] * 2
    )


@pytest.mark.parametrize("gates", [{"a": "top1", "b": "top1"}, {"*": "top1", "b": "top1"}])
def test_an_output_that_is_named_is_taken_on_the_users_word(gates):
    outputs = {"a": softmax(LOGITS), "b": normal((300, 4))}
    assert [each.gate for each in compare(outputs, outputs, gates).outputs] == ["top1", "top1"]


@pytest.mark.parametrize(
    "values", [HEADS["a positive number"], np.add(normal((300, 2)), [170, 60])]
)
def test_an_output_with_nothing_to_decide_keeps_l2_even_alone(values):
    assert passes(values, rounded(values), "top1")
    assert not passes(values, values + 9, "top1")


@pytest.mark.parametrize(
    ("name", "gate"),
    [("steering_angle", "l2"), ("reg", "l2"), ("age_logit", "top1"), ("y", "top1")],
)
def test_a_lone_number_that_is_named_as_a_measurement_keeps_l2(name, gate):
    assert gates_of({name: HEADS["a signed number"]}, "top1") == [gate]


@pytest.mark.parametrize(
    "head", [{"attribute_probs": sigmoid(LOGITS[::-1])}, {"quality_scores": LOGITS[::-1]}]
)
def test_sigmoids_and_mere_scores_give_way_to_class_scores(head):
    assert gates_of({"logits": LOGITS} | head, "top1") == ["top1", "l2"]
    assert gates_of({"b": HEADS["a vector"]} | head, "top1") == ["l2", "top1"]


def test_scores_with_one_axis_are_also_read_as_one_for_each_sample():
    scores = normal(400)
    assert passes(scores, rounded(scores), "top1")
    assert not passes(scores, np.abs(scores) * 2 + 9 * (scores == scores.max()), "top1")


SLOPE = np.broadcast_to(np.linspace(0.01, 1, 80, dtype="f"), (6, 1, 80, 80))
MAPS = {
    "metres": 70 * SLOPE,
    "from 0 to 1": SLOPE,
    "bytes": (255 * SLOPE + normal(SLOPE.shape, spread=2)).clip(0, 255).astype("u1"),
    "a flow": normal((6, 2, 80, 80)),
    "features": np.maximum(normal((6, 32, 20, 20)), 0),
}


@pytest.mark.parametrize("other", MAPS.values(), ids=MAPS)
def test_a_map_beside_masks_keeps_l2(other):
    for masks in ({"a": discs()}, {"a": discs() > 0.5}, {"masks": 9 * discs() - 4}):
        assert gates_of(masks | {"b": other}, "iou") in (["iou", "l2"], ["iou", "mismatch"])


def test_a_depth_map_is_no_mask_even_alone():
    assert not passes(MAPS["metres"], 1.2 * MAPS["metres"], "iou")


def test_masks_that_hold_nothing_keep_l2():
    empty = normal((2, 1, 40, 40), spread=1) - 9
    assert passes(empty, rounded(empty), "iou")
    assert not passes(empty, 2 * empty, "iou")


def test_cosine_leaves_measurements_to_l2():
    outputs = {"a": HEADS["a vector"], "b": HEADS["coordinates"], "c": MAPS["metres"]}
    assert gates_of(outputs, "cosine") == ["cosine", "l2", "l2"]


def test_hidden_states_are_not_taken_for_a_detectors_logits():
    assert gates_of({"a": normal((1, 50, 32)), **detr()}, "boxes") == ["l2", "boxes", "boxes"]


@pytest.mark.parametrize("classes", [5, 9])
def test_one_common_class_hides_no_lost_tokens(classes):
    tags = np.where(np.arange(4000) % 20, 0, 1 + np.arange(4000) // 20 % (classes - 1))
    fewer = np.where(np.arange(4000) % 200, tags, 0)
    sides = [9 * np.eye(classes, dtype="f")[each.reshape(40, 100)] for each in (tags, fewer)]
    for labels in (None, tags.reshape(40, 100)):
        result = compared(*sides, "top1", labels=labels)
        assert (result.worst.gate, result.worst.error) == ("top1", pytest.approx(0.1))


@pytest.mark.parametrize(
    "form",
    [
        lambda a: a,
        sigmoid,
        lambda a: np.hstack([-a, a]),
        lambda a: np.sign(a).astype(int),
        lambda a: a > 0,
    ],
)
def test_labels_may_be_signs(form):
    scores = normal((400, 1))
    labels = np.sign(scores.ravel())
    result = compared(form(scores), form(np.abs(scores)), "top1", labels=labels)
    assert (result.task.reference, result.task.candidate) == (1, np.mean(labels > 0))


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 1, 0]])
def test_a_logit_from_0_to_1_alone_in_its_batch_is_no_probability(order):
    scores, labels = np.array([[[0.3]], [[0.8]], [[-2]]])[order], np.array([[1], [1], [-1]])[order]
    gate = Gate([TensorSpec("y", "float32", ())], {"y": "top1"}, 0.01)
    sides = ([{"y": y} for y in side] for side in (scores, scores - 0.5))
    task = gate.judge(*sides, [Samples({CLASS: each}) for each in labels]).task
    assert (task.samples, task.reference, task.candidate) == (3, 1, pytest.approx(2 / 3))


def test_minus_one_beside_both_classes_is_still_no_label():
    scores, labels = np.array([[3.0], [-3], [3], [3]]), np.array([1, 0, -1, 1])
    gate = Gate([TensorSpec("y", "float32", ())], {"y": "top1"}, 0.01)
    sets = [{"y": scores[2:]}, {"y": scores[:2]}]
    samples = [Samples({CLASS: labels[2:]}), Samples({CLASS: labels[:2]})]
    assert gate.judge(sets, sets, samples).task.reference == 1


def test_labels_of_one_class_cannot_pass_an_engine_that_always_answers_it():
    labels = np.where(LOGITS.argmax(axis=1) == 3, 3, -1)
    assert not passes(LOGITS, LOGITS + 99 * np.eye(10)[3], "top1", labels=labels)


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("i", 255), ("f", 255), ("u2", 65535)])
@pytest.mark.parametrize("form", [lambda a: a, lambda a: a[:, 0], lambda a: a[:, 0, ..., None]])
def test_a_soft_mask_in_whole_numbers_may_be_rounded_and_not_moved(dtype, white, form):
    def levels(shares):
        return form(np.floor(white * shares.clip(0, 1)).astype(dtype))

    assert passes(levels(discs()), levels(discs() * 0.998), "iou")
    assert not passes(levels(discs()), levels(discs(2)), "iou")


def test_a_soft_mask_need_not_reach_white():
    weak, near, moved = ((170 * each).astype("u1") for each in (discs(), discs() * 0.998, discs(2)))
    assert (passes(weak, near, "iou"), passes(weak, moved, "iou")) == (True, False)


@pytest.mark.parametrize("classes", [150, 256])
def test_small_regions_of_many_ids_are_no_soft_mask(classes):
    ids = np.random.default_rng(0).integers(classes, size=(2, 16, 16)).repeat(3, 1).repeat(3, 2)
    assert not passes(ids.astype("u1"), (ids ^ 1).astype("u1"), "iou")


def test_an_empty_soft_mask_may_come_first():
    gate = Gate([TensorSpec("y", "uint8", ())], {"y": "iou"}, 0.01)
    faint, fainter, full = ({"y": (white * discs()).astype("u1")} for white in (3, 2, 255))
    assert gate.judge([faint, full], [fainter, full]).passed
    assert not gate.judge([faint, full], [full, full]).passed


def test_ids_in_bytes_are_no_soft_mask():
    ids = np.array([[0, 1, 100], [140, 230, 255]], "u1").repeat(30, 0).repeat(30, 1)[None]
    assert not passes(ids, np.where(ids == 140, 141, ids), "iou")


def regions(width):
    ids = np.zeros((4, 40, 40), int)
    ids[:, :20, :width], ids[:, 20:] = 1, 2
    return ids


@pytest.mark.parametrize(
    "form", [lambda ids: ids, lambda ids: np.moveaxis(9 * np.eye(3, dtype="f")[ids], -1, 1)]
)
def test_with_labelled_maps_the_error_is_the_drop_in_mean_iou(form):
    labels = regions(20)
    labels[:, -5:] = 255
    result = compared(form(regions(20)), form(regions(10)), "iou", labels=labels)
    assert (result.task.measure, result.task.reference) == ("mean IoU", 1)
    assert result.worst.error == pytest.approx(1 - (2 / 3 + 1 / 2 + 1) / 3)
    assert passes(form(regions(10)), form(regions(20)), "iou", labels=labels[:, None])
    shifted = compared(form(regions(20)), form(regions(10)), "iou", labels=labels + 3)
    assert (shifted.passed, "Check that the labels" in shifted.notices[0]) == (False, True)


@pytest.mark.parametrize("white", [True, 1, 255])
def test_a_masks_labels_may_be_white(white):
    labels = (discs() > 0.5) * white
    task = compared(discs(), discs(3), "iou", labels=labels).task
    assert (task.is_labelled, task.reference, task.candidate < 0.95) == (True, 1, True)


@pytest.mark.parametrize("labels", [np.arange(4), regions(20)[:, ::2, ::2], regions(20) / 3])
def test_labels_that_are_no_such_maps_are_refused(labels):
    with pytest.raises(InputError, match="a map of class ids for each sample"):
        compared(regions(20), regions(20), "iou", labels=labels)
