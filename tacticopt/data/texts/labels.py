"""A table's samples with their class ids, from one of its columns or from `--labels`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array
from tacticopt.data.labels import LabelFile, read_label_file
from tacticopt.data.reading import Reading
from tacticopt.data.texts.columns import TextSamples, parse_columns, read_samples
from tacticopt.data.texts.tables import Table


def labelled(table: Table, reading: Reading, classifies: bool) -> tuple[TextSamples, Array | None]:
    """A table's labels are of no use to a model that gives a text no class."""
    classes, outputs = reading.classes, reading.outputs
    classifies &= not outputs or any(len(spec.dims) <= 2 for spec in outputs)
    wants_labels = classifies and reading.labels is None
    samples = read_samples(table, parse_columns(reading.columns), classes, wants_labels)
    labels: Array | None
    if reading.labels is not None:
        file = replace(read_label_file(reading.labels), classes=classes)
        labels, notices = file.in_order(len(samples.texts))
        labels = _without_signs(labels, file, _class_count(reading))
    elif samples.labels is not None:
        try:
            file = LabelFile(Path(table.name), classes=classes)
            labels, notices = file.as_ids(samples.labels, samples.places)
            labels = _without_signs(labels, file, _class_count(reading))
        except InputError as error:
            cure = f"{error.cure} To judge without labels, add --column label= instead."
            raise InputError(error.cause, cure) from error
    else:
        return samples, None
    # As in a test set whose classes are withheld.
    if (labels < 0).all():
        labels, notices = None, [f"Every label in {file.path.name} is negative, so none counts."]
    return replace(samples, notices=[*samples.notices, *notices]), labels


def _class_count(reading: Reading) -> int:
    """0 where it is not known. One score decides between two classes."""
    if classes := reading.classes:
        return max(2, max(classes.values()) + 1)
    widths = (spec.dims[-1] for spec in reading.outputs if len(spec.dims) == 2)
    return min((max(2, width) for width in widths if isinstance(width, int)), default=0)


def _without_signs(ids: Array, file: LabelFile, count: int) -> Array:
    """Whether -1 is a class shows in the whole file, and not in each part that it is split into."""
    found = set(ids.tolist())
    if found == {-1, 1} and count <= 2:
        return np.maximum(ids, 0)
    if found in ({-1, 1}, {-1, 0, 1}) and count > 2:
        raise file.error(
            f"has labels from -1 to 1 for a model of {count} classes, so -1 may be a class or none",
            "Give the classes' names, or their ids from 0, and leave out rows that have none.",
        )
    return ids
