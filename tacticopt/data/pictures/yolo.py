"""YOLO datasets: `data.yaml`, and a text file for each picture with a line for each object.

The `download` key is a script, and is never run.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from tacticopt.core.errors import InputError
from tacticopt.core.files import path_from
from tacticopt.core.records.tensors import Array
from tacticopt.data.labels import text_lines
from tacticopt.data.pictures.listing import PictureFiles, absolute, is_picture, walk
from tacticopt.data.pictures.path_lists import read_path_list
from tacticopt.data.reading import (
    DEEPEST_NESTING,
    LARGEST_YAML_KIB,
    MOST_YAML_ALIASES,
    read_text,
    too_deeply_nested,
)

_LINE_FORM = (
    "Write a class id, then the box's centre x, centre y, width and height, or a polygon's x and "
    "y in turn. All are shares of the picture, from 0 to 1, with spaces between them."
)
# Boxes overhang their picture at times, but numbers far beyond it are pixels or percentages.
_OVERHANG = 0.5

_VALIDATION = ("val", "valid", "validation")
_FORM = "Write it like:\n  val: images/val\n  names: [cat, dog]"


@dataclass(frozen=True)
class YoloLabels:
    # Where the files lie, if not where Ultralytics looks for them.
    folder: Path | None = None
    class_count: int | None = None
    has_keypoints: bool = False

    def read(self, files: PictureFiles) -> tuple[list[Array] | None, list[str]]:
        """Each picture's rows of `PictureLabels.objects`, and notices."""
        places = [list(self._places(files.root, name)) for name in files.names]
        found = [next(filter(Path.is_file, each), None) for each in places]
        missing = [each[0] for each, file in zip(places, found, strict=True) if file is None]
        if len(missing) == len(found):
            lack = f"No picture has a label file, such as {missing[0]}"
            if self.folder:
                raise InputError(f"{lack}.", "Give the folder of these pictures' .txt files.")
            return None, [f"{lack}, so the pictures are judged without labels."]
        objects = [self._objects(file) if file else np.zeros((0, 9)) for file in found]
        if 2 * len(missing) <= len(found):
            return objects, []
        return objects, [
            f"{len(missing)} of {len(found)} pictures have no label file, such as {missing[0]}, "
            "and count as background."
        ]

    def _places(self, root: Path, name: str) -> Iterator[Path]:
        """Under `labels` in the place of the last `images`, or else beside the picture."""
        beside = absolute(root / name).with_suffix(".txt")
        if self.folder:
            yield (self.folder / name).with_suffix(".txt")
            return
        for images in beside.parents:
            if images.name.lower() in ("images", "jpegimages"):
                for labels in ("labels", "Labels"):
                    yield images.with_name(labels) / beside.relative_to(images)
                break
        yield beside

    def _objects(self, file: Path) -> Array:
        rows = set()
        for line in text_lines(read_text(file)):
            try:
                kind, *values = map(float, line.split())
                corners = self._corners(values)
            except ValueError as error:
                raise InputError(f"{file} has the line {line[:100]!r}.", _LINE_FORM) from error
            if not kind.is_integer() or not 0 <= kind < (self.class_count or 2**31):
                raise InputError(
                    f"{file} has the class {kind:g}, which is none of the dataset's.",
                    "Number the classes from 0, in the order of `names`.",
                )
            # The picture is 1 wide and 1 high, and a class is its own rank.
            rows.add((*corners, 1, 1, kind, kind, 0))
        return np.array(sorted(rows), np.float64).reshape(-1, 9)

    def _corners(self, values: list[float]) -> tuple[float, float, float, float]:
        # A fifth value is a confidence or a track.
        if self.has_keypoints or len(values) <= 5:
            x, y, width, height = values[:4]
            if min(width, height) < 0:
                raise ValueError("a negative size")
            values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        if len(values) % 2 or not all(-_OVERHANG <= each <= 1 + _OVERHANG for each in values):
            raise ValueError("no points in the picture")
        return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])


