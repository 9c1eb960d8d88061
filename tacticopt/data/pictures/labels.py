"""Each picture's labels: its class folder, its line in `--labels`, or its annotated objects."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import PurePosixPath

import numpy as np

from tacticopt.core.errors import InputError, suggest
from tacticopt.core.records.tensors import Array
from tacticopt.core.text import counted
from tacticopt.data.labels import (
    HEADINGS,
    LabelFile,
    applies_to,
    check_spelling,
    is_blank,
    model_ids,
)
from tacticopt.data.pictures.listing import PictureFiles, is_picture
from tacticopt.data.pictures.yolo_labels import YoloLabels

LabelSource = LabelFile | YoloLabels

_HEAD_IT = "Head that column, and no other, `label`."
_SYNSET = re.compile(r"n\d{8}")


@dataclass(frozen=True)
class PictureLabels:
    # The pictures that are used. Each has an item in `classes` or in `objects`, if either is there.
    names: list[str]
    classes: Array | None = None
    # A row for each object: its corners as the file has them, the picture's width and height by
    # the file or 0, the category's id and its rank, and `iscrowd`.
    objects: list[Array] | None = None
    notices: list[str] = field(default_factory=list)


def label_pictures(
    files: PictureFiles, file: LabelSource | None, known: Mapping[str, int]
) -> PictureLabels:
    """`known` has the id of each of the model's class names."""
    if file is None:
        labels = _by_folder(files, {folder: number for number, folder in enumerate(files.folders)})
        if labels.classes is not None and applies_to(files.used_folders, known):
            return _by_models_classes(files, known)
        doubts = [] if labels.classes is None else _doubtful_folders(files, labels.names)
        return replace(labels, notices=[*labels.notices, *_misnumbered(files.folders), *doubts])
    if isinstance(file, YoloLabels):
        objects, notices = file.read(files)
        return PictureLabels(files.names, objects=objects, notices=notices)
    file, finder = replace(file, classes=known), _Finder(files.names)
    if file.coco:
        try:
            return PictureLabels(files.names, objects=_annotations(files.names, file, finder))
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise file.error(
                f"is not in COCO's format: {error!r}",
                "It needs `images` with `id` and `file_name`, and `annotations` with `image_id`, "
                "`category_id` and `bbox`.",
            ) from error
    if numbers := _folder_numbers(files, file):
        return _by_folder(files, numbers)
    _check_no_folder_is_unlisted(files, file)
    if named := _by_name(files.names, file, finder):
        classes, notices = file.as_ids(named)
        return PictureLabels(files.names, classes, notices=notices)
    if order := _class_list(files, file):
        return _by_folder(files, {folder: number for number, folder in enumerate(order)})
    if file.rows and all(is_picture(row[-1]) for row in file.rows[-2:]):
        raise file.error("lists pictures, with no label beside them")
    classes, notices = file.in_order(len(files.names))
    return PictureLabels(files.names, classes, notices=[*notices, *_odd_order(files)])


def _by_models_classes(files: PictureFiles, known: Mapping[str, int]) -> PictureLabels:
    """A model's own order is seldom the sorted one, so each folder must name its class."""
    used, count = sorted(files.used_folders), max(2, max(known.values()) + 1)
    ids = zip(used, model_ids(used, known), strict=True)
    numbers = {folder: number for folder, number in ids if number is not None and number < count}
    if not numbers and len(used) == count and all(map(_SYNSET.fullmatch, used)):
        # ImageNet's classes are in the order of their synsets.
        numbers = {folder: number for number, folder in enumerate(used)}
    if not numbers:
        notice = (
            f"No folder, such as {used[0]!r}, is one of the model's classes, so the pictures have "
            f"no labels. If they are classes, rename them or give --labels. "
            f"{suggest(used[0], known)}"
        )
        return PictureLabels(files.names, notices=[notice])
    if unknown := [folder for folder in used if folder not in numbers]:
        raise InputError(
            f"The folder {unknown[0]!r} is none of the model's classes, unlike {min(numbers)!r}.",
            f"Rename it, move it away, or give --labels. {suggest(unknown[0], known)}",
        )
    return _by_folder(files, numbers)


