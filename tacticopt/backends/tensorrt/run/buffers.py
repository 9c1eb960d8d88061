"""The memory behind an engine's inputs and outputs, and an array's bytes in each I/O format."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from tacticopt.core.arrays.checks import convert
from tacticopt.core.records.formats import Format
from tacticopt.core.records.tensors import Array, DeviceView, Shape
from tacticopt.gpu.driver import DeviceMemory, Driver, PinnedMemory, Stream

# TensorRT wants a real address even for an empty tensor.
_SMALLEST_BYTES = 256


class Buffer:
    """One tensor: pinned host memory, and device memory unless TensorRT reads it on the host."""

    def __init__(
        self, driver: Driver, name: str, dtype: str, on_host: bool, layout: Format | None = None
    ) -> None:
        # The model's name for it and the engine's, which differ for an input that is an output.
        self.name = self.engine_name = name
        self.dtype = np.dtype(dtype)
        self.dtype_name = dtype
        self.on_host = on_host
        # None for the linear format. Callers see ordinary arrays either way.
        self.layout = layout
        self.shape: Shape = (0,)
        # In bytes.
        self.size = 0
        self._driver = driver
        self.capacity = 0
        self._pinned: PinnedMemory | None = None
        self._device: DeviceMemory | None = None
        self._in_place: Array | None = None

    @property
    def address(self) -> int:
        return self._device.address if self._device else int(self._bytes().ctypes.data)

    @property
    def host(self) -> Array:
        flat = self._bytes().view(self.dtype)
        return unpack(flat, self.layout, self.shape) if self.layout else flat.reshape(self.shape)

    def fits(self, view: DeviceView) -> bool:
        """Whether a device array has the very bytes that the engine reads."""
        if view.dtype != self.dtype_name or self.on_host:
            return False
        if self.layout is None or view.strides is None:
            return self.layout is None and view.strides is None
        return view.strides == strides_of(self.layout, view.shape, self.dtype.itemsize)

    def resize(self, shape: Shape) -> None:
        padded = self.layout.padded(shape, self.dtype.itemsize) if self.layout else shape
        size = math.prod(padded) * self.dtype.itemsize
        self.reserve(size)
        self.shape, self.size, self._in_place = shape, size, None

    def stage(self, array: Array, pinned: Iterable[Array] = ()) -> None:
        """Copy an input to pinned memory, unless it lies in one of the `pinned` arrays."""
        converted = convert(self.name, array, self.dtype)
        self.resize(converted.shape)
        may_stay = converted.flags.c_contiguous and not self.on_host
        if self.layout:
            pack(converted, self.layout, self._bytes().view(self.dtype))
        elif may_stay and any(np.may_share_memory(converted, memory) for memory in pinned):
            self._in_place = converted.reshape(-1).view(np.uint8)
        else:
            np.copyto(self.host, converted)

    def reserve(self, size: int) -> None:
        """Grow the buffer if needed, which changes its address and loses its content."""
        size = max(size, _SMALLEST_BYTES)
        if size > self.capacity:
            self.close()
            self._pinned = self._driver.pin(size)
            self._device = None if self.on_host else self._driver.allocate(size)
            self.capacity = size

    def upload(self, stream: Stream) -> None:
        if self._device and self.size:
            source = self._bytes() if self._in_place is None else self._in_place
            stream.upload(self._device.address, source)

    def download(self, stream: Stream) -> None:
        if self._device and self.size:
            stream.download(self._bytes(), self._device.address)

    def close(self) -> None:
        for memory in (self._pinned, self._device):
            if memory:
                memory.close()
        self._pinned, self._device, self.capacity = None, None, 0

    def _bytes(self) -> Array:
        assert self._pinned, "a buffer is sized before it is used"
        return self._pinned.array[: self.size]


def output_allocator(trt: Any, buffer: Buffer) -> Any:
    """Lets TensorRT size an output whose shape depends on the data."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            buffer.reserve(size)
            return buffer.address

        def reallocate_output_async(
            self, name: str, memory: int, size: int, alignment: int, stream: int
        ) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            buffer.resize(tuple(shape))

    return Allocator()


def pack(array: Array, layout: Format, memory: Array) -> None:
    """Write `array` into `memory`, which is flat and has its type. The padding becomes zeros."""
    padded = layout.padded(array.shape, array.itemsize)
    whole = np.pad(array, [(0, end - size) for size, end in zip(array.shape, padded, strict=True)])
    view = _by_vector(memory, layout, array.shape)
    view[...] = whole.reshape(view.shape)


def unpack(memory: Array, layout: Format, shape: Shape) -> Array:
    whole = _by_vector(memory, layout, shape).reshape(layout.padded(shape, memory.itemsize))
    return np.ascontiguousarray(whole[tuple(map(slice, shape))])


def strides_of(layout: Format, shape: Shape, itemsize: int) -> Shape | None:
    """The strides of an array that already has this format, as a channels-last tensor does."""
    if not layout.is_channels_last or layout.padded(shape, itemsize) != shape:
        return None
    axes = list(range(len(shape)))
    axes.append(axes.pop(layout.axis))
    strides, step = [0] * len(shape), itemsize
    for axis in reversed(axes):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def _by_vector(memory: Array, layout: Format, shape: Shape) -> Array:
    """View the memory as the padded array, with its channels split into two axes."""
    padded = layout.padded(shape, memory.itemsize)
    axis = len(shape) + layout.axis
    width = max(1, padded[axis]) if layout.is_channels_last else layout.vector_for(shape)
    stored = memory.reshape(*padded[:axis], padded[axis] // width, *padded[axis + 1 :], width)
    return np.moveaxis(stored, -1, axis + 1)
