"""NumPy arrays in page-locked memory, which the GPU reads with no copy on the host."""

import math
import weakref
from functools import partial

import numpy as np

from tacticopt.core.forks import unless_forked
from tacticopt.core.records.tensors import Array, Shape
from tacticopt.gpu.driver import DeviceMemory, Driver, PinnedMemory


class _Owner:
    """The base of a pinned array and of all its views, so the memory lasts as long as they do."""

    def __init__(self, driver: Driver, size: int) -> None:
        with driver.activate():
            memory = driver.pin(max(size, 1))
        free_with(self, driver, memory)
        self.__array_interface__ = memory.array.__array_interface__


def pinned_array(driver: Driver, shape: Shape, dtype: str) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.asarray(_Owner(driver, size))[:size].view(dtype).reshape(shape)


def is_pinned(array: Array) -> bool:
    base: object = array.base
    while isinstance(base, np.ndarray):
        base = base.base
    return isinstance(base, _Owner)


def free_with(owner: object, driver: Driver, memory: DeviceMemory | PinnedMemory) -> None:
    weakref.finalize(owner, unless_forked(partial(_free, driver, memory))).atexit = False


def _free(driver: Driver, memory: DeviceMemory | PinnedMemory) -> None:
    with driver.activate():
        memory.close()
