"""The memory behind an engine's inputs and outputs, and an array's bytes in each I/O format."""

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from tacticopt.backends.host import usable_cores
from tacticopt.core.arrays.checks import convert
from tacticopt.core.arrays.padding import pad_into
from tacticopt.core.records.buckets import Margins, grown
from tacticopt.core.records.formats import Format
from tacticopt.core.records.tensors import Array, DeviceView, Shape
from tacticopt.gpu.driver import DeviceMemory, Driver, PinnedMemory, Stream
from tacticopt.gpu.pinned import is_pinned

# TensorRT wants a real address even for an empty tensor.
_SMALLEST_BYTES = 256
# From this size on, bytes cost more than a call to the driver does.
LARGE_BYTES = 256 << 10
# One core copies to pinned memory at a fraction of the upload's speed. A smaller piece would take
# less time than handing it to a thread, and more threads would wait for each other in the driver.
_PIECE_BYTES = 2 << 20
_COPYING_THREADS = 4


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
        # In bytes: the tensor's, the room for it, and how much of that has ever been sent values.
        self.size = self.capacity = self.written = 0
        # For an input: the value of its padding, and the shape and margins that hold it now.
        self.fill = 0
        self.filled: tuple[Shape, Margins] | None = None
        # For an output that the engine writes in place, as it does a cache: the input.
        self.aliased: Buffer | None = None
        self.is_overwritten = False
        self._driver = driver
        self._pinned: PinnedMemory | None = None
        self._device: DeviceMemory | None = None
        self._blank: DeviceMemory | None = None
        self._sent: Array | None = None

    @property
    def address(self) -> int:
        if self.aliased:
            return self.aliased.address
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
        self.shape, self.size = shape, size

    def send(self, array: Array, margins: Margins, stream: Stream) -> None:
        """Enqueue the upload of an input, within its padding."""
        converted = convert(self.name, array, self.dtype)
        self.resize(grown(converted.shape, margins))
        self.filled, self.written = None, max(self.written, self.size)
        self._sent = self._bytes()
        if self.layout:
            pack(converted, self.layout, self._sent.view(self.dtype))
        elif self._goes_as_it_is(converted, margins):
            self._send_flat(converted.reshape(-1).view(np.uint8), stream)
            return
        elif margins:
            pad_into(self.host, converted, margins, self.fill)
        else:
            np.copyto(self.host, converted)
        self.upload(stream)

    def reserve(self, size: int) -> None:
        """Grow the buffer if needed, which changes its address and loses its content."""
        size = max(size, _SMALLEST_BYTES)
        if size > self.capacity:
            self.close()
            self._pinned = self._driver.pin(size)
            self._device = None if self.on_host or self.aliased else self._driver.allocate(size)
            self.capacity = size

    def blank(self, stream: Stream) -> int:
        """The address of device memory that holds nothing but padding, as much as there is room."""
        if self._blank is None:
            self._blank = self._driver.allocate(self.capacity)
            values = np.full(self.capacity // self.dtype.itemsize, self.fill, self.dtype)
            stream.upload(self._blank.address, values)
            stream.synchronize()
        return self._blank.address

    def upload(self, stream: Stream) -> None:
        """Upload again what was last sent."""
        if self._device and self._sent is not None and self._sent.size:
            stream.upload(self._device.address, self._sent)

    def download(self, stream: Stream, margins: Margins = ()) -> None:
        """Rows of padding at the end stay on the device."""
        if self.size and not self.on_host:
            rows = margins[0][2] if margins and margins[0][0] == 0 else 0
            size = self.size - (rows and self.size // self.shape[0] * rows)
            stream.download(self._bytes()[:size], self.address)

    def close(self) -> None:
        for memory in (self._pinned, self._device, self._blank):
            if memory:
                memory.close()
        self._pinned = self._device = self._blank = self._sent = self.filled = None
        self.capacity = self.written = 0

    def _goes_as_it_is(self, array: Array, margins: Margins) -> bool:
        """Whether a large or pinned array's bytes are the buffer's first, with zeros after them."""
        is_leading = not margins or (margins[-1][:2] == (0, 0) and not self.fill)
        is_worthwhile = (array.nbytes >= LARGE_BYTES or is_pinned(array)) and not self.on_host
        return is_worthwhile and is_leading and array.flags.c_contiguous

    def _send_flat(self, flat: Array, stream: Stream) -> None:
        if is_pinned(flat):
            self._sent = flat
            self.upload(stream)
        else:
            self._sent = self._bytes()[: flat.size]
            _upload_in_pieces(flat, self._sent, self.address, stream, self._driver)
        if flat.size < self.size:
            stream.fill(self.address + flat.size, self.size - flat.size, 0)

    def _bytes(self) -> Array:
        assert self._pinned, "a buffer is sized before it is used"
        return self._pinned.array[: self.size]


def _upload_in_pieces(
    source: Array, pinned: Array, address: int, stream: Stream, driver: Driver
) -> None:
    """Each thread copies pieces to pinned memory, and uploads each while it copies the next."""
    count = min(2 * _COPYING_THREADS, source.size // _PIECE_BYTES) or 1
    length = -(-source.size // count)
    starts = deque(range(0, source.size, length))

    def send_pieces() -> None:
        with suppress(IndexError):
            while True:
                piece = slice(start := starts.popleft(), start + length)
                np.copyto(pinned[piece], source[piece])
                stream.upload(address + start, pinned[piece])

    def help_out() -> None:
        with driver.activate():
            send_pieces()

    helpers: list[Future[None]] = []
    try:
        # Python stops its pools when the main thread returns, though other threads may serve on.
        with suppress(RuntimeError):
            for _ in range(min(count, _COPYING_THREADS, usable_cores()) - 1):
                helpers.append(_copiers().submit(help_out))
        send_pieces()
    finally:
        # No thread may still write to memory that the caller goes on to free.
        wait(started := [each for each in helpers if not each.cancel()])
    for each in started:
        each.result()


@cache
def _copiers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_COPYING_THREADS - 1, "tacticopt-copy")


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
