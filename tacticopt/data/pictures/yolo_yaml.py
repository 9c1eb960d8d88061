"""A YOLO dataset's `data.yaml`. Its `download` key is a script, and is never run."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from tacticopt.core.errors import InputError
from tacticopt.core.files import path_from
from tacticopt.data.pictures.listing import PictureFiles, absolute, is_picture, walk
from tacticopt.data.pictures.path_lists import read_path_list
from tacticopt.data.pictures.yolo_labels import YoloLabels
from tacticopt.data.reading import (
    DEEPEST_NESTING,
    LARGEST_YAML_KIB,
    MOST_YAML_ALIASES,
    read_text,
    too_deeply_nested,
)

_VALIDATION = ("val", "valid", "validation")
_FORM = "Write it like:\n  val: images/val\n  names: [cat, dog]"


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
