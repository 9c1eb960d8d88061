"""Datasets from pictures, unless the folder's saved arrays are meant."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.data.dataset import Inputs
from tacticopt.data.pictures.listing import (
    LIST_SUFFIXES,
    PREPROCESS_CHOICES,
    YAML_SUFFIXES,
    PictureFiles,
    is_picture,
    walk,
)
from tacticopt.data.readers.files import read_path
from tacticopt.data.reading import Reading

if TYPE_CHECKING:
    from tacticopt.data.pictures.labels import LabelSource


def read_pictures(source: object, specs: Sequence[TensorSpec], reading: Reading) -> Inputs | None:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source).strip():
        return None
    path = Path(os.path.expanduser(source))  # noqa: PTH111, as Path raises on an unknown user
    if not os.path.exists(path):  # noqa: PTH110, as Path raises on a name that is too long
        return None
    if (reading.preprocess is None or reading.processor) and _holds_arrays(path, specs, reading):
        return None
    files, own_labels = _pictures_at(path)
    files.check_mostly_readable()
    if not files.names:
        return None
    if reading.preprocess is None and reading.usual_preprocess:
        reading = replace(reading, preprocess=reading.usual_preprocess)
    if reading.preprocess is None:
        raise InputError(
            f"{path} holds pictures, and nothing says how the model wants them.",
            f"Add --preprocess with one of: {PREPROCESS_CHOICES}.",
        )
    # Imported late, since only pictures need Pillow.
    from tacticopt.data.pictures.dataset import Pictures

    return Pictures(files, own_labels, specs, reading)


def _pictures_at(path: Path) -> tuple[PictureFiles, "LabelSource | None"]:
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix in YAML_SUFFIXES:
        from tacticopt.data.pictures.yolo_yaml import read_yolo_dataset

        return read_yolo_dataset(path)
    if suffix in LIST_SUFFIXES:
        from tacticopt.data.pictures.path_lists import read_path_list

        return read_path_list(path)
    return PictureFiles.under(path), None


def _holds_arrays(path: Path, specs: Sequence[TensorSpec], reading: Reading) -> bool:
    """Whether saved arrays are meant, with any pictures beside them only for people to look at."""
    if not path.is_dir():
        return False
    names = [name.lower() for name in walk(path)]
    arrays = sum(name.endswith((".npz", ".npy", ".pb")) for name in names)
    if arrays and arrays >= sum(map(is_picture, names)):
        return True
    with suppress(InputError):
        found = read_path(path, specs, reading)
        first = next(iter(found.examples() if found else ()), None)
        return bool(first and all(first[spec.name].ndim == len(spec.dims) for spec in specs))
    return False
