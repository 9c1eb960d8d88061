"""Reading an output as a classifier's decisions, and fitting labels to them."""

import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from tacticopt.accuracy.intervals import wilson
from tacticopt.accuracy.metrics.probabilities import are_probabilities
from tacticopt.accuracy.metrics.vectors_part import without_pooled_axes
from tacticopt.core.arrays.samples import CLASS, Samples
from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array, Arrays, format_shape


def check_labels(outputs: Arrays, samples: Iterable[Samples]) -> None:
    """Refuse labels that cannot be the classes of any of these outputs, of the first batch."""
    labelled = (each for each in samples if each.labels and CLASS in each.labels)
    if (first := next(labelled, None)) is None:
        return
    labels = (first.labels or {})[CLASS]
    tables = [as_decisions(array, array, first) for array in outputs.values()]
    fitting = [table for table in tables if math.prod(table.shape[:2]) == labels.size]
    if not fitting or labels.dtype.kind not in "fiub" or np.any(labels != labels.astype(int)):
        shapes = " or ".join(format_shape(array.shape) for array in outputs.values())
        raise InputError(
            f"A batch's labels are {labels.dtype.name} of the shape {format_shape(labels.shape)}, "
            f"which are not the classes of scores like {shapes}.",
            "Give one class id for each sample, or for each token.",
        )
    rest = (int((each.labels or {})[CLASS].max(initial=0)) for each in labelled)
    highest = max([int(labels.max(initial=0)), *rest])
    classes = max(table.shape[-1] if table.dtype.kind == "f" else math.inf for table in fitting)
    if highest >= classes:
        raise InputError(
            f"The labels go up to {highest}, but the model has {classes} classes.",
            "Number the classes from 0, and keep only class folders under --inputs.",
        )


def as_decisions(
    array: Array, reference: Array, samples: Samples, are_logits: bool = False
) -> Array:
    """Scores as [samples, decisions, classes], or ids as [samples, decisions, 1].

    A small batch's logits may all lie from 0 to 1, so `are_logits` says what others have shown.
    """
    array = np.atleast_1d(without_pooled_axes(array))
    if reference.dtype.kind != "f":
        return array.reshape(len(array), -1, 1).astype(int)
    rows = len(samples.names) or np.size((samples.labels or {}).get(CLASS, ())) or samples.size or 1
    is_share = not are_logits and are_probabilities(reference)
    is_column = array.ndim == 1 and is_share and rows == 1 and abs(reference.sum() - 1) > 1e-2
    if array.shape[-1] == 1 or array.shape == (rows,) or is_column:
        # One score decides between two classes, against 0.5 for a probability or 0 for a logit.
        threshold = 0.5 if is_share else 0.0
        array = np.stack([np.full(len(array), threshold), array.ravel()], axis=1)
    array = np.atleast_2d(array).astype(np.promote_types(array.dtype, np.float32), copy=False)
    return array.reshape(len(array), math.prod(array.shape[1:-1]), array.shape[-1])


def first_choices(decisions: Array) -> Array:
    return np.asarray(decisions.argmax(-1) if decisions.dtype.kind == "f" else decisions[..., 0])


def label_skill(batches: Sequence[Array], samples: Sequence[Samples]) -> float:
    """By how much an output surely beats always answering the commonest label."""
    pairs, are_logits = [], not all(map(are_probabilities, batches))
    for output, rows in zip(batches, samples, strict=True):
        labels = (rows.labels or {}).get(CLASS)
        if labels is not None and labels.dtype.kind in "fiub" and output.size:
            answers = first_choices(as_decisions(output, output, rows, are_logits))
            if answers.size == labels.size:
                pairs.append(np.stack([labels.ravel(), answers.ravel()]))
    truth, answers = np.concatenate([np.zeros((2, 0)), *pairs], axis=1)
    if are_signs(set(truth.tolist())):
        truth = truth > 0
    truth, answers = truth[truth >= 0], answers[truth >= 0]
    if not truth.size:
        return 0.0
    lowest, _ = wilson(int(np.sum(truth == answers)), truth.size)
    return float(lowest - np.unique(truth, return_counts=True)[1].max() / truth.size)


def are_signs(labels: Collection[float]) -> bool:
    """Whether -1 is the other of two classes, and not a sample to leave out."""
    return set(labels) == {-1, 1}
