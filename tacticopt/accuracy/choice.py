"""Choosing each output's gate from the reference outputs, and saying so if none uses the labels."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tacticopt.accuracy.metrics.class_maps import holds_masks
from tacticopt.accuracy.metrics.classification import check_labels
from tacticopt.accuracy.metrics.ctc_frames import (
    holds_text,
    known_lines,
    label_lines,
    likely_layouts,
    text_outputs,
)
from tacticopt.accuracy.metrics.detection.recognition import find_layout
from tacticopt.accuracy.metrics.iou import takes_labels
from tacticopt.accuracy.metrics.registry import METRICS
from tacticopt.accuracy.metrics.task import TaskMetric
from tacticopt.accuracy.metrics.vectors import without_pooled_axes
from tacticopt.accuracy.ownership import CLASS_SCORES, own_outputs
from tacticopt.accuracy.preview import Preview, is_named
from tacticopt.core.arrays.saved_sets import CLASS, OBJECTS, Samples
from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array, Arrays, TensorSpec, format_shape

_BOXES, _CTC, _IOU = "boxes", "ctc", "iou"
_BY_CLASS = ("top1", "top5")
_TOKENS = "ids|token|word"
_SMALLEST_MAP = 16
_FEWEST_MADE_UP_CHARACTERS = 100

_LABELS_OF = {
    "ctc": "a row of class ids for each sample, padded with -1",
    "iou": "a map of class ids for each sample, as high and wide as the output",
}


@dataclass(frozen=True)
class Choice:
    kinds: dict[str, str]
    notices: list[str]


@dataclass(frozen=True)
class Circumstances:
    """What is known besides the outputs."""

    inputs: Sequence[TensorSpec] = ()
    has_made_up_inputs: bool = False
    has_label_file: bool = False
    # The outputs that the user named, where `*` may have given the others their gates.
    named: Collection[str] = ()

    @property
    def may_hold_text(self) -> bool:
        """A model of tokens tags each one in its place, and noise has nothing to read."""
        whole = [spec for spec in self.inputs if spec.dtype in ("int32", "int64", "bool")]
        has_tokens = 0 < len(whole) == len(self.inputs) or any(
            len(spec.dims) > 1 and is_named(spec.name, _TOKENS) for spec in whole
        )
        return not (self.has_made_up_inputs or has_tokens)


def choose_gates(
    asked: Mapping[str, str],
    reference: Iterable[Arrays],
    samples: Iterable[Samples] = (),
    known: Circumstances | None = None,
) -> Choice:
    """Refuses a task metric that suits none of its outputs. Both iterables must be repeatable."""
    known, preview = known or Circumstances(), Preview.of(reference, samples)
    first, kinds, notices = preview.sets[0], dict(asked), []
    by_class = [name for name in first if asked.get(name) in _BY_CLASS]
    texts = text_outputs(by_class, preview) if known.may_hold_text else []
    for kind in dict.fromkeys(asked.values()):
        names = _judged_by(kind, asked)
        # Only `*` gives every output a gate without the user's having named each.
        vouched = names if len(names) == 1 or len(asked) < len(first) else known.named
        own = _own_outputs(kind, names, vouched, texts, preview)
        if kind in _BY_CLASS and own:
            check_labels({name: first[name] for name in own}, samples)
        if others := [name for name in names if name not in (*own, *texts)]:
            kinds = {name: each for name, each in kinds.items() if name not in others}
            notices.append(f"`{kind}` does not suit {_listed(others)}, so L2 judges there.")
            if kind != _BOXES and (unsure := [name for name in others if name not in vouched]):
                notices[-1] += f" If it does, name the output, like --gate {unsure[0]}={kind}."
    if texts:
        kinds |= dict.fromkeys(texts, _CTC)
        notices.append(
            f"Most frames of {_listed(texts)} are blank, which would hide lost characters from "
            f"`{asked[texts[0]]}`, so the gate is `ctc`, the character error rate."
        )
    wanted = set(kinds.values())
    free = {name: array for name, array in first.items() if name not in asked}
    notices += _choose_boxes(kinds, free, reference)
    unread = [name for name in free if name not in kinds and known.may_hold_text]
    notices += _without_empty(kinds, first, reference, known)
    if found := text_outputs(unread, preview):
        kinds |= dict.fromkeys(found, _CTC)
        notices.append(
            f"The gate is `ctc`, the character error rate: the frames of {_listed(found)} are a "
            "recognizer's. To compare every number, add --gate l2."
        )
    notices += unused_labels(kinds, wanted, first, preview.samples[0], known.has_label_file)
    return Choice(kinds, notices)


def _own_outputs(
    kind: str, names: list[str], vouched: Collection[str], texts: list[str], preview: Preview
) -> list[str]:
    """Of the outputs that a gate was asked for, those that it takes. `ctc` takes the `texts`."""
    given = {name: preview.sets[0][name] for name in names if name not in texts}
    metric, suited = METRICS.get(kind), list(given)
    if isinstance(metric, type) and issubclass(metric, TaskMetric):
        suited = metric.suited_outputs(given)
        if not suited and len(given) == len(names):
            raise metric.refusal(given)
    return own_outputs(kind, suited, vouched, preview, may_guess=len(given) == len(names))


def _choose_boxes(kinds: dict[str, str], free: Arrays, reference: Iterable[Arrays]) -> list[str]:
    """Changes `kinds`, and returns the notices."""
    names = _judged_by(_BOXES, kinds)
    if not names and (layout := find_layout(free, only_if_sure=True)):
        names = list(layout.outputs)
    if names and not _holds_objects(names, reference):
        for name in names:
            kinds.pop(name, None)
        return [
            "The model finds no object in these inputs, so they prove nothing about its boxes, and "
            "the gate falls back to L2. Give pictures with objects in them as --inputs."
        ]
    if not names or names[0] not in free:
        return []
    kinds |= dict.fromkeys(names, _BOXES)
    return [
        f"The gate is `boxes`, which matches the objects found: {_listed(names)} "
        f"{'are' if names[1:] else 'is'} a detector's output. To compare every number, "
        "add --gate l2."
    ]


def _without_empty(
    kinds: dict[str, str], first: Arrays, reference: Iterable[Arrays], known: Circumstances
) -> list[str]:
    """Take from `kinds` the outputs with no text or mask to judge, and return the notices."""
    # In noise, a recognizer may read a stray character.
    least = _FEWEST_MADE_UP_CHARACTERS if known.has_made_up_inputs else 1
    notices = []
    for kind, what, holds in (
        (_CTC, "text", partial(holds_text, characters=least)),
        (_IOU, "mask", holds_masks),
    ):
        # For ids, the default gate would see no more, and would forgive a small object.
        scores = [name for name in _judged_by(kind, kinds) if first[name].dtype.kind == "f"]
        if empty := [name for name in scores if not holds(name, reference)]:
            for name in empty:
                del kinds[name]
            notices.append(
                f"On these inputs there is no {what} in {_listed(empty)}, so `{kind}` would prove "
                "nothing, and the gate falls back to L2. Give --inputs that have some."
            )
    return notices


def has_something_to_find(kinds: Mapping[str, str], reference: Iterable[Arrays]) -> bool:
    """Whether these sets have an object, a mask or text for each gate that needs one."""
    boxes = _judged_by(_BOXES, kinds)
    return (
        all(holds_text(name, reference) for name in _judged_by(_CTC, kinds))
        and all(holds_masks(name, reference) for name in _judged_by(_IOU, kinds))
        and (not boxes or _holds_objects(boxes, reference))
    )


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
    if is_distribution or is_named(name, CLASS_SCORES):
        return "For class scores, use --gate top1."
    return "For class scores use --gate top1, and for embeddings --gate cosine."


def _holds_objects(names: Sequence[str], reference: Iterable[Arrays]) -> bool:
    for outputs in reference:
        layout = find_layout({name: outputs[name] for name in names})
        if layout and any(picture.has_objects for picture in layout.decode(outputs)):
            return True
    return False


def _judged_by(kind: str, kinds: Mapping[str, str]) -> list[str]:
    return [name for name, each in kinds.items() if each == kind]


def _listed(names: Iterable[str]) -> str:
    return " and ".join(map(repr, names))


def unused_labels(
    kinds: Mapping[str, str],
    asked: Collection[str],
    outputs: Arrays,
    samples: Samples,
    has_label_file: bool,
) -> list[str]:
    """`asked` has the kinds that the user chose. The outputs and samples are one batch's."""
    labels = samples.labels or {}
    if not labels or any(_uses(kind, outputs[name], samples) for name, kind in kinds.items()):
        return []
    # Pictures in subfolders have classes whether or not their owner meant them to.
    are_folders = samples.names and all("/" in name for name in samples.names)
    wanting = [kind for kind in _LABELS_OF if kind in asked and kind in kinds.values()]
    if wanting and (has_label_file or not are_folders):
        given = "annotated boxes"
        if CLASS in labels:
            given = f"{labels[CLASS].dtype.name} of the shape {format_shape(labels[CLASS].shape)}"
        raise InputError(
            f"A batch's labels are {given}, which the gate {wanting[0]} cannot use.",
            f"Give {_LABELS_OF[wanting[0]]}, in saved sets or from a loader. Or leave the labels "
            "out, to judge by the reference's own answers.",
        )
    if OBJECTS in labels:
        return ["The labels are annotated boxes, which only --gate boxes uses."]
    if kinds:
        return []
    return ["The inputs have labels, which L2 does not use. To judge by them, add --gate top1."]


def _uses(kind: str, output: Array, samples: Samples) -> bool:
    if kind == "ctc" and output.size:
        lines = likely_layouts(output, known_lines(samples))[0].lines(output)
        return label_lines(samples, len(lines)) is not None
    if kind == "iou":
        return takes_labels(output, samples)
    label = {"top1": CLASS, "top5": CLASS, "boxes": OBJECTS}.get(kind)
    return ":" in kind or label in (samples.labels or {})
