"""Several sets of named arrays in one .npz file, written and read one set at a time.

Arrays are stored by position, since tensor names are not valid file names. The member `names`
lists the tensor names of each set.
"""

import json
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol, overload

import numpy as np

from tacticopt.core.tensors import Arrays


class Sets(Protocol):
    """Sets of arrays that can be counted and read repeatedly, and need not be in memory."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Arrays]: ...


def save_sets(path: Path, sets: Iterable[Arrays]) -> None:
    index: list[list[str]] = []
    with zipfile.ZipFile(path, "w") as archive:
        for arrays in sets:
            index.append(list(arrays))
            for array in arrays.values():
                _write(archive, f"arr_{len(archive.filelist)}", array)
        _write(archive, "names", json.dumps(index))


def load_sets(path: Path) -> list[Arrays]:
    return list(SavedSets(path))


class SavedSets(Sequence[Arrays]):
    """A file's sets, read lazily. Slicing reads no set."""

    def __init__(self, path: Path, selection: range | None = None) -> None:
        self.path = path
        with np.load(path, allow_pickle=False) as saved:
            self._names: list[list[str]] = json.loads(str(saved["names"]))
        self._selection = range(len(self._names)) if selection is None else selection

    def __len__(self) -> int:
        return len(self._selection)

    def __iter__(self) -> Iterator[Arrays]:
        starts = [0, *accumulate(map(len, self._names))]
        with np.load(self.path, allow_pickle=False) as saved:
            for index in self._selection:
                named = enumerate(self._names[index], starts[index])
                yield {name: saved[f"arr_{position}"] for position, name in named}

    @overload
    def __getitem__(self, index: int) -> Arrays: ...

    @overload
    def __getitem__(self, index: slice) -> "SavedSets": ...

    def __getitem__(self, index: int | slice) -> "Arrays | SavedSets":
        if isinstance(index, slice):
            return SavedSets(self.path, self._selection[index])
        position = self._selection[index]
        (arrays,) = SavedSets(self.path, range(position, position + 1))
        return arrays


def _write(archive: zipfile.ZipFile, name: str, array: Any) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.save(member, array, allow_pickle=False)
