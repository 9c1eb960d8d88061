"""Which of a folder's files are saved inputs, and the notice that names the others."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from tacticopt.core.errors import InputError
from tacticopt.core.files import path_from
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.data.own_labels import LABEL_KEYS
from tacticopt.data.pictures.listing import walk
from tacticopt.data.readers.formats import SUFFIXES
from tacticopt.data.reading_part import LabelsOption
from tacticopt.data.text_files import read_json

_MOST_NAMED = 10
_NUMPY = (".npz", ".npy")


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
