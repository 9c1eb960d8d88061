"""Datasets from saved arrays: a file, a folder of files, or trtexec's `name:file` pairs."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import cast

from tacticopt.core.arrays.checks import check_names, conform
from tacticopt.core.errors import InputError
from tacticopt.core.files import path_from
from tacticopt.core.records.interface import PixelSpec
from tacticopt.core.records.tensors import Array, Arrays, ShapeRange, TensorSpec, accepted_range
from tacticopt.data.dataset import (
    LABEL_KEYS,
    ArrayDataset,
    Batch,
    Inputs,
    as_labels,
    label_key,
    labelled,
    partly_labelled,
)
from tacticopt.data.disk_arrays import DiskArray
from tacticopt.data.pictures.listing import walk
from tacticopt.data.readers.formats import (
    HOW_TO_SAVE,
    NAMELESS,
    RAW_EXAMPLE,
    SUFFIXES,
    load_file,
    load_named,
)
from tacticopt.data.reading import LabelsOption, Reading, read_json
from tacticopt.data.shapes.grammar import split_items, unquote

_MOST_NAMED = 10
_NUMPY = (".npz", ".npy")


@dataclass(frozen=True)
class NamedFiles:
    """trtexec's `name:file,name:file`, and the folder that its paths start from."""

    text: str
    folder: Path = Path()


# Reads a file, or the files that belong together, each time that it is called.
_Part = Callable[[], list[Batch]]


def read_path(source: object, specs: Sequence[TensorSpec], reading: Reading) -> Inputs | None:
    if not isinstance(source, str | os.PathLike):
        return None
    text = os.fspath(source)
    if not text.strip():
        raise InputError("--inputs is empty.", "Give a file or a folder, or leave it out.")
    path = Path(os.path.expanduser(text))  # noqa: PTH111, as Path raises on an unknown user
    if not os.path.exists(path):  # noqa: PTH110, as Path raises on a name that is too long
        return None
    if not path.is_dir():
        return _dataset_of([partial(_read_file, path, specs)], specs)
    used: set[Path] = set()
    found = input_files(path, specs, reading.labels)
    parts = [part for each in found.items() for part in _folder_parts(*each, specs, used)]
    if not parts:
        raise InputError(
            f"{path} holds no .npz, .npy or Polygraphy .json file, and no picture.", HOW_TO_SAVE
        )
    dataset = _dataset_of(parts, specs)
    dataset.notices = left_out_notices(path, used, reading.labels)
    return dataset


def _dataset_of(parts: Sequence[_Part], specs: Sequence[TensorSpec]) -> ArrayDataset:
    # The last part stays in memory, so a dataset of one file is read once.
    read = lru_cache(maxsize=1)(lambda index: parts[index]())
    is_labelled = bool(read(0)[0].labels)

    def batches() -> Iterator[Batch]:
        for index in range(len(parts)):
            for batch in read(index):
                if bool(batch.labels) != is_labelled:
                    raise partly_labelled()
                yield batch

    if not is_labelled:
        return ArrayDataset(batches, specs)
    # Imported late, since a cached search of unlabelled arrays has no use for it.
    from tacticopt.data.sample_dataset import SpooledDataset

    return SpooledDataset(batches(), specs)


def read_named_files(
    source: object, specs: Sequence[TensorSpec], reading: Reading
) -> Inputs | None:
    """Read `name:file` pairs. Raw files have no header, and get the optimum shape."""
    if isinstance(source, str | os.PathLike) and are_named_files(os.fspath(source)):
        source = NamedFiles(os.fspath(source))
    if not isinstance(source, NamedFiles):
        return None
    batch = Batch(_read_named(source, specs, reading.ranges))
    return ArrayDataset(lambda: [batch], specs)


def are_named_files(text: str) -> bool:
    """Whether this is trtexec's `name:file,name:file`, and not a path with a drive."""
    return ":" in text and not re.match(r"[A-Z]:[\\/]|[a-z]:\\", text)


def _read_file(path: Path, specs: Sequence[TensorSpec]) -> list[Batch]:
    sets = load_file(path)
    if list(sets[0]) == [NAMELESS] and all(spec.name != NAMELESS for spec in specs):
        if len(specs) > 1:
            raise InputError(
                f"{path} holds one nameless array, but the model takes "
                f"{', '.join(spec.name for spec in specs)}.",
                f"{HOW_TO_SAVE} Or name each file's input: {RAW_EXAMPLE}",
            )
        sets = [{specs[0].name: sets[0][NAMELESS]}]
    return [_batch_at(path, arrays, specs) for arrays in sets]


def _batch_at(path: Path, arrays: Arrays, specs: Sequence[TensorSpec]) -> Batch:
    key = label_key(arrays, specs)
    inputs = _conform_at(path, {name: arrays[name] for name in arrays if name != key}, specs)
    with _naming(path):
        return labelled(inputs, as_labels(arrays[key])) if key else Batch(inputs)


def _folder_parts(
    folder: Path, files: Sequence[Path], specs: Sequence[TensorSpec], used: set[Path]
) -> list[_Part]:
    """Adds the files that the parts read to `used`."""
    if tensors := [file for file in files if re.fullmatch(r"input_\d+\.pb", file.name)]:
        # ONNX's test data has its expected outputs there too, which are no inputs.
        used.update(tensors, folder.glob("output_*.pb"))
        return [lambda: [Batch(_read_test_data(tensors, specs))]]
    if len(specs) > 1 and (own := _file_of_each(files, specs)):
        used.update(own.values())
        return [partial(_read_one_file_each, folder, own, specs)]
    used.update(files)
    return [partial(_read_file, file, specs) for file in files]