def _odd_order(files: PictureFiles) -> list[str]:
    return [
        f"Labels follow the order of the pictures' names as text, where {earlier} "
        f"comes before {later}. For another order, put each name beside its label."
        for earlier, later in pairwise([] if files.is_listed else files.names)
        if _padded(earlier) > _padded(later)
    ][:1]


def _padded(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def _by_folder(files: PictureFiles, numbers: dict[str, int]) -> PictureLabels:
    inside = [name for name in files.names if "/" in name]
    loose = [name for name in files.names if "/" not in name]
    if len(numbers) < 2 or len(inside) <= len(loose):
        return PictureLabels(files.names)
    notices = []
    if loose:
        notices.append(
            f"Left out, since they are in no class folder: {counted(len(loose), 'picture')}, "
            f"such as {loose[0]}."
        )
    classes = np.array([numbers[name.partition("/")[0]] for name in inside], np.int64)
    return PictureLabels(inside, classes, notices=notices)


def _misnumbered(folders: Sequence[str]) -> list[str]:
    if len(folders) < 2 or not all(folder.isdecimal() for folder in folders):
        return []
    return [
        f"Class folders are numbered in sorted order, as by ImageFolder, so {folder!r} is class "
        f"{number}. For other numbers, give --labels a table of folders and classes."
        for number, folder in enumerate(folders)
        if int(folder) != number
    ][:1]


def _doubtful_folders(files: PictureFiles, names: Sequence[str]) -> list[str]:
    misspelt = check_spelling((name.partition("/")[0] for name in names), str(files.root))
    spaced = [
        f"The folder {folder!r} begins with a space, which sorts it first and shifts the classes."
        for folder in files.folders
        if folder[0].isspace()
    ]
    return [*misspelt, *spaced[:1], *_empty_folders(files)]


def _empty_folders(files: PictureFiles) -> list[str]:
    used = files.used_folders
    return [
        f"The folder {folder!r} holds no picture, but counts as class {number}. If it is no "
        "class, move it away, since it shifts the classes after it."
        for number, folder in enumerate(files.folders)
        if folder not in used and folder < max(used)
    ][:1]


def _folder_numbers(files: PictureFiles, file: LabelFile) -> dict[str, int] | None:
    """From a table of class folders and ids, like a saved `class_to_idx`."""
    used = files.used_folders
    pairs = [row for row in file.rows if len(row) == 2]
    for ordered in (pairs, [row[::-1] for row in pairs]):
        numbers = {folder: int(label) for folder, label in ordered if label.isdecimal()}
        if len(used) > 1 and used <= numbers.keys():
            return numbers
    return None


def _class_list(files: PictureFiles, file: LabelFile) -> list[str] | None:
    """The folder of each class, from a file with a line for each, like ImageNet's synsets."""
    used = files.used_folders
    lines = [" ".join(row) for row in file.rows]
    order = [line if line in used else (line.split() or [""])[0] for line in lines]
    counts = Counter(order)
    return order if used and all(counts[folder] == 1 for folder in used) else None


def _check_no_folder_is_unlisted(files: PictureFiles, file: LabelFile) -> None:
    """A file that names half of the class folders, once each, was meant to name them all."""
    cells = [cell for row in file.rows for cell in {*row, *row[0].split()[:1]}]
    counts = Counter(cell for cell in cells if cell and not cell.isdecimal())
    used = files.used_folders
    listed, unlisted = [each for each in used if counts[each] == 1], sorted(used - counts.keys())
    if unlisted and 2 * len(listed) >= len(used) and not any(map(is_picture, cells)):
        raise file.error(
            f"has no class for the folder {unlisted[0]!r}",
            f"Spell both alike. {suggest(unlisted[0], sorted(counts.keys() - used or counts))}",
        )


def _by_name(names: Sequence[str], file: LabelFile, finder: "_Finder") -> list[str] | None:
    """Labels from a table. Lines that name no picture, such as a heading, are passed over."""
    columns = range(max(map(len, file.rows), default=0))
    matches = [[finder.find(row[at]) if row[at:] else None for row in file.rows] for at in columns]
    found = [len(set(each) - {None}) for each in matches]
    if len(columns) < 2 or not max(found):
        return None
    # A column of row numbers may match the stems of numbered pictures too.
    lengths = [sum(len(row[at]) for row in file.rows if row[at:]) for at in columns]
    named = max(columns, key=lambda at: (found[at], lengths[at]))
    pairs = [(at, row) for at, row in zip(matches[named], file.rows, strict=True) if at is not None]
    column = _label_column(file, named, [row for _, row in pairs])
    labels: dict[int, str] = {}
    for index, row in pairs:
        label = _cell(row, column)
        if not is_blank(label) and labels.setdefault(index, label) != label:
            raise file.error(f"gives {names[index]} two labels", "Keep one of them.")
    _check_all_found(names, labels.keys(), file)
    return [labels[index] for index in range(len(names))]


def _label_column(file: LabelFile, named: int, rows: Sequence[list[str]]) -> int:
    """The column headed as labels, or else the only one. An empty one is never passed over."""
    above = [row for row in file.rows[: file.rows.index(rows[0])] if not any(map(is_picture, row))]
    columns = [at for at in range(max(map(len, (*above[-1:], *rows)))) if at != named]
    filled = [at for at in columns if not all(is_blank(_cell(row, at)) for row in rows)]
    headings = {at: _cell(above[-1], at) if above else "" for at in columns}
    known = {at: _cell(r, at) for r in above for at in columns if _cell(r, at).lower() in HEADINGS}
    choices = [at for at in known if at in filled]
    if any(known[at].lower() == "label" for at in choices):
        candidates = choices
    else:
        # A delimiter at either end of each line makes no column.
        ends = (named, *filled) if filled else (0, len(columns))
        inner = [at for at in columns if headings[at] or min(ends) <= at <= max(ends)]
        candidates = list(known) or inner
    if empty := [at for at in candidates if at not in filled]:
        heading = (headings | known)[empty[0]]
        raise file.error(
            f"has an empty column {repr(heading) if heading else empty[0] + 1}",
            f"Fill it in. If another column has the labels: {_HEAD_IT}",
        )
    if len(candidates) != 1:
        raise file.error("does not show which column has the labels", _HEAD_IT)
    return candidates[0]


def _cell(row: Sequence[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _annotations(names: Sequence[str], file: LabelFile, finder: "_Finder") -> list[Array]:
    coco = file.coco or {}
    listed = [each["id"] for each in coco.get("categories") or ()]
    ids = sorted({*listed, *(each["category_id"] for each in coco["annotations"])})
    ranks = {category: rank for rank, category in enumerate(ids)}
    images = {image["id"]: image for image in coco["images"]}
    places = {key: finder.find(image["file_name"]) for key, image in images.items()}
    _check_all_found(names, set(places.values()), file)
    rows: dict[int | None, list[list[float]]] = defaultdict(list)
    for each in coco["annotations"]:
        image, category = images.get(each["image_id"], {}), each["category_id"]
        left, top, width, height = map(float, each["bbox"])
        size = [float(image.get(side) or 0) for side in ("width", "height")]
        kind = [int(category), ranks[category], int(each.get("iscrowd") or 0)]
        rows[places.get(each["image_id"])].append(
            [left, top, left + width, top + height, *size, *kind]
        )
    return [np.array(rows[index], np.float64).reshape(-1, 9) for index in range(len(names))]


def _check_all_found(names: Sequence[str], found: Container[int | None], file: LabelFile) -> None:
    if missing := [name for index, name in enumerate(names) if index not in found]:
        raise file.error(
            f"has no label for {counted(len(missing), 'picture')}, such as {missing[0]}",
            "Add each with its path under --inputs, or move it out of that folder.",
        )


class _Finder:
    """Finds a picture by its path, by its name alone, or by its name without the suffix."""

    def __init__(self, names: Sequence[str]) -> None:
        # None where several pictures have that short name.
        self._indexes: dict[str, int | None] = {}
        for index, name in enumerate(map(_normalized, names)):
            path = PurePosixPath(name)
            for short in {path.name, path.stem, str(path.with_suffix(""))}:
                self._indexes[short] = None if short in self._indexes else index
        self._indexes |= {_normalized(name): index for index, name in enumerate(names)}

    def find(self, text: str) -> int | None:
        return next((self._indexes[end] for end in _endings(text) if end in self._indexes), None)


def _endings(text: str) -> Iterator[str]:
    """The path, and then without each of its leading folders."""
    parts = _normalized(text).replace("\\", "/").split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _normalized(name: str) -> str:
    # macOS stores accents apart from their letters.
    return unicodedata.normalize("NFC", name)
