"""Datasets from pictures, unless the folder's saved arrays are meant."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tacticopt.core.errors import InputError
from tacticopt.core.tensors import TensorSpec
from tacticopt.data.dataset import Inputs
from tacticopt.data.files import read_path
from tacticopt.data.pictures.listing import (
    PREPROCESS_CHOICES,
    UNREADABLE,
    PictureFiles,
    is_picture,
    walk,
)
from tacticopt.data.reading import Reading


def read_pictures(source: object, specs: Sequence[TensorSpec], reading: Reading) -> Inputs | None:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source).strip():
        return None
    path = Path(os.path.expanduser(source))  # noqa: PTH111, as Path raises on an unknown user
    if not os.path.exists(path):  # noqa: PTH110, as Path raises on a name that is too long
        return None
    if reading.preprocess is None and _holds_arrays(path, specs, reading):
        return None
    if not (files := PictureFiles.under(path)).names:
        if other := next((n for n in files.strays if n.lower().endswith(UNREADABLE)), None):
            raise InputError(
                f"{path} holds pictures that Pillow cannot read, such as {other}.",
                "Convert them to JPEG or PNG.",
            )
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

    return Pictures(files, specs, reading)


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
