import numpy as np
import pytest

from tacticopt import InputError, compare
from tacticopt.accuracy.gate import Gate
from tacticopt.accuracy.intervals import paired_shares
from tacticopt.core.arrays.saved_sets import CLASS, INPUT_SIZE, Samples
from tacticopt.core.arrays.saved_sets import OBJECTS as ANNOTATED
from tacticopt.core.records.tensors import TensorSpec
from tests.accuracy.outputs import (
    DETECTORS,
    OBJECTS,
    OTHER_ROWS,
    compared,
    detr,
    mask_rcnn,
    normal,
    passes,
    rounded,
    rows,
    sigmoid,
    softmax,
    with_own_values,
    yolo,
)

pytestmark = pytest.mark.filterwarnings("error")

LABELS = np.arange(1000) % 10
LAYOUTS = DETECTORS | OTHER_ROWS
each_detector = pytest.mark.parametrize("detector", LAYOUTS.values(), ids=LAYOUTS)


def deciding(classes):
    return 10 * np.eye(10, dtype="f")[classes] + normal((len(classes), 10), spread=0.5)


def wrong(places):
    return deciding((LABELS + np.isin(np.arange(1000), places)) % 10)


@pytest.mark.parametrize("form", [lambda a: a, lambda a: a[..., None, None], lambda a: a.argmax(1)])
def test_top1_is_the_drop_with_labels_and_the_share_of_changes_without(form):
    reference, candidate = form(wrong(range(100))), form(wrong(range(20, 128)))
    result = compared(reference, candidate, "top1", labels=LABELS)
    task = result.task
    assert result.passed
    assert (task.reference, task.candidate, task.samples) == (0.9, 0.892, 1000)
    assert task.low < -0.008 < task.high
    assert "too few samples" in result.notices[0]
    assert len(task.changed) == 10
    assert compared(reference, candidate, "top1").worst.error == pytest.approx(0.048)


def test_only_clear_decisions_count():
    reference = deciding(np.maximum(LABELS, 1))
    reference[:500, 0] = reference[:500, 1:].max(axis=1) - 0.001
    candidate = reference.copy()
    candidate[:500, 0] += 0.002
    assert compared(reference, candidate, "top1").worst.error == 0
    candidate[1, 5] = 50
    assert compared(reference, candidate, "top1").worst.error == pytest.approx(1 / 501)


def test_top5_forgives_what_stays_among_five():
    reference = np.tile(np.arange(10, 0, -1, dtype="f"), (50, 1))
    fifth, sixth = (np.roll(reference, shift, axis=1) for shift in (-4, -5))
    for labels in (None, np.zeros(50, int)):
        assert passes(reference, fifth, "top5", labels=labels)
        assert not passes(reference, sixth, "top5", labels=labels)


@pytest.mark.parametrize("squash", [sigmoid, lambda logits: logits])
@pytest.mark.parametrize("shape", [(200, 1), (200,)])
def test_one_score_decides_between_two_classes(squash, shape):
    logits = normal(shape)
    labels = (logits.ravel() > 0).astype(int)
    assert compared(squash(logits), squash(logits * 2), "top1", labels=labels).task.candidate == 1
    assert not passes(squash(logits), squash(logits + 2), "top1", labels=labels)


def test_tokens_have_labels_of_their_own_and_minus_100_is_none():
    labels = np.where(np.arange(1000) < 500, LABELS, -100).reshape(50, 20)
    reference, candidate = (each.reshape(50, 20, 10) for each in (wrong([]), wrong([0, 999])))
    task = compared(reference, candidate, "top1", labels=labels).task
    assert (task.reference, task.candidate, task.samples) == (1, 0.998, 50)


def test_labels_that_the_model_does_not_know_cannot_let_garbage_pass():
    result = compared(wrong([]), normal((1000, 10)), "top1", labels=(LABELS + 3) % 10)
    assert not result.passed
    assert "Check that the labels" in result.notices[0]
    with pytest.raises(InputError, match="go up to 10, but the model has 10 classes"):
        compared(wrong([]), wrong([]), "top1", labels=LABELS + 1)
    with pytest.raises(InputError, match="one class id"):
        compared(wrong([]), wrong([]), "top1", labels=np.eye(10)[LABELS])


