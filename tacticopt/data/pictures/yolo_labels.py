"""YOLO's labels: a text file for each picture, with a line for each object."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array
from tacticopt.data.labels import text_lines
from tacticopt.data.pictures.listing import PictureFiles, absolute
from tacticopt.data.reading import read_text

_LINE_FORM = (
    "Write a class id, then the box's centre x, centre y, width and height, or a polygon's x and "
    "y in turn. All are shares of the picture, from 0 to 1, with spaces between them."
)
# Boxes overhang their picture at times, but numbers far beyond it are pixels or percentages.
_OVERHANG = 0.5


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
