"""COCO's mean average precision of the reference and of a candidate, by pycocotools."""

import io
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np

from tacticopt.accuracy.intervals import GROUPS, Scores, share_scores
from tacticopt.accuracy.metrics.detection.matching import Detections, iou
from tacticopt.core.records.tensors import Array

# COCO's limit for one picture and category.
_MOST_DETECTIONS = 100
# YOLO's limit for one picture.
MOST_SCORED = 300
# Of COCO's ids from 1 to 90, those of the 80 categories that have objects.
_COCO_IDS = np.setdiff1d(np.arange(1, 91), [12, 26, 29, 30, 45, 66, 68, 69, 71, 83])
_CATEGORY, _RANK, _CROWD = 4, 5, 6


class LabelledPicture(NamedTuple):
    # The columns of the `objects` label, without the first. All boxes are in pixels.
    truth: Array
    reference: Detections
    candidate: Detections


def mean_ap_scores(pictures: Sequence[LabelledPicture]) -> tuple[Scores, dict[int, float]]:
    """The scores, and the reference's average precision for each annotated class."""
    classes_of = _numbering(pictures)
    truths = [
        _annotation(image, row[:4], kind) | {"iscrowd": int(row[_CROWD])}
        for image, picture in enumerate(pictures)
        for row, kind in zip(picture.truth, classes_of(picture.truth), strict=True)
    ]
    reference, candidate = (
        _evaluated(truths, [getattr(picture, side) for picture in pictures])
        for side in ("reference", "candidate")
    )
    by_class = reference(None)
    scores = share_scores(
        _mean(by_class),
        _mean(candidate(None)),
        lambda group: _mean(candidate(group)) - _mean(reference(group)),
        len(pictures),
    )
    return scores, by_class


def are_scored(classes: Array) -> Array:
    """Which of a picture's detections, sorted by score, are within mAP's limits."""
    is_scored = np.arange(len(classes)) < MOST_SCORED
    for kind in np.unique(classes) if len(classes) > _MOST_DETECTIONS else ():
        is_scored[np.flatnonzero(classes == kind)[_MOST_DETECTIONS:]] = False
    return is_scored


def _mean(by_class: dict[int, float]) -> float:
    return sum(by_class.values()) / max(1, len(by_class))


def _numbering(pictures: Sequence[LabelledPicture]) -> Callable[[Array], Array]:
    """How the model numbers the categories: by id like DETR, by id less 1, or by rank like YOLO.

    The rank is among the file's categories, or among all of COCO's, of which it may list a few.
    The reference's detections decide, by how many of the annotated objects they then name right.
    """
    ways: list[Callable[[Array], Array]] = [
        lambda truth: truth[:, _CATEGORY],
        lambda truth: truth[:, _RANK],
        lambda truth: truth[:, _CATEGORY] - 1,
        lambda truth: np.searchsorted(_COCO_IDS, truth[:, _CATEGORY]),
    ]
    votes = np.zeros(len(ways))
    for truth, found, _ in pictures:
        for index, row in enumerate(truth):
            # Detections are sorted, so the first in the right place is the most confident.
            for kind in found.classes[iou(row[:4], found.boxes) >= 0.5][:1]:
                votes += [way(truth[index : index + 1])[0] == kind for way in ways]
    return ways[int(votes.argmax())]


def _annotation(image: int, box: Array, kind: float) -> dict[str, Any]:
    left, top, right, bottom = box.tolist()
    width, height = right - left, bottom - top
    bounds = [left, top, width, height]
    return {"image_id": image, "category_id": int(kind), "bbox": bounds, "area": width * height}


def _evaluated(
    truths: list[dict[str, Any]], found: Sequence[Detections]
) -> Callable[[int | None], dict[int, float]]:
    """Match once, and return a function for each class's AP without one group of pictures."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    categories = [{"id": kind} for kind in {truth["category_id"] for truth in truths}]
    images = [{"id": image} for image in range(len(found))]

    def indexed(annotations: list[dict[str, Any]]) -> Any:
        coco = COCO()
        numbered = [{**each, "id": number} for number, each in enumerate(annotations, 1)]
        coco.dataset = {"images": images, "categories": categories, "annotations": numbered}
        coco.createIndex()
        return coco

    results = [
        _annotation(image, box, kind) | {"score": float(score)}
        for image, each in enumerate(found)
        for box, score, kind in zip(each.boxes, each.scores, each.classes, strict=True)
    ]
    # pycocotools reports each of its steps on stdout.
    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(indexed(truths), indexed(results), "bbox")
        evaluation.params.areaRng, evaluation.params.areaRngLbl = [[-1, 1e10]], ["all"]
        evaluation.params.maxDets = [_MOST_DETECTIONS]
        evaluation.evaluate()
    matches = evaluation.evalImgs

    def without(group: int | None) -> dict[int, float]:
        evaluation.evalImgs = [
            m if m and m["image_id"] % GROUPS != group else None for m in matches
        ]
        with redirect_stdout(io.StringIO()):
            evaluation.accumulate()
        precisions = evaluation.eval["precision"].mean(axis=(0, 1, 3, 4)).tolist()
        # A category with no annotated object has -1.
        kinds = map(int, evaluation.params.catIds)
        return {kind: ap for kind, ap in zip(kinds, precisions, strict=True) if ap >= 0}

    return without