def test_the_figure_is_of_the_output_that_the_labels_fit():
    outputs = {
        "features": normal((1000, 64)),
        "other head": normal((1000, 12)),
        "logits": wrong([1]),
        "maps": normal((1000, 2, 3, 3)),
    }
    result = compared(outputs, outputs, "top1", labels=LABELS)
    assert result.task.reference == 0.999
    assert [each.gate for each in result.outputs] == ["l2", "l2", "top1", "l2"]


def test_rows_that_fill_a_batch_are_not_counted():
    gate = Gate([TensorSpec("y", "float32", ())], {"y": "top1"}, 0.01)
    samples = Samples({CLASS: LABELS[:4]}, ("a", "b", "c", "d"), repeated=2)
    task = gate.judge([{"y": wrong([])[:4]}], [{"y": wrong([0, 3])[:4]}], [samples]).task
    assert (task.samples, task.candidate) == (2, 0.5)
    assert [(s.name, s.change) for s in task.changed] == [("d", "class 3 became 4; the label is 3")]


@pytest.mark.parametrize(
    ("total", "gain", "loss"), [(50, 0, 0.01), (200, 0.02, 0.04), (5000, 0.01, 0.02)]
)
def test_the_paired_interval_covers_the_truth(total, gain, loss):
    draws = np.random.default_rng(0).multinomial(total, [gain, loss, 1 - gain - loss], 2000)
    bounds = np.array([paired_shares(gained, lost, total) for gained, lost, _ in draws])
    coverage = ((bounds[:, 0] <= gain - loss) & (gain - loss <= bounds[:, 1])).mean()
    assert 0.935 <= coverage <= (0.965 if total == 5000 else 1)


def first(box=(0, 0, 0, 0), kind=2, score=0.9):
    return [(np.add(OBJECTS[0][0], box), kind, score), *OBJECTS[1:]]


HARMLESS = {
    "jitter": first((1, -1, 1, 0)),
    "order": OBJECTS[::-1],
    "a faint one more": [*OBJECTS, ((500, 80, 40, 40), 1, 0.2)],
}
HARMFUL = {
    "moved": first((25, 0, 0, 0)),
    "grown": first((0, 0, 30, 30)),
    "another class": first(kind=3),
    "unsure": first(score=0.4),
    "lost": OBJECTS[1:],
    "all lost": [],
    "invented": [*OBJECTS, ((500, 80, 40, 40), 1, 0.8)],
}


@each_detector
@pytest.mark.parametrize("gate", [None, "boxes"])
def test_objects_are_matched_in_every_layout(detector, gate):
    for name, objects in (HARMLESS | HARMFUL).items():
        result = compared(detector(OBJECTS), detector(objects), gate)
        assert (result.passed, result.worst.gate) == (name in HARMLESS, "boxes"), name
        assert any("The gate is `boxes`" in each for each in result.notices) == (gate is None)
    assert "1 of 3 objects" in str(compared(detector(OBJECTS), detector(HARMFUL["moved"]), gate))


@each_detector
def test_a_score_may_cross_the_threshold(detector):
    assert passes(detector(first(score=0.505)), detector(first(score=0.495)))
    assert passes(detector(first(score=0.495)), detector(first(score=0.505)))


@pytest.mark.parametrize("detector", DETECTORS.values(), ids=DETECTORS)
@pytest.mark.parametrize("gate", [None, "boxes"])
def test_with_no_object_the_gate_is_l2_and_says_so(detector, gate):
    result = compared(detector([]), detector(OBJECTS), gate)
    assert not result.passed
    assert "prove nothing" in result.notices[0]
    assert "boxes" not in [each.gate for each in result.outputs]


def test_unused_boxes_may_wander_and_other_outputs_may_not():
    reference = detr() | {"hidden": normal((1, 50, 32))}
    candidate = reference | {"boxes": reference["boxes"] + 0.05 * (np.arange(50) > 2)[:, None]}
    assert passes(reference, candidate)
    assert not passes(reference, candidate, "l2")
    assert not passes(reference, candidate | {"hidden": normal((1, 50, 32), 1)}, "boxes")


@pytest.mark.parametrize(
    "array",
    [
        sigmoid(normal((2, 12, 500))),
        normal((2, 84, 500)),
        np.abs(normal((2, 84, 500))),
        normal((9, 6)),
        np.maximum(normal((1, 512), spread=1), 0),
        softmax(normal((3, 10))),
        np.zeros((2, 20, 38), "f"),
        np.sort(np.abs(normal((64, 5), spread=50)), axis=1) / [1, 1, 1, 1, 1e3],
        {"logits": normal((4, 50, 10)), "weights": softmax(normal((4, 50, 4)))},
        {"logits": normal((4, 50, 10)), "gates": sigmoid(normal((4, 50, 4)))},
    ],
)
def test_other_outputs_are_not_taken_for_a_detectors(array):
    assert compared(array, array).worst.gate == "l2"


