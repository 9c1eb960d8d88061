"""Reading the input sets that a user saved."""

import hashlib
import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from tacticopt.core.arrays import check_shapes, conform
from tacticopt.core.errors import InputError
from tacticopt.core.files import StrPath
from tacticopt.core.tensors import Arrays, ShapeRange, TensorSpec, accepted_range

InputsOption = StrPath | Mapping[str, ArrayLike] | Sequence[Mapping[str, ArrayLike]]

_SUFFIXES = (".npz", ".npy")
_HOW_TO_SAVE = "Save each set with np.savez('set.npz', **{'input name': array})."


def read_inputs(source: InputsOption, specs: Sequence[TensorSpec]) -> list[Arrays]:
    """Input sets from a file, a folder of files, or arrays, in the model's names and types."""
    if isinstance(source, Mapping):
        return [conform(source, specs)]
    if isinstance(source, Sequence) and not isinstance(source, str):
        if not source:
            raise InputError("The list of input sets is empty.", "Give at least one, or None.")
        return [conform(arrays, specs) for arrays in source]
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"--inputs {path} does not exist.", "Check the path.")
    if not path.is_dir():
        return [_read_file(path, specs)]
    files = sorted(
        file
        for file in path.iterdir()
        if file.suffix.lower() in _SUFFIXES and not file.name.startswith(".")
    )
    if not files:
        raise InputError(f"{path} holds no .npz or .npy file.", _HOW_TO_SAVE)
    if len(specs) > 1 and {file.name for file in files} == {f"{s.name}.npy" for s in specs}:
        return [conform({file.stem: _load(file, [file.stem])[file.stem] for file in files}, specs)]
    return [_read_file(file, specs) for file in files]


def fit_inputs(
    sets: Sequence[Arrays], specs: Sequence[TensorSpec], ranges: dict[str, ShapeRange]
) -> list[Arrays]:
    """Sets that the engine accepts. A stack of more samples than one batch is cut into batches."""
    batches = [batch for arrays in sets for batch in _split(arrays, specs, ranges)]
    for batch in batches:
        check_shapes(batch, specs, ranges)
    return batches


def inputs_sha256(sets: Sequence[Arrays]) -> str:
    """Of the content, so that moving or repacking the files keeps the entry."""
    checksum = hashlib.sha256()
    for arrays in sets:
        for name, array in arrays.items():
            checksum.update(repr((name, array.dtype.name, array.shape)).encode())
            checksum.update(array.tobytes())
    return checksum.hexdigest()


def _read_file(path: Path, specs: Sequence[TensorSpec]) -> Arrays:
    arrays = _load(path, [spec.name for spec in specs])
    try:
        return conform(arrays, specs)
    except InputError as error:
        raise InputError(f"{path}: {error.cause}", error.cure) from error


def _load(path: Path, names: Sequence[str]) -> Arrays:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            arrays = {"arr_0": loaded}
        else:
            with loaded:
                arrays = dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is not a whole .npz or .npy file of plain arrays (pickles are never read).",
            _HOW_TO_SAVE,
        ) from error
    if list(arrays) != ["arr_0"]:
        return arrays
    if len(names) > 1:
        raise InputError(
            f"{path} holds one nameless array, but the model takes {', '.join(names)}.",
            _HOW_TO_SAVE,
        )
    return {names[0]: arrays["arr_0"]}


def _split(
    arrays: Arrays, specs: Sequence[TensorSpec], ranges: dict[str, ShapeRange]
) -> list[Arrays]:
    accepted = {spec.name: accepted_range(spec, ranges) for spec in specs}
    stacked = {
        name: accepted[name].opt[0]
        for name, array in arrays.items()
        if array.ndim == len(accepted[name].max) > 0
        and len(array) > accepted[name].max[0]
        and accepted[name].contains((accepted[name].opt[0], *array.shape[1:]))
    }
    counts = {math.ceil(len(arrays[name]) / size) for name, size in stacked.items()}
    if len(counts) != 1:
        return [arrays]
    # The last batch reaches back as far as it must to be full, so that no sample is dropped.
    return [
        arrays | {name: arrays[name][: end * size][-size:] for name, size in stacked.items()}
        for end in range(1, counts.pop() + 1)
    ]
