"""What is known about a batch's rows besides their inputs: labels, names and padding."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tacticopt.core.records.tensors import Arrays

# The label with one class id for each sample, or for each of its tokens.
CLASS = "class"
# The label with a row for each annotated object: the sample's row in the batch, the corners x1, y1,
# x2 and y2 in the input's pixels, the COCO category id, the category's rank by id, and `iscrowd`.
OBJECTS = "objects"
# The width and height of the input that the objects lie in.
INPUT_SIZE = "input size"

_NAMES = ".names"
_REPEATED = ".repeated"
_RESIZED = ".resized"
_SIZE = ".size"
_COPIES = ".copies"


class Samples(NamedTuple):
    labels: Arrays | None = None
    names: tuple[str, ...] = ()
    # So many leading rows repeat other samples to fill the batch. Task metrics leave them out.
    repeated: int = 0
    # Whether the batch was cut or tiled from another, only to try the engine at another shape.
    is_resized: bool = False
    # The length of the inputs' first axis, or 0 where it is not known.
    size: int = 0
    # The rows that equal another of the dataset's samples. None if the whole dataset has no such.
    copies: tuple[int, ...] | None = None

    @property
    def has_originals(self) -> bool:
        return not self.copies or self.repeated + len(self.copies) < self.rows

    @property
    def rows(self) -> int:
        return len(self.names) or self.size

    def as_arrays(self) -> Arrays:
        arrays = dict(self.labels or {})
        if self.names:
            arrays[_NAMES] = np.array(self.names)
        if self.repeated:
            arrays[_REPEATED] = np.array(self.repeated)
        if self.is_resized:
            arrays[_RESIZED] = np.array(True)
        if self.size:
            arrays[_SIZE] = np.array(self.size)
        if self.copies is not None:
            arrays[_COPIES] = np.array(self.copies, int)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Samples":
        labels = {name: each for name, each in arrays.items() if not name.startswith(".")}
        names = tuple(arrays[_NAMES].tolist()) if _NAMES in arrays else ()
        repeated, size = (int(arrays.get(key, 0)) for key in (_REPEATED, _SIZE))
        copies = tuple(arrays[_COPIES].tolist()) if _COPIES in arrays else None
        return cls(labels or None, names, repeated, _RESIZED in arrays, size, copies)


@dataclass(frozen=True)
class SavedSamples:
    """The `Samples` of each batch, read from their saved arrays."""

    sets: Iterable[Arrays]

    def __iter__(self) -> Iterator[Samples]:
        return map(Samples.from_arrays, self.sets)