@each_detector
@pytest.mark.parametrize("offset", [0, 1], ids=["ids", "ids from 1"])
def test_with_annotations_the_figure_is_the_map(detector, offset):
    truth = np.array([[0, *row[:4], row[5] + offset, 0, 0] for row in rows()])
    samples = Samples({ANNOTATED: truth, INPUT_SIZE: np.array([640, 640])})
    sides = [detector(objects) for objects in (OBJECTS, [OBJECTS[0], OBJECTS[2]])]
    reference, candidate = (side if isinstance(side, dict) else {"y": side} for side in sides)
    specs = [TensorSpec(name, "float32", ()) for name in reference]
    gate = Gate(specs, dict.fromkeys(reference, "boxes"), 0.01)
    task = gate.judge([reference] * 4, [reference, candidate] * 2, [samples] * 4).task
    # One class of two is found in half of the pictures: 51 of COCO's 101 levels of recall.
    assert (task.measure, task.samples) == ("mAP", 4)
    assert (task.reference, task.candidate) == pytest.approx((1, (1 + 51 / 101) / 2))
    assert task.low < task.difference < task.high


def class_map(small=8):
    ids = np.zeros((2, 96, 96), int)
    ids[:, 40:, 30:] = 1
    ids[1, 5 : 5 + small, 5 : 5 + small] = 2
    return ids


def logits_of(ids):
    return 8 * np.eye(4, dtype="f")[ids].transpose(0, 3, 1, 2) + normal((2, 4, 96, 96), spread=0.3)


MAPS = {
    "ids": lambda ids: ids,
    "ids as floats": lambda ids: ids[:, None].astype("f"),
    "logits": logits_of,
    "channels last": lambda ids: logits_of(ids).transpose(0, 2, 3, 1),
    "booleans": lambda ids: ids == 2,
    "sigmoid": lambda ids: sigmoid(logits_of(ids)[:, 2:3] - 4),
    "sigmoid for each class": lambda ids: sigmoid(logits_of(ids) - 4),
    "a logit for each class": lambda ids: logits_of(ids)[:, 2:] - [[[[4]], [[6]]]],
    "log softmax": lambda ids: np.log(softmax(logits_of(ids).transpose(0, 2, 3, 1))),
    "sigmoid that rounding took beyond 1": lambda ids: np.where(ids == 2, 1.0000001, 1e-4),
    "from 0 to 255": lambda ids: 255 * sigmoid(logits_of(ids)[:, 2:3] - 4),
    "one logit": lambda ids: logits_of(ids)[:, 2:3] - 4,
}


@pytest.mark.parametrize("form", MAPS.values(), ids=MAPS)
def test_iou_sees_a_small_class_and_forgives_a_stray_pixel(form):
    ragged = class_map()
    ragged[0, 40, 30:40], ragged[0, 0, 0] = 0, 2
    assert passes(form(class_map()), form(ragged), "iou")
    assert not passes(form(class_map()), form(class_map(small=0)), "iou")
    assert not passes(form(class_map(small=0)), form(class_map()), "iou")
    task = compared(form(class_map(30)), form(class_map(15)), "iou").task
    assert (task.candidate, task.samples, task.changed[0].name) == (0.25, 2, "set 1, row 1")


def test_pixels_that_tie_may_go_either_way():
    logits = logits_of(class_map())
    logits[:, 3, :20] = logits[:, :, :20].max(axis=1)
    assert passes(logits, rounded(logits), "iou")


def test_a_metric_of_ones_own_sees_the_whole_dataset():
    calls = []

    def recall(reference, candidate, labels):
        calls.append((sorted(candidate), len(labels)))
        return [(side["y"].argmax(1)[labels == 0] == 0).mean() for side in (reference, candidate)]

    gate = Gate([TensorSpec("y", "float32", ())], {"y": "m:recall"}, 0.01, {"m:recall": recall})
    sides = [[{"y": y, "z": y} for y in np.split(each, 5)] for each in (wrong([]), wrong([0, 10]))]
    result = gate.judge(*sides, [Samples({CLASS: part}) for part in np.split(LABELS, 5)])
    assert calls[0] == (["y", "z"], 1000)
    assert (result.task.reference, result.task.candidate, result.passed) == (1, 0.98, False)
    assert result.task.low < -0.02 < result.task.high
    assert {each.name for each in result.task.changed} == {"set 1, row 0", "set 1, row 10"}


