"""Labels that no gate uses: a refusal where the user counts on them, and else a notice."""

from collections.abc import Collection, Mapping

from tacticopt.accuracy.metrics.ctc_frames import known_lines, label_lines, likely_layouts
from tacticopt.accuracy.metrics.mean_iou import takes_labels
from tacticopt.core.arrays.samples import CLASS, OBJECTS, Samples
from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array, Arrays, format_shape

_LABELS_OF = {
    "ctc": "a row of class ids for each sample, padded with -1",
    "iou": "a map of class ids for each sample, as high and wide as the output",
}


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
