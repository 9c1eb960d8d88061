"""Large stacks of samples that stay on disk, and are read a batch at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from tacticopt.core.arrays.streaming import Spool, Spooled
from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array, Arrays, Shape

BLOCK_BYTES = 8 << 20


@dataclass(frozen=True)
class DiskArray:
    """Passes for an array as far as a dataset needs: its shape, slices of rows, and `asarray`."""

    # Given the first row and the number of rows.
    read: Callable[[int, int], Array]
    shape: Shape
    dtype: np.dtype[Any]
    first: int = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "DiskArray":
        own = range(len(self))[rows]
        return replace(self, shape=(len(own), *self.shape[1:]), first=self.first + own.start)

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        return self.read(self.first, len(self))

    def mapped(self, change: Callable[[Array], Array]) -> Array:
        """The same rows after a change of each row's type or layout."""
        row = change(np.asarray(self[:1]))
        shape = (len(self), *row.shape[1:])
        changed = DiskArray(lambda *rows: change(self.read(*rows)), shape, row.dtype, self.first)
        return cast(Array, changed)


def is_large(shape: Shape, dtype: np.dtype[Any]) -> bool:
    is_stack = len(shape) > 1 and shape[0] > 1 and dtype.kind in "biuf"
    return is_stack and math.prod(shape) * dtype.itemsize > BLOCK_BYTES


def in_file(path: Path, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
    size = math.prod(shape[1:])

    def read(first: int, count: int) -> Array:
        values = np.fromfile(
            path, dtype, count * size, offset=offset + first * size * dtype.itemsize
        )
        if len(values) != count * size:
            raise InputError(f"{path} ends before its array does.", "Write or copy it again.")
        return values.reshape(count, *shape[1:])

    return cast(Array, DiskArray(read, shape, dtype))


def in_spool(spool: Spool, whole: Spooled) -> Array:
    row_bytes = math.prod(whole.shape[1:]) * whole.dtype.itemsize

    def read(first: int, count: int) -> Array:
        shape = (count, *whole.shape[1:])
        return spool.read(Spooled(whole.offset + first * row_bytes, shape, whole.dtype))

    if not is_large(whole.shape, whole.dtype):
        return spool.read(whole)
    return cast(Array, DiskArray(read, whole.shape, whole.dtype))


def spooled(spool: Spool, array: Array) -> Spooled:
    parts = [spool.append(block) for block in _blocks(array)]
    return parts[0]._replace(shape=array.shape)


def in_memory(arrays: Arrays) -> Arrays:
    return {name: np.asarray(array) for name, array in arrays.items()}


def outlines(arrays: Arrays) -> Arrays:
    """With zeros that take no memory in the place of the arrays on disk."""
    return {
        name: np.broadcast_to(np.zeros((), a.dtype), a.shape) if isinstance(a, DiskArray) else a
        for name, a in arrays.items()
    }


def _blocks(array: Array) -> Iterator[Array]:
    if not is_large(array.shape, array.dtype):
        yield np.asarray(array)
        return
    step = max(1, BLOCK_BYTES // (math.prod(array.shape[1:]) * array.dtype.itemsize))
    for first in range(0, len(array), step):
        yield np.asarray(array[first : first + step])
