"""Labels that come with the inputs, in a loader's items or in saved sets."""

from collections.abc import Container, Sequence

from tacticopt.core.arrays.checks import as_array
from tacticopt.core.arrays.samples import CLASS
from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array, Arrays, TensorSpec
from tacticopt.data.dataset import Batch

# The keys under which a dict of inputs may hold its labels.
LABEL_KEYS = ("labels", "label", "target", "targets")


def label_key(keys: Container[str], specs: Sequence[TensorSpec]) -> str | None:
    names = [spec.name for spec in specs]
    return next((key for key in LABEL_KEYS if key in keys and key not in names), None)


def as_labels(given: object) -> Array:
    try:
        return as_array("The label", given)
    except InputError as error:
        raise InputError(
            error.cause,
            "Give class ids, or the inputs alone. For a detector's boxes, give a folder of "
            "pictures as --inputs and COCO's JSON as --labels.",
        ) from error


def labelled(inputs: Arrays, labels: Array) -> Batch:
    labels, rows = labels.reshape(labels.shape or 1), (next(iter(inputs.values())).shape or (1,))[0]
    if len(labels) != rows:
        raise InputError(
            f"it has {len(labels)} labels for {rows} samples.", "Give a label for each sample."
        )
    return Batch(inputs, {CLASS: labels})


def partly_labelled() -> InputError:
    return InputError("Only some of the inputs have labels.", "Label all of them, or none.")
