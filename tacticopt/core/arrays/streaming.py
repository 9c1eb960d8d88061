"""Streaming with bounded memory: arrays in a temporary file, and working ahead in threads."""

import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from tacticopt.core.records.tensors import Array, Shape

A = TypeVar("A")
R = TypeVar("R")


class Spooled(NamedTuple):
    offset: int
    shape: Shape
    dtype: np.dtype[np.generic]


class Spool:
    def __init__(self) -> None:
        # The file has no name, so even a killed process leaves nothing behind.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._size = 0
        self._lock = threading.Lock()

    def append(self, array: Array) -> Spooled:
        with self._lock:
            self._file.seek(offset := self._size)
            self._size += self._file.write(array.tobytes())
        return Spooled(offset, array.shape, array.dtype)

    def read(self, spooled: Spooled, row: int | None = None) -> Array:
        array = np.empty(spooled.shape[row is not None :], spooled.dtype)
        with self._lock:
            self._file.seek(spooled.offset + (row or 0) * array.nbytes)
            self._file.readinto(array.reshape(-1).view(np.uint8).data)
        return array

    def joined(self, parts: Sequence[Spooled]) -> Array:
        """All of the spool's arrays along their first axis, mapped copy-on-write."""
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        if not self._size:
            return np.empty(shape, parts[0].dtype)
        self._file.flush()
        return np.asarray(np.memmap(self._file, parts[0].dtype, "c", shape=shape))


def prefetched(function: Callable[[A], R], items: Iterable[A], threads: int) -> Iterator[R]:
    """Like `map`, with at most `threads` items begun beyond the one that the caller holds."""
    if threads < 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        begun: deque[Future[R]] = deque()
        for item in items:
            begun.append(pool.submit(function, item))
            if len(begun) > threads:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
