"""Reading `--labels FILE`: a table, a list in order, a list of class names, or COCO's JSON."""

import csv
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, cast

import numpy as np

from tacticopt.core.errors import InputError
from tacticopt.core.files import StrPath, existing_file
from tacticopt.core.samples import CLASS
from tacticopt.core.tensors import Array
from tacticopt.data.dataset import Batch, Dataset
from tacticopt.data.reading import LabelsOption

FORMS = (
    "Give lines like `cat.jpg,281`, one class id a line in the samples' order, a JSON object or "
    "list or an .npy file of the same, or COCO's JSON."
)
_UNREAD = (".npz", ".pt", ".pth", ".pkl", ".pickle", ".mat", ".h5", ".parquet", ".xls", ".xlsx")


@dataclass(frozen=True)
class LabelFile:
    path: Path
    # The cells of each line that is not empty.
    rows: list[list[str]] = field(default_factory=list)
    coco: dict[str, Any] | None = None

    def error(self, what: str, cure: str = FORMS) -> InputError:
        return InputError(f"{self.path.name} {what}.", cure)

    def in_order(self, count: int) -> Array:
        """One label for each sample, below a heading if there is one."""
        if self.coco or any(len(row) != 1 for row in self.rows):
            raise self.error("names none of the samples, and is not a list of labels")
        labels = [row[0] for row in self.rows]
        if len(labels) == count + 1 and _as_id(labels[0]) is None:
            del labels[0]
        if len(labels) != count:
            raise self.error(f"has {len(labels)} labels for {count} samples")
        return self.as_ids(labels)

    def as_ids(self, labels: Sequence[str]) -> Array:
        """Class names are numbered in sorted order, as class folders are."""
        ids = [_as_id(label) for label in labels]
        if all(each is None for each in ids) and all(re.search(r"[^\W\d]", x) for x in labels):
            return np.unique(labels, return_inverse=True)[1].astype(np.int64)
        if None in ids:
            raise self.error(f"has the label {labels[ids.index(None)]!r}, which is no class id")
        return np.array(ids, np.int64)


def read_label_file(given: LabelsOption) -> LabelFile:
    is_path = isinstance(given, str | os.PathLike)
    path = existing_file(cast(StrPath, given), "file of labels") if is_path else Path("`labels`")
    try:
        if not is_path:
            return _from_json(
                path, given if isinstance(given, dict) else np.ravel(cast(Any, given)).tolist()
            )
        if path.suffix.lower() in _UNREAD:
            raise InputError(f"Labels are not read from {path.suffix} files: {path.name}", FORMS)
        if path.suffix.lower() == ".npy":
            return LabelFile(path, [[str(label)] for label in np.load(path).ravel().tolist()])
        if path.suffix.lower() == ".json":
            return _from_json(path, json.loads(path.read_bytes()))
        return LabelFile(path, _table(path.read_text(encoding="utf-8-sig")))
    except UnicodeError as error:
        raise InputError(f"{path.name} is not UTF-8 text.", "Save it as UTF-8.") from error
    except (csv.Error, EOFError, ValueError) as error:
        raise InputError(f"{path.name} cannot be read: {error}", FORMS) from error


def with_labels(dataset: Dataset, file: LabelFile) -> Iterator[Batch]:
    """Give each row of each batch the file's next label."""
    sizes = [(next(iter(batch.inputs.values())).shape or (1,))[0] for batch in dataset]
    parts = np.split(file.in_order(sum(sizes)), np.cumsum(sizes)[:-1])
    for batch, labels in zip(dataset, parts, strict=True):
        yield Batch(batch.inputs, {CLASS: labels})


def _from_json(path: Path, data: object) -> LabelFile:
    if isinstance(data, dict) and "annotations" in data:
        return LabelFile(path, coco=data)
    items = list(data.items()) if isinstance(data, dict) else data if isinstance(data, list) else []
    rows = [list(item) if isinstance(item, list | tuple) else [item] for item in items]
    if not rows or not all(isinstance(cell, str | Real) for row in rows for cell in row):
        raise ValueError("it is neither an object nor a list of labels, nor COCO's format.")
    return LabelFile(path, [[str(cell) for cell in row] for row in rows])


def _table(text: str) -> list[list[str]]:
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("#")]
    for delimiter in "\t;,|":
        if 2 * sum(delimiter in line for line in lines) > len(lines):
            rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            return [[cell.strip() for cell in row] for row in rows if "".join(row).strip()]
    return [[cell.strip().strip('"') for cell in line.rsplit(None, 1)] for line in lines]


def _as_id(text: str) -> int | None:
    """NumPy saves 2 as 2.0e+00, and a European spreadsheet as 2,0."""
    with suppress(ValueError):
        if (number := float(re.sub(r",(?=0{1,2}$)", ".", text))).is_integer() and abs(
            number
        ) < 2**31:
            return int(number) if "_" not in text else None
    return None
