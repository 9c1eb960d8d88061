"""Choosing each output's gate from the reference outputs, where the request leaves room."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from tacticopt.accuracy.box_recognition import find_layout
from tacticopt.accuracy.metrics.boxes import BoxAgreement
from tacticopt.accuracy.metrics.classification import TopOne, check_labels
from tacticopt.accuracy.metrics.registry import METRICS
from tacticopt.accuracy.metrics.task import TaskMetric
from tacticopt.accuracy.metrics.vectors import without_pooled_axes
from tacticopt.core.samples import CLASS, OBJECTS, Samples
from tacticopt.core.tensors import Arrays

_BOXES = BoxAgreement.kind
_SMALLEST_MAP = 16
# Class scores and embeddings have one shape, so only their names tell them apart.
_SCORES = "logit|prob|score|class"
_FEATURES = f"^(?!.*({_SCORES})).*(emb|feat|hidden|pool)"


@dataclass(frozen=True)
class Choice:
    kinds: dict[str, str]
    notices: list[str]


def choose_gates(
    asked: Mapping[str, str], reference: Iterable[Arrays], samples: Iterable[Samples] = ()
) -> Choice:
    """Refuses a task metric that suits none of its outputs. Both iterables must be repeatable."""
    first = next(iter(reference))
    kinds, notices = dict(asked), []
    for kind in dict.fromkeys(asked.values()):
        metric = METRICS.get(kind)
        if isinstance(metric, type) and issubclass(metric, TaskMetric):
            given = {name: first[name] for name in first if asked.get(name) == kind}
            if not (suited := metric.suited_outputs(given)):
                raise metric.refusal(given)
            if issubclass(metric, TopOne):
                suited = [name for name in suited if not _is_named(name, _FEATURES)] or suited
                check_labels({name: given[name] for name in suited}, samples)
            if others := [name for name in given if name not in suited]:
                kinds = {name: each for name, each in kinds.items() if name not in others}
                notices.append(f"`{kind}` does not suit {_listed(others)}, so L2 judges there.")
    free = {name: array for name, array in first.items() if name not in asked}
    names = [name for name, kind in kinds.items() if kind == _BOXES]
    if not names and (layout := find_layout(free, only_if_sure=True)):
        names = list(layout.outputs)
    if names and not holds_objects(dict.fromkeys(names, _BOXES), reference):
        kinds = {name: kind for name, kind in kinds.items() if kind != _BOXES}
        notices.append(
            "The model finds no object in these inputs, so they prove nothing about its boxes, and "
            "the gate falls back to L2. Give pictures with objects in them as --inputs."
        )
    elif names and names[0] in free:
        kinds |= dict.fromkeys(names, _BOXES)
        notices.append(
            f"The gate is `boxes`, which matches the objects found: {_listed(names)} "
            f"{'are' if names[1:] else 'is'} a detector's output. To compare every number, "
            "add --gate l2."
        )
    return Choice(kinds, [*notices, *_unused_labels(kinds, next(iter(samples), Samples()))])


def _unused_labels(kinds: Mapping[str, str], samples: Samples) -> list[str]:
    used, labels = set(kinds.values()), samples.labels or {}
    if any(":" in kind for kind in used):
        return []
    if OBJECTS in labels and _BOXES not in used:
        return ["The labels are annotated boxes, which only --gate boxes uses."]
    if CLASS in labels and not used:
        return ["The inputs have labels, which L2 does not use. To judge by them, add --gate top1."]
    return []


def suitable_gate(name: str, outputs: Arrays) -> str | None:
    """Advice on the gate that judges such an output as its user would."""
    array = without_pooled_axes(outputs[name])
    if (layout := find_layout(outputs)) and name in layout.outputs:
        return "For a detector, use --gate boxes, on pictures with objects in them."
    if array.ndim >= 3 and sum(size >= _SMALLEST_MAP for size in array.shape[1:]) >= 2:
        if array.ndim > 3 or array.dtype.kind != "f":
            return "For masks and class maps, use --gate iou."
        return "For masks use --gate iou, for scores of tokens top1, and for embeddings cosine."
    if array.dtype.kind != "f" or array.ndim < 2:
        return None
    is_distribution = np.allclose(array.sum(axis=-1), 1, atol=1e-2) and array.min() >= 0
    if is_distribution or _is_named(name, _SCORES):
        return "For class scores, use --gate top1."
    return "For class scores use --gate top1, and for embeddings --gate cosine."


def holds_objects(kinds: Mapping[str, str], reference: Iterable[Arrays]) -> bool:
    """Whether the outputs that `boxes` judges have a confident object in any set."""
    for outputs in reference:
        layout = find_layout({name: outputs[name] for name in kinds if kinds[name] == _BOXES})
        if layout and any(picture.has_objects for picture in layout.decode(outputs)):
            return True
    return False


def _is_named(name: str, pattern: str) -> bool:
    return re.search(pattern, name, re.IGNORECASE) is not None


def _listed(names: Iterable[str]) -> str:
    return " and ".join(map(repr, names))
