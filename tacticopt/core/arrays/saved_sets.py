"""Sets of named arrays with their rows' labels, kept in one .npz file and read one at a time.

Arrays are stored by position, since tensor names are not valid file names. The member `names`
lists the tensor names of each set. A picture may be stored as its 8-bit pixels, with a member
`scaling_N` that turns them into floats.
"""

import copy
import json
import os
import struct
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple, Protocol, overload

import numpy as np

from tacticopt.core.errors import CorruptEntryError
from tacticopt.core.records.tensors import Array, Arrays
from tacticopt.core.serial import digest_json

# In a zip member's local header: where the lengths of its name and its extra field are.
_LENGTHS_AT = 26
# With smaller blocks, threads spend their time waiting for Python's lock.
_BLOCK_BYTES = 5 << 20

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


class Sets(Protocol):
    """Sets of arrays that can be counted and read repeatedly, and need not be in memory."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Arrays]: ...


class ScaledPixels(NamedTuple):
    """A float32 batch of pictures in a quarter of its bytes."""

    pixels: Array
    # A factor and then a term, each of which broadcasts to one picture.
    scaling: Array

    def floats(self, buffer: Array | None = None) -> Array:
        """Scale the pixels in blocks, which stay in the cache between the two steps."""
        floats: Array = np.ndarray(self.pixels.shape, np.float32, buffer)
        factor, term = self.scaling
        step = max(1, _BLOCK_BYTES * len(floats) // max(1, floats.nbytes))
        for first in range(0, len(floats), step):
            rows = slice(first, first + step)
            block = np.multiply(self.pixels[rows], factor, out=floats[rows])
            block += term
        return floats


class SetWriter:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._position = 0
        self.names: list[list[str]] = []

    def add(self, arrays: Mapping[str, Array | ScaledPixels]) -> None:
        is_alike = self.names and self.names[-1] == list(arrays)
        self.names.append(self.names[-1] if is_alike else list(arrays))
        for array in arrays.values():
            if isinstance(array, ScaledPixels):
                _write(self._archive, f"scaling_{self._position}", array.scaling)
                array = array.pixels
            _write(self._archive, f"arr_{self._position}", array)
            self._position += 1


@contextmanager
def writing_sets(path: Path) -> Iterator[SetWriter]:
    with zipfile.ZipFile(path, "w") as archive:
        yield (writer := SetWriter(archive))
        _write(archive, "names", json.dumps(writer.names))


def save_sets(path: Path, sets: Iterable[Mapping[str, Array | ScaledPixels]]) -> None:
    with writing_sets(path) as writer:
        for arrays in sets:
            writer.add(arrays)


def load_sets(path: Path) -> list[Arrays]:
    return list(SavedSets(path))


class SavedSets(Sequence[Arrays]):
    """A file's sets, read lazily. Slicing and selecting read no set.

    Arrays are read from their offsets, since the zip module's checksum would take longer than an
    engine does. The store has checksums of its own.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with np.load(path, allow_pickle=False) as saved:
            self._names: list[list[str]] = json.loads(str(saved["names"]))
            self._starts = np.cumsum([0, *map(len, self._names)])
            # For each array: its offset, its scaling's offset or -1, and its size in the file.
            self._members = np.full((self._starts[-1], 3), -1)
            for member in saved.zip.infolist():
                kind, _, position = member.filename.removesuffix(".npy").partition("_")
                if kind == "arr":
                    self._members[int(position), ::2] = member.header_offset, member.file_size
                elif kind == "scaling":
                    self._members[int(position), 1] = member.header_offset
        self._selection: Sequence[int] = range(len(self._names))

    def __len__(self) -> int:
        return len(self._selection)

    def __iter__(self) -> Iterator[Arrays]:
        return map(self.read, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Arrays: ...

    @overload
    def __getitem__(self, index: slice) -> "SavedSets": ...

    def __getitem__(self, index: int | slice) -> "Arrays | SavedSets":
        return (
            self.select(range(len(self))[index]) if isinstance(index, slice) else self.read(index)
        )

    def select(self, indexes: Iterable[int]) -> "SavedSets":
        selected = copy.copy(self)
        selected._selection = [self._selection[index] for index in indexes]
        return selected

    def checksum(self) -> str:
        """A hash of the whole file's content, from the CRCs that it lists."""
        with zipfile.ZipFile(self.path) as archive:
            return digest_json([member.CRC for member in archive.infolist()])

    def bytes_needed(self, index: int) -> dict[str, int]:
        """For each array of a set, the size of a buffer that is sure to hold it."""
        return {name: size * (1 if at < 0 else 4) for name, (_, at, size) in self._places(index)}

    def read(self, index: int, buffers: Arrays | None = None) -> Arrays:
        """Read a set, into the given buffers of bytes if any."""
        arrays = {}
        with self.path.open("rb") as file:
            for name, (offset, scaling_at, _) in self._places(index):
                buffer = buffers[name] if buffers else None
                if scaling_at < 0:
                    arrays[name] = _read(file, offset, buffer)
                else:
                    packed = ScaledPixels(_read(file, offset), _read(file, scaling_at))
                    arrays[name] = packed.floats(buffer)
        return arrays

    def _places(self, index: int) -> Iterator[tuple[str, list[int]]]:
        own = self._selection[index]
        members = self._members[self._starts[own] : self._starts[own + 1]].tolist()
        return zip(self._names[own], members, strict=True)


def _write(archive: zipfile.ZipFile, name: str, array: Any) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.save(member, array, allow_pickle=False)


def _read(file: BufferedReader, offset: int, buffer: Array | None = None) -> Array:
    file.seek(offset + _LENGTHS_AT)
    file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
    np.lib.format.read_magic(file)
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
    array: Array = np.ndarray(shape[::-1] if is_fortran else shape, dtype, buffer)
    if dtype.hasobject or file.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
        raise CorruptEntryError(f"{file.name} is damaged.", "Search again with --force.")
    return array.T if is_fortran else array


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
