"""The readers that turn `--inputs` into a dataset."""

import os
from collections.abc import Callable, Mapping, Sequence

from numpy.typing import ArrayLike

from tacticopt.core.errors import InputError
from tacticopt.core.files import StrPath
from tacticopt.core.tensors import ShapeRange, TensorSpec
from tacticopt.data.dataset import Dataset
from tacticopt.data.files import NamedFiles, read_named_files, read_path
from tacticopt.data.in_memory import read_arrays

InputsOption = StrPath | NamedFiles | Mapping[str, ArrayLike] | Sequence[Mapping[str, ArrayLike]]
# Takes the option, the model's inputs and the shapes given so far. Returns None to pass the option
# on to the next reader.
Reader = Callable[[object, Sequence[TensorSpec], dict[str, ShapeRange]], Dataset | None]

READERS: tuple[Reader, ...] = (read_arrays, read_path, read_named_files)


def open_dataset(
    source: InputsOption, specs: Sequence[TensorSpec], ranges: dict[str, ShapeRange] | None = None
) -> Dataset:
    for reader in READERS:
        if (dataset := reader(source, specs, ranges or {})) is not None:
            return dataset
    if isinstance(source, str | os.PathLike):
        raise InputError(f"--inputs {os.fspath(source)} does not exist.", "Check the path.")
    raise InputError(
        "The inputs are neither a path nor arrays under their names.",
        f"Give them like {{{specs[0].name!r}: array}}, or a list of such dicts.",
    )
