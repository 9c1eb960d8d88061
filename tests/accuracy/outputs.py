"""Outputs as models give them, for the tests of the gates."""

import numpy as np

import tacticopt
from tacticopt.accuracy.metrics.detection.layouts import softmax
from tacticopt.accuracy.metrics.detection.matching import corners

# Centre, size, class and score.
OBJECTS = [
    ((100, 120, 80, 90), 2, 0.9),
    ((300, 200, 60, 120), 5, 0.8),
    ((420, 400, 150, 70), 2, 0.7),
]

CLASSES = 30


def passes(reference, candidate, gate=None, **options):
    return compared(reference, candidate, gate, **options).passed


def compared(reference, candidate, gate=None, **options):
    sides = (side if isinstance(side, dict) else {"y": side} for side in (reference, candidate))
    return tacticopt.compare(*sides, gate and {"*": gate}, **options)


def normal(shape, seed=0, spread=3.0):
    return np.random.default_rng(seed).normal(0, spread, shape).astype("f")


def rounded(array):
    """As a healthy FP16 engine gives it."""
    return (array * (1 + normal(array.shape, 99, 4e-4))).astype("e").astype("f")


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def yolo(seed=0, objects=OBJECTS, classes=8):
    """[1, 4 + classes, anchors], with three anchors on each object."""
    random = np.random.default_rng(seed)
    table = np.hstack([random.uniform(10, 600, (525, 4)), random.uniform(0, 1e-3, (525, classes))])
    for number, (box, kind, score) in enumerate(objects):
        for twin in range(3):
            table[10 * number + twin, :4] = np.add(box, 0.4 * twin)
            table[10 * number + twin, 4 + kind] = score * (1 - 0.05 * twin)
    return table.T[None].astype("f")


def yolo_v5(objects=OBJECTS):
    table = yolo(objects=objects)[0].T
    best = table[:, 4:].max(axis=1, keepdims=True)
    return np.hstack([table[:, :4], best, table[:, 4:] / best])[None]


def detr(objects=OBJECTS, has_no_object=True):
    logits = normal((1, 50, 9), 1, 0.5) - 7
    boxes = np.random.default_rng(2).uniform(0.1, 0.8, (1, 50, 4)).astype("f")
    if has_no_object:
        logits[..., -1] = 5
    for query, (box, kind, score) in enumerate(objects):
        logits[0, query, kind] = np.log(score / (1 - score)) + 5 * has_no_object
        boxes[0, query] = np.divide(box, 640)
    return {"logits": logits, "boxes": boxes}


def rows(objects=OBJECTS):
    """Corners, score and class, as NMS leaves them."""
    table = [(x - w / 2, y - h / 2, x + w / 2, y + h / 2, s, k) for (x, y, w, h), k, s in objects]
    return np.array(table, "f").reshape(-1, 6)


def _padded(objects):
    return np.pad(rows(objects), ((0, 20 - len(objects)), (0, 0)))[None]


def _efficient_nms(objects):
    table = np.resize(rows([*objects, ((9, 9, 9, 9), 1, 0.99)]), (1, 20, 6))
    parts = {"boxes": table[..., :4], "scores": table[..., 4], "classes": table[..., 5].astype("i")}
    return {"count": np.array([[len(objects)]], "i"), **parts}


def with_own_values(objects, count):
    """Sorted and padded rows, with further values that go with each object."""
    objects = sorted(objects, key=lambda each: -each[2])
    further = [normal(count, seed=round(box[1] / 50)) for box, _, _ in objects]
    further = np.pad(np.array(further, "f").reshape(-1, count), ((0, 20 - len(objects)), (0, 0)))
    return np.concatenate([_padded(objects), further[None]], axis=-1)


def _with_sizes(table):
    boxes = [(table[..., :2] + table[..., 2:4]) / 2, table[..., 2:4] - table[..., :2]]
    return np.concatenate([*boxes, table[..., 4:]], axis=-1)


def mask_rcnn(objects):
    table = with_own_values(objects, 49)[0, : len(objects)]
    parts = {"boxes": table[:, :4], "labels": table[:, 5].astype(int), "scores": table[:, 4]}
    return {**parts, "masks": sigmoid(table[:, 6:]).reshape(-1, 1, 7, 7)}


def _yolo_with_corners(objects):
    table = yolo(objects=objects).swapaxes(1, 2)
    return np.concatenate([corners(table[..., :4]), table[..., 4:]], axis=-1)


# Rows that nothing marks as a detector's while they are all padding.
OTHER_ROWS = {
    "rows with mask coefficients": lambda objects: with_own_values(objects, 32),
    "rows with sizes": lambda objects: _with_sizes(with_own_values(objects, 1)[..., :6]),
    "rows with sizes and an angle": lambda objects: _with_sizes(with_own_values(objects, 1)),
}
DETECTORS = {
    "yolo with corners": _yolo_with_corners,
    "mask r-cnn": mask_rcnn,
    "yolo v8": lambda objects: yolo(objects=objects),
    "yolo v8, anchors first": lambda objects: yolo(objects=objects).transpose(0, 2, 1),
    "yolo v8, from 0 to 1": lambda objects: yolo(objects=objects) / np.c_[[640] * 4 + [1] * 8],
    "yolo v8 with masks": lambda objects: np.hstack([yolo(objects=objects), normal((1, 32, 525))]),
    "yolo v8 in two": lambda objects: dict(
        zip(
            ("boxes", "scores"), np.split(yolo(objects=objects).swapaxes(1, 2), [4], 2), strict=True
        )
    ),
    "yolo v5": yolo_v5,
    "detr with its softmax": lambda objects: (
        detr(objects) | {"logits": softmax(detr(objects)["logits"])}
    ),
    "detr": detr,
    "detr with sigmoids": lambda objects: detr(objects, has_no_object=False),
    "rows": rows,
    "padded rows": _padded,
    "yolo v7 rows": lambda objects: np.pad(rows(objects)[:, [0, 1, 2, 3, 5, 4]], ((0, 0), (1, 0))),
    "three outputs": lambda objects: {
        "labels": rows(objects)[:, 5].astype(int),
        "scores": rows(objects)[:, 4],
        "boxes": rows(objects)[:, :4],
    },
    "efficient nms": _efficient_nms,
}


def spoken(lines=20, frames=48, blank=0, seed=0):
    """A character of one or two frames in most groups of four."""
    random = np.random.default_rng(seed)
    letters = (blank + random.integers(1, CLASSES, (lines, frames // 4, 1))) % CLASSES
    lasts = random.choice([0, 1, 1, 2], letters.shape)
    return np.where(np.arange(4) < lasts, letters, blank).reshape(lines, frames)


def without_some(ids, blank=0):
    """Every tenth character is lost."""
    groups = ids.reshape(-1, 4).copy()
    groups[np.flatnonzero(groups[:, 0] != blank)[9::10]] = blank
    return groups.reshape(ids.shape)


def logits(ids, classes=CLASSES):
    return 11 * np.eye(classes, dtype="f")[ids] + normal((*ids.shape, classes), spread=1)


def discs(shift=0):
    """Soft masks from 0 to 1."""
    rows, columns = np.ogrid[:80, :80]
    radii = np.arange(12, 24, 2)[:, None, None, None]
    return sigmoid(radii - np.hypot(rows - 40, columns - 35 - shift)).astype("f")