def test_what_a_metric_of_ones_own_may_return():
    def error(metric):
        return compared(np.ones((4, 2)), np.zeros((4, 2)), metric).worst.error

    assert error(lambda reference, candidate, labels: 0.25) == 0.25
    assert error(lambda reference, candidate, labels=None: labels is None) == 0
    assert error(lambda reference, candidate, labels: False) == np.inf
    assert error(lambda reference, candidate, labels: np.nan) == np.inf
    # A third argument with a default is an option of a two-argument gate.
    assert error(lambda reference, candidate, scale=3: scale * reference.max()) == 3
    for metric in (lambda r, c, labels: (90, 80), lambda r, c, labels: None, lambda r, c, y: 1 / 0):
        with pytest.raises(InputError, match="returns an error, a bool"):
            error(metric)


def test_another_shape_may_flip_an_answer_but_not_be_garbage():
    gate = Gate([TensorSpec("y", "float32", ())], {"y": "top1"}, 0.01)
    usual, tied = {"y": wrong([])}, np.array([[9, 8.7, 0]], "f")
    samples = [Samples({CLASS: LABELS}), Samples(is_resized=True)]
    flipped = gate.judge([usual, {"y": tied}], [usual, {"y": tied[:, [1, 0, 2]]}], samples)
    assert (flipped.passed, flipped.task.samples) == (True, 1000)
    broken = gate.judge([usual, {"y": tied}], [usual, {"y": -tied}], samples)
    assert not broken.passed
    assert "another of its shapes" in str(broken)


def test_what_leaves_the_boxes_alone_may_still_spoil_a_yolo():
    reference = np.hstack([yolo(), normal((1, 32, 525))])
    reference[0, 2, 400], reference[0, 6, 0] = -0.01, 1.0000001
    assert passes(reference, rounded(reference))
    for channels, spoil, words in (
        (slice(12, None), lambda masks: 1.1 * masks, "other channels"),
        (slice(4, 12), lambda scores: 0.76 * scores, "objects' scores"),
        (slice(4, 12), lambda scores: np.maximum(scores, 0.45), "objects changed"),
    ):
        candidate = reference.copy()
        candidate[:, channels] = spoil(reference[:, channels])
        result = compared(reference, candidate)
        assert (result.passed, words in str(result)) == (False, True)


def test_a_crowded_detr_still_has_its_no_object_class():
    crowd = detr([((12 * n + 20, 99, 10, 50), n % 8, 0.9) for n in range(40)])
    wandered = crowd | {"boxes": crowd["boxes"] + 0.1 * (np.arange(50) >= 40)[:, None]}
    assert "0 of 40 objects" in str(compared(crowd, wandered))


def test_few_scores_and_lone_ones():
    for scores in (np.array([[0.501, 0.499]]), np.array([[0.001, -0.001]])):
        sides = [{"y": y, "id": y.argmax(1).astype("f")} for y in (scores, scores[:, ::-1])]
        assert passes(*(side["y"] for side in sides), "top1")
        assert compared(*sides).outputs[1].error == 0
    chances = sigmoid(normal(100))
    assert not passes(chances, np.where(np.arange(100) < 40, 1 - chances, chances), "top1")
    with pytest.raises(InputError, match="write 1%"):
        passes(chances, chances, "top1", tolerance=1)


def test_one_blank_picture_fails_however_many_are_right():
    reference = yolo().repeat(200, axis=0)
    assert "one picture" in str(compared(reference, np.r_[reference[1:], yolo(objects=[])]))


@pytest.mark.parametrize("shape", [(500,), (500, 1), (1, 500)])
def test_a_notice_says_how_scores_with_one_axis_were_read(shape):
    scores = {"y": np.random.default_rng(0).normal(size=shape).astype("f")}
    notices = compare(scores, scores, {"*": "top1"}).notices
    assert any("one sample's scores for 500" in each for each in notices) == (len(shape) == 1)


TIED = [(box, kind, 0.8) for box, kind, _ in OBJECTS[:2]] + OBJECTS[2:]