def read_yolo_dataset(path: Path) -> tuple[PictureFiles, YoloLabels]:
    """The validation pictures, or in a dataset without any, those for testing or training."""
    content = _load(path)
    part = next((key for key in (*_VALIDATION, "test", "train") if content.get(key)), None)
    if part is None:
        raise InputError(f"{path} names no pictures under `val`, `test` or `train`.", _FORM)
    roots = list(_roots(path, content))
    pictures, strays = [], []
    for entry in content[part] if isinstance(content[part], list) else [content[part]]:
        place = _place(path, part, _text(path, part, entry), roots)
        if place.is_dir():
            found = [place / name for name in sorted(walk(place))]
        elif is_picture(place.name):
            found = [place]
        else:
            files, _ = read_path_list(place, roots)
            found = [files.root / name for name in files.names]
            strays += files.strays
        pictures += [each for each in found if is_picture(each.name)]
        strays += [
            each.relative_to(place).as_posix() for each in found if not is_picture(each.name)
        ]
    if not pictures:
        example = f", only such files as {strays[0]}" if strays else ""
        raise InputError(
            f"`{part}` of {path} holds no picture that can be read{example}.",
            "Point it to a folder of JPEG or PNG files, or to a text file of their paths.",
        )
    files = PictureFiles.of(pictures, strays)
    if part not in _VALIDATION:
        files = replace(files, notices=[f"{path.name} has no `val`, so its `{part}` is read."])
    return files, _labels(content)


def read_yolo_labels(path: Path) -> YoloLabels:
    """For pictures that are given apart from the file."""
    return _labels(_load(path))


def _load(path: Path) -> Mapping[Any, Any]:
    if path.stat().st_size > LARGEST_YAML_KIB << 10:
        raise InputError(
            f"{path} is larger than {LARGEST_YAML_KIB} KiB, the limit for YAML.",
            "Put long lists of pictures into a text file, and name that under `val`.",
        )
    text = read_text(path)
    try:
        _check_structure(path, text)
        content = yaml.safe_load(text)
    # The constructors of dates, numbers and tags raise errors of their own.
    except (AttributeError, KeyError, ValueError, yaml.YAMLError) as error:
        raise InputError(
            f"{path} is not plain, valid YAML: {error}",
            "Indent with spaces, and put a path with backslashes in single quotes.",
        ) from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not describe a YOLO dataset.", _FORM)
    return content


def _check_structure(path: Path, text: str) -> None:
    """Before anything is built: nesting recurses, and merged aliases grow exponentially."""
    depth = aliases = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > DEEPEST_NESTING:
            raise too_deeply_nested(path)
        if aliases > MOST_YAML_ALIASES:
            raise InputError(
                f"{path} has more than {MOST_YAML_ALIASES} aliases, the limit for YAML.",
                "Write their values out.",
            )


def _roots(path: Path, content: Mapping[Any, Any]) -> Iterator[Path]:
    """`path` is often one of another machine, or starts from Ultralytics' `datasets` folder."""
    folder = path.parent.resolve()
    if content.get("path"):
        text = _text(path, "path", content["path"])
        for start in (folder, Path.cwd(), folder / "datasets", folder.parent / "datasets"):
            yield absolute(path_from(start, text))
    yield folder


def _place(path: Path, part: str, text: str, roots: list[Path]) -> Path:
    # Roboflow writes `../valid/images` for a folder that lies beside the file.
    spellings = text, text.replace("\\", "/").removeprefix("../")
    places = [absolute(path_from(root, each)) for root in roots for each in spellings]
    if place := next(filter(os.path.exists, places), None):
        return place
    raise InputError(
        f"`{part}` of {path} is {text}, and there is no {places[0]}.",
        "Set `path` to the dataset's folder. If the pictures are not there yet, fetch them "
        "first: `download` is never run.",
    )


def _text(path: Path, key: str, value: object) -> str:
    if not isinstance(value, str | int) or "\0" in str(value):
        raise InputError(f"`{key}` of {path} is not a path.", f"Put it in quotes. {_FORM}")
    return str(value)


def _labels(content: Mapping[Any, Any]) -> YoloLabels:
    names, count, keypoints = (content.get(key) for key in ("names", "nc", "kpt_shape"))
    if isinstance(names, dict):
        count = max((int(key) + 1 for key in names if str(key).isdecimal()), default=None)
    elif isinstance(names, list):
        count = len(names)
    return YoloLabels(
        class_count=count if isinstance(count, int) and count else None,
        has_keypoints=bool(keypoints),
    )
