"""The user's own files: finding an entry's model, and never replacing one, even with --force."""

import filecmp
import os
import zipfile
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tacticopt.core.errors import InputError
from tacticopt.core.files import existing_file, sha256_file
from tacticopt.core.records.tensors import ModelInfo, is_file_of
from tacticopt.store.entry import Entry
from tacticopt.store.models import model_places

_CURE = "Change --output."


def files_of(model: ModelInfo, path: Path) -> list[Path]:
    return [path, *(path.parent / name for name in model.weight_files)]


def first_place_of(model: ModelInfo, places: Iterable[Path]) -> Path | None:
    for path in places:
        if all(file.is_file() for file in files_of(model, path)) and is_file_of(model, path):
            return path.absolute()
    return None


@dataclass(frozen=True)
class Originals:
    # Files that are known by their place, through any link.
    paths: Sequence[Path]
    # Models that are known by their content too, since they may have moved.
    models: Sequence[ModelInfo] = ()

    def check_place(self, place: Path) -> None:
        if place.exists() and any(each.exists() and place.samefile(each) for each in self.paths):
            raise InputError(f"{place} is one of the files that this is made from.", _CURE)

    def check(self, place: Path, new: Path | None = None) -> None:
        """Refuse `place` if it is an original. A mere copy may be replaced by an equal file."""
        self.check_place(place)
        if not place.is_file() or (new and filecmp.cmp(new, place, shallow=False)):
            return
        checksum = sha256_file(place)
        for model in self.models:
            if checksum == model.file_sha256 or _holds_weights(place, model):
                raise InputError(
                    f"{place} is {model.file_name} or its weights, which this is made from.", _CURE
                )


def real_output(path: Path) -> Path:
    """`new/../model.onnx` names no file until `new` is made, and so would pass every check."""
    return path.resolve() if ".." in path.parts and not os.path.lexists(path) else path


def check_same_kind(place: Path, suffixes: Collection[str]) -> None:
    """Refuse to replace a file of another kind: no record says where a search's inputs lie."""
    if place.is_file() and (place.resolve().suffix.lower() not in suffixes or _has_arrays(place)):
        raise InputError(
            f"{place} is another kind of file, and may hold a model, inputs or labels.",
            f"{_CURE} Or delete that file yourself.",
        )


def _holds_weights(place: Path, model: ModelInfo) -> bool:
    """Whether a copy of the model nearby keeps its weights in this file."""
    for name in model.weight_files:
        folder = place.absolute().parents[: len(Path(name).parts)][-1]
        if (folder / name).exists() and place.samefile(folder / name):
            nearby = {folder / model.file_name, *folder.glob("*.onnx")}
            if any(each.is_file() and sha256_file(each) == model.file_sha256 for each in nearby):
                return True
    return False


def _has_arrays(place: Path) -> bool:
    """NumPy's .npz is a zip file, and is read under any name."""
    try:
        with zipfile.ZipFile(place) as archive:
            return any(name.endswith(".npy") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def originals_of(entries: Sequence[Entry], given_models: Iterable[Path] = ()) -> Originals:
    paths, given = list[Path](), list(given_models)
    for entry in entries:
        record = entry.record
        for place in (*model_places(entry), *given):
            paths += files_of(record.model, place)
        for place in (Path(record.given_path), *given) if record.model.whole else ():
            paths += files_of(record.model.given, place)
        paths += (*map(Path, record.plugins), *entry.folder.iterdir())
    models = [entry.record.model for entry in entries]
    return Originals(paths, [*models, *(each.given for each in models if each.whole)])


def find_model(entry: Entry, given: str | None, reference: str) -> Path:
    """The entry's model: at `given`, or else at the entry's reference or where it was tuned."""
    record = entry.record
    places = [existing_file(given, "model")] if given else [Path(reference), *model_places(entry)]
    if path := first_place_of(record.model, places):
        return path
    if given:
        raise InputError(
            f"{given} is not the model that this entry was tuned from.",
            f"Give that {record.model.file_name}, with its weights, as --model.",
        )
    raise InputError(
        f"The graph is made from {record.model_path}, which has moved or changed.",
        "Give it with --model.",
    )
