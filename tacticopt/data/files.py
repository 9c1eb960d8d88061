"""Reading the input sets that a user saved."""

import hashlib
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from numpy.typing import ArrayLike

from tacticopt.core.arrays import check_names, check_shapes, conform
from tacticopt.core.errors import InputError
from tacticopt.core.files import StrPath, path_from
from tacticopt.core.tensors import Arrays, ShapeRange, TensorSpec, accepted_range
from tacticopt.data.file_formats import (
    HOW_TO_SAVE,
    NAMELESS,
    RAW_EXAMPLE,
    SUFFIXES,
    load_file,
    load_named,
)
from tacticopt.data.shape_grammar import split_items, unquote


@dataclass(frozen=True)
class NamedFiles:
    """trtexec's `name:file,name:file`, and the folder that its paths start from."""

    text: str
    folder: Path = Path()


InputsOption = StrPath | NamedFiles | Mapping[str, ArrayLike] | Sequence[Mapping[str, ArrayLike]]


def read_inputs(
    source: InputsOption, specs: Sequence[TensorSpec], ranges: dict[str, ShapeRange] | None = None
) -> list[Arrays]:
    """Input sets from files or arrays, in the model's names and types.

    Raw files, which state no shape, have the optimum of `ranges`.
    """
    if isinstance(source, NamedFiles):
        return [_read_named(source, specs, ranges or {})]
    if isinstance(source, Mapping):
        return [conform(source, specs)]
    if isinstance(source, Sequence) and not isinstance(source, str):
        if not source:
            raise InputError("The list of input sets is empty.", "Give at least one, or None.")
        if all(isinstance(arrays, Mapping) for arrays in source):
            return [conform(arrays, specs) for arrays in source]
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "The inputs are neither a path nor arrays under their names.",
            f"Give them like {{{specs[0].name!r}: array}}, or a list of such dicts.",
        )
    text = os.fspath(source)
    if not text.strip():
        raise InputError("--inputs is empty.", "Give a file or a folder, or leave it out.")
    path = Path(os.path.expanduser(text))  # noqa: PTH111, as Path raises on an unknown user
    if os.path.exists(path):  # noqa: PTH110, as Path raises on a name that is too long
        return _read_folder(path, specs) if path.is_dir() else _read_file(path, specs)
    if are_named_files(text):
        return [_read_named(NamedFiles(text), specs, ranges or {})]
    raise InputError(f"--inputs {path} does not exist.", "Check the path.")


def are_named_files(text: str) -> bool:
    """Whether this is trtexec's `name:file,name:file`, and not a path with a drive."""
    return ":" in text and not re.match(r"[A-Z]:[\\/]|[a-z]:\\", text)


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


def _read_file(path: Path, specs: Sequence[TensorSpec]) -> list[Arrays]:
    sets = load_file(path)
    if list(sets[0]) == [NAMELESS] and all(spec.name != NAMELESS for spec in specs):
        if len(specs) > 1:
            raise InputError(
                f"{path} holds one nameless array, but the model takes "
                f"{', '.join(spec.name for spec in specs)}.",
                f"{HOW_TO_SAVE} Or name each file's input: {RAW_EXAMPLE}",
            )
        sets = [{specs[0].name: sets[0][NAMELESS]}]
    return [_conform_at(path, arrays, specs) for arrays in sets]


def _read_folder(folder: Path, specs: Sequence[TensorSpec], is_top: bool = True) -> list[Arrays]:
    visible = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MAC")))
    files = [path for path in visible if path.suffix.lower() in SUFFIXES and not path.is_dir()]
    # A data set's labels or settings may lie beside its arrays.
    files = [file for file in files if file.suffix.lower() in (".npz", ".npy")] or files
    if tensors := [file for file in files if re.fullmatch(r"input_\d+\.pb", file.name)]:
        return [_read_test_data(tensors, specs)]
    if len(specs) > 1 and (own := _file_of_each(files, specs)):
        arrays = {spec.name: load_named(own[spec.name], spec, None) for spec in specs}
        return [_conform_at(folder, arrays, specs)]
    if files:
        return [arrays for file in files for arrays in _read_file(file, specs)]
    if is_top and (inner := [path for path in visible if path.is_dir()]):
        return [arrays for each in inner for arrays in _read_folder(each, specs, is_top=False)]
    raise InputError(f"{folder} holds no .npz, .npy or Polygraphy .json file.", HOW_TO_SAVE)


def _file_of_each(files: Sequence[Path], specs: Sequence[TensorSpec]) -> dict[str, Path] | None:
    """If the files are the inputs' `NAME.npy`, with `_` where a file's name cannot have a sign."""
    stems = {file.stem: file for file in files if file.suffix.lower() == ".npy"}
    found = {
        spec.name: file
        for spec in specs
        if (file := stems.get(spec.name) or stems.get(re.sub(r'[\\/:*?"<>|]', "_", spec.name)))
    }
    return found if len(set(found.values())) == len(specs) and len(stems) == len(files) else None


def _read_test_data(files: Sequence[Path], specs: Sequence[TensorSpec]) -> Arrays:
    """ONNX's `input_0.pb` and so on, which go by position where they have no names."""
    arrays: Arrays = {}
    for file in files:
        ((name, array),) = load_file(file)[0].items()
        position = int(file.stem.removeprefix("input_"))
        arrays[specs[position].name if name == NAMELESS and position < len(specs) else name] = array
    return _conform_at(files[0].parent, arrays, specs)


def _read_named(
    named: NamedFiles, specs: Sequence[TensorSpec], ranges: dict[str, ShapeRange]
) -> Arrays:
    files: dict[str, Path] = {}
    for item in split_items(named.text):
        name, file = _name_and_file(item, [spec.name for spec in specs])
        if name in files:
            raise InputError(f"--inputs gives {name!r} twice.", "Drop one.")
        files[name] = path_from(named.folder, file)
    check_names(files, specs)
    shapes = {
        spec.name: accepted_range(spec, ranges).opt
        for spec in specs
        if spec.name in ranges or not spec.is_open
    }
    return conform({s.name: load_named(files[s.name], s, shapes.get(s.name)) for s in specs}, specs)


def _name_and_file(item: str, names: Sequence[str]) -> tuple[str, str]:
    """Both may hold colons, so the split is after the longest name that the model has."""
    splits = [(unquote(item[:at]), item[at + 1 :]) for at, sign in enumerate(item) if sign == ":"]
    if not splits:
        raise InputError(f"{item!r} is not an input's name with a file.", f"Write: {RAW_EXAMPLE}")
    name, file = next((split for split in reversed(splits) if split[0] in names), splits[-1])
    return name, unquote(file)


def _conform_at(place: Path, arrays: Arrays, specs: Sequence[TensorSpec]) -> Arrays:
    try:
        return conform(arrays, specs)
    except InputError as error:
        raise InputError(f"{place}: {error.cause}", error.cure) from error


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
