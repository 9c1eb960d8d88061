"""Undecoded boxes, and what mAP may not hide."""

import numpy as np
import pytest

from tacticopt.accuracy.gate import Gate
from tacticopt.core.arrays.saved_sets import INPUT_SIZE, OBJECTS, Samples
from tacticopt.core.records.tensors import TensorSpec
from tests.accuracy.outputs import compared, normal, passes, rounded, rows, sigmoid

pytestmark = pytest.mark.filterwarnings("error")

# The cells of a picture of 128 by 128 at three strides. The objects are at these anchors.
SIDES, AT = (16, 8, 4), [37, 200, 290, 325]


def anchors():
    """Offsets, log sizes, and the logits of objectness and of seven classes."""
    table = np.concatenate([normal((2, 336, 4), 1, 0.6) + 0.5, normal((2, 336, 8), 2, 0.5) - 7], -1)
    table[:, AT, 2:4] = [[2, 1.5], [-0.3, 0.2], [1, 1], [0.4, 0.8]]
    table[:, AT, 4] = table[:, AT, [5, 7, 7, 11]] = 3
    return table


def activated(table):
    return np.concatenate([table[..., :4], sigmoid(table[..., 4:])], axis=-1)


def levels(table):
    parts = np.split(table, [256, 320], axis=1)
    return [part.reshape(2, side, side, 12) for part, side in zip(parts, SIDES, strict=True)]


def with_background(table):
    return np.concatenate([np.ones((2, 336, 1), "f"), table[..., 5:]], axis=-1)


FORMS = {
    "yolox": lambda table: {"y": activated(table)},
    "anchors last": lambda table: {"y": activated(table).swapaxes(1, 2)},
    "logits": lambda table: {"y": table},
    "no objectness": lambda table: {"y": np.delete(activated(table), 4, axis=-1)},
    "with masks": lambda table: {"y": np.concatenate([activated(table), normal((2, 336, 32))], -1)},
    "levels": lambda table: {f"p{n}": np.moveaxis(a, -1, 1) for n, a in enumerate(levels(table))},
    "yolo v5's head": lambda table: {"y": table.reshape(2, 3, 8, 14, 12)},
    "three to a cell": lambda table: {"y": np.moveaxis(table.reshape(2, 8, 14, 36), -1, 1)},
    "retinanet": lambda table: {"a": table[..., :4], "b": table[..., 5:]},
    "probabilities": lambda table: {"a": sigmoid(table[..., 5:]), "b": table[..., :4]},
    "ssd": lambda table: {
        "a": table[..., :4].swapaxes(1, 2),
        "b": with_background(table).swapaxes(1, 2),
    },
}
HARM = {"grown": ([2, 3], 0.25), "moved": ([0], 1.5), "lost": (list(range(4, 12)), -6)}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("gate", [None, "boxes"])
def test_undecoded_boxes_are_judged_at_their_objects(form, gate):
    reference = form(anchors())
    healthy = compared(reference, {name: rounded(each) for name, each in reference.items()}, gate)
    assert (healthy.passed, {each.gate for each in healthy.outputs}) == (True, {"boxes"})
    for channels, step in HARM.values():
        table = anchors()
        table[0, AT[0], channels] += step
        assert "1 of 8 objects changed" in str(compared(reference, form(table), gate))


def test_the_same_offsets_at_another_anchor_are_another_place():
    assert not passes(activated(anchors()), activated(np.roll(anchors(), 50, axis=1)))


def judged(reference, candidate, truth, size=640):
    samples = Samples({OBJECTS: np.array(truth, float), INPUT_SIZE: np.array([size, size])})
    judgement = Gate([TensorSpec("y", "float32", ())], {"y": "boxes"}, 0.01).begin()
    judgement.add([{"y": reference}], [{"y": candidate}], [samples])
    return judgement


def test_yolox_is_decoded_for_its_labels():
    table = activated(anchors()[:1])
    # Anchor 37 is the sixth cell of the third row, at a stride of 8.
    centre, half = 8 * (table[0, 37, :2] + [5, 2]), 4 * np.exp(table[0, 37, 2:4])
    truth = [[0, *(centre - half), *(centre + half), 0, 0, 0]]
    task = judged(table, table, truth, 128).accuracy().task
    assert (task.measure, task.reference) == ("mAP", pytest.approx(1))
    unknown_grid = judged(table, table, truth, 640)
    assert not unknown_grid.accuracy().task.is_labelled
    assert "not decoded" in unknown_grid.notices()[0]


def crowd(classes):
    places = [(30 + 40 * (n % 15), 30 + 40 * (n // 15), 20, 20) for n in range(len(classes))]
    return rows(
        [(box, k, 0.99 - n / 1000) for n, (box, k) in enumerate(zip(places, classes, strict=True))]
    )


def annotated(table, ids):
    ranks = {each: rank for rank, each in enumerate(sorted(ids.values()))}
    return [[0, *row[:4], ids[row[5]], ranks[ids[row[5]]], 0] for row in table if row[5] in ids]


def test_a_crowded_picture_is_scored_whole():
    table = crowd([n % 5 for n in range(150)])
    result = judged(table, table[:100], annotated(table, {n: n for n in range(5)})).accuracy()
    assert (result.task.reference, result.passed) == (pytest.approx(1), False)


@pytest.mark.parametrize(("objects", "classes"), [(150, 1), (450, 9)])
def test_objects_beyond_the_limits_of_map_cannot_be_lost_unseen(objects, classes):
    table = crowd([n % classes for n in range(objects)])
    truth = annotated(table, {n: n for n in range(classes)})
    result = judged(table, table[: objects * 2 // 3], truth).accuracy()
    assert (result.task.difference, result.worst.error) == pytest.approx((0, 1 / 3))


@pytest.mark.parametrize(
    ("ids", "reference"),
    [({0: 1, 2: 3, 16: 18}, 1), ({0: 1, 2: 3, 16: 500}, 2 / 3), ({0: 1, 2: 3}, 1)],
    ids=["some of coco's", "misnumbered", "not annotated"],
)
def test_no_class_can_be_lost_unseen(ids, reference):
    table = crowd([0, 2, 16] * 4)
    result = judged(table, table[table[:, 5] != 16], annotated(table, ids)).accuracy()
    assert (result.task.reference, result.worst.error) == pytest.approx((reference, 1 / 3))
    assert judged(table, table, annotated(table, ids)).accuracy().passed