def _file_of_each(files: Sequence[Path], specs: Sequence[TensorSpec]) -> dict[str, Path] | None:
    """Map each input to its `NAME.npy`, if all have one. `_` replaces a forbidden character."""
    stems = {file.stem: file for file in files if file.suffix.lower() == ".npy"}
    found = {
        spec.name: file
        for spec in specs
        if (file := stems.get(spec.name) or stems.get(re.sub(r'[\\/:*?"<>|]', "_", spec.name)))
    }
    return found if len(set(found.values())) == len(specs) and len(stems) == len(files) else None


def _read_one_file_each(
    folder: Path, files: dict[str, Path], specs: Sequence[TensorSpec]
) -> list[Batch]:
    arrays = {spec.name: load_named(files[spec.name], spec, None) for spec in specs}
    return [Batch(_conform_at(folder, arrays, specs))]


def _read_test_data(files: Sequence[Path], specs: Sequence[TensorSpec]) -> Arrays:
    """Read ONNX's `input_0.pb` and so on. Unnamed tensors are matched by position."""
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
        if spec.name in ranges or not spec.is_dynamic
    }
    arrays = {s.name: load_named(files[s.name], s, shapes.get(s.name)) for s in specs}
    return _conform_at("--inputs", arrays, specs)


def _name_and_file(item: str, names: Sequence[str]) -> tuple[str, str]:
    """Split `name:file` after the longest input name, since both parts may hold colons."""
    splits = [(unquote(item[:at]), item[at + 1 :]) for at, sign in enumerate(item) if sign == ":"]
    if not splits:
        raise InputError(f"{item!r} is not an input's name with a file.", f"Write: {RAW_EXAMPLE}")
    name, file = next((split for split in reversed(splits) if split[0] in names), splits[-1])
    return name, unquote(file)


@contextmanager
def _naming(place: Path | str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error.cause}", error.cure) from error


def _conform_at(place: Path | str, arrays: Arrays, specs: Sequence[TensorSpec]) -> Arrays:
    def conformed(given: Arrays, own: Sequence[TensorSpec]) -> Arrays:
        with _naming(place):
            return conform(given, own)

    def one(spec: TensorSpec, array: Array) -> Array:
        return conformed({spec.name: array}, [spec])[spec.name]

    # One picture's pixels cannot be converted row by row, as they change their layout.
    on_disk = {
        spec.name: array.mapped(partial(one, spec))
        for spec in specs
        if isinstance(array := cast(object, arrays.get(spec.name)), DiskArray)
        and (array.ndim > 3 or not isinstance(spec, PixelSpec))
    }
    firsts = {name: arrays[name][:1] for name in on_disk}
    return conformed(arrays | firsts, specs) | on_disk


def input_files(
    folder: Path, specs: Sequence[TensorSpec], labels: LabelsOption | None
) -> dict[Path, list[Path]]:
    """The folder's own input files, or else those of each subfolder, under their folders."""
    names = [spec.name for spec in specs]
    own = _readable(folder, labels)
    if kept := _without_companions(own, names):
        return {folder: kept}
    inner = {each: _readable(each, labels) for each in _visible(folder) if each.is_dir()}
    found = {each: _without_companions(files, names) for each, files in inner.items()}
    # If nothing looks like inputs, reading the nearest thing gives the most telling error.
    for choice in (found, {folder: own}, inner):
        if any(choice.values()):
            return {each: files for each, files in choice.items() if files}
    return {}


def left_out_notices(
    folder: Path, used: Collection[Path], labels: LabelsOption | None
) -> list[str]:
    paths = (folder / name for name in walk(folder))
    left = [path for path in paths if path not in used and not _is_label_file(path, labels)]
    if not left:
        return []
    left.sort(key=lambda path: (path.suffix.lower() not in SUFFIXES, path))
    named = ", ".join(path.relative_to(folder).as_posix() for path in left[:_MOST_NAMED])
    rest = f" and {len(left) - _MOST_NAMED} more" if len(left) > _MOST_NAMED else ""
    notice = (
        f"Left out of {folder}: {named}{rest}. Only a folder's own .npz and .npy files are read; "
        "without any, its .json and .pb files, or else its subfolders."
    )
    if labels is None and len(likely := list(filter(_is_named_as_labels, left))) == 1:
        notice += f" To judge by {likely[0].name}, give it as --labels."
    return [notice]


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MAC")))


def _readable(folder: Path, labels: LabelsOption | None) -> list[Path]:
    return [
        path
        for path in _visible(folder)
        if path.suffix.lower() in SUFFIXES and not (path.is_dir() or _is_label_file(path, labels))
    ]


def _without_companions(files: Sequence[Path], names: Collection[str]) -> list[Path]:
    """A data set's labels or settings may lie beside its arrays."""
    arrays = [
        file
        for file in files
        if file.suffix.lower() in _NUMPY
        and (file.stem in names or file.suffix.lower() == ".npz" or not _is_named_as_labels(file))
    ]
    others = (file for file in files if file.suffix.lower() not in _NUMPY)
    return arrays or [file for file in others if not _is_other_json(file, names)]


def _is_other_json(file: Path, names: Collection[str]) -> bool:
    """Whether it is whole JSON that names no input. A damaged file is left to its reader."""
    if file.suffix.lower() == ".json":
        with suppress(InputError, ValueError):
            content = read_json(file)
            sets = content if isinstance(content, list) else [content]
            return not any(isinstance(each, dict) and each.keys() & names for each in sets)
    return False


def _is_named_as_labels(file: Path) -> bool:
    return file.stem.lower() in LABEL_KEYS


def _is_label_file(file: Path, labels: LabelsOption | None) -> bool:
    if isinstance(labels, str | os.PathLike):
        with suppress(OSError):
            return file.samefile(path_from(Path(), os.fspath(labels)))
    return False