@pytest.mark.parametrize(
    "detector", [*OTHER_ROWS.values(), mask_rcnn], ids=[*OTHER_ROWS, "mask r-cnn"]
)
def test_further_values_follow_their_rows(detector):
    assert passes(detector(TIED), detector(TIED[::-1]))


def test_further_values_of_rows_are_judged():
    table = with_own_values(OBJECTS, 32)
    spoiled = np.concatenate([table[..., :6], 1.1 * table[..., 6:]], axis=-1)
    assert "error 0.1 on 'y' (L2 of the objects' other channels" in str(compared(table, spoiled))
    outputs = mask_rcnn(OBJECTS)
    masks = outputs["masks"]
    for spoiled in (masks[::-1], masks * np.nan, masks[:, :, 1:], masks[1:]):
        assert not passes(outputs, outputs | {"masks": spoiled})
    assert passes(outputs | {"masks": masks > 0.5}, outputs | {"masks": rounded(masks) > 0.5})
    assert not passes(outputs | {"masks": masks > 0.5}, outputs | {"masks": masks > 0.6})


def test_faces_have_landmarks_and_no_class():
    def faces(objects):
        return np.delete(with_own_values(objects, 10), 5, axis=-1)

    assert "0 of 3 objects" in str(compared(faces(TIED), faces(TIED[::-1])))
    assert "1 of 3 objects" in str(compared(faces(OBJECTS), faces(HARMFUL["moved"])))


def test_an_output_that_matches_the_rows_by_chance_is_judged_whole():
    sets = [{"y": rows(OBJECTS[:count]), "z": normal((1, 64))} for count in (1, 3)]
    specs = [TensorSpec(name, "float32", ()) for name in "yz"]
    gate = Gate(specs, dict.fromkeys("yz", "boxes"), 0.01)
    assert gate.judge(sets, sets).passed
    assert not gate.judge(sets, [sets[0], sets[1] | {"z": normal((1, 64), 1)}]).passed


def test_keypoints_coordinates_do_not_hide_their_confidences():
    keypoints = np.random.default_rng(0).uniform(0.6, 1, (1, 17, 3, 525)) * [[600], [600], [1]]
    blind = keypoints * [[1], [1], [0]]
    sides = [np.hstack([yolo(), each.reshape(1, 51, 525)]) for each in (keypoints, blind)]
    assert passes(sides[0], rounded(sides[0]))
    assert "17 of the 51 channels" in str(result := compared(*sides))
    assert not result.passed


def test_competing_logits_may_all_be_negative():
    reference, candidate = (logits_of(class_map(small)) - 12 for small in (8, 0))
    assert passes(reference, rounded(reference), "iou")
    result = compared(reference, candidate, "iou")
    assert not result.passed
    assert "no positive logit" in result.notices[0]


def test_the_order_of_absent_classes_may_change_under_sigmoids():
    reference = logits_of(class_map())[:, 2:] - 5
    assert passes(reference, reference + normal(reference.shape, 1, 0.1), "iou")


def test_a_probability_that_rounding_took_beyond_1_is_no_logit():
    chances = np.r_[sigmoid(normal((99, 1))), [[1.0000001]]]
    assert not passes(chances, 1 - 0.99 * chances, "top1")


@pytest.mark.parametrize(
    ("labels", "answers"), [([0, 1, 2], [0, 1, 3]), ([0, 1, 3], [0, 1, 2])], ids=["few", "stray"]
)
def test_labels_that_a_class_folder_shifted_cannot_blind_the_gate(labels, answers):
    labels, answers = np.tile(labels, 200), np.tile(answers, 200)
    result = compared(deciding(answers), deciding(answers % 2), "top1", labels=labels)
    assert not result.passed
    assert f"label {labels[2]}, the reference mostly answers {answers[2]}" in result.notices[0]
    assert not compared(deciding(answers), deciding(answers), "top1", labels=answers).notices


@pytest.mark.xdist_group("torch")
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_gate_may_answer_with_a_librarys_own_bool(library):
    wrap = np.asarray if library == "numpy" else pytest.importorskip("torch").tensor
    for gate in (
        lambda reference, candidate: wrap(np.array_equal(reference, candidate)),
        lambda reference, candidate, labels: wrap(np.array_equal(reference["y"], candidate["y"])),
    ):
        assert passes(np.ones((4, 2)), np.ones((4, 2)), gate)
        assert not passes(np.ones((4, 2)), np.zeros((4, 2)), gate)
