"""Adapters for PyTorch, CuPy and PyCUDA device arrays. No library is imported unless in use."""

import math
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import DeviceView, Shape
from tacticopt.gpu.driver import CallerStream, Driver
from tacticopt.gpu.pinned import free_with

# The default stream's number in the CUDA array interface, where 0 is not allowed.
_DEFAULT_STREAM = 1


class DeviceArray:
    """An output array for an unknown library, exposed through the CUDA array interface."""

    def __init__(self, driver: Driver, shape: Shape, dtype: str, stream: int) -> None:
        self.shape = shape
        self.dtype = np.dtype(dtype)
        memory = driver.allocate(max(1, math.prod(shape) * self.dtype.itemsize))
        free_with(self, driver, memory)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": self.dtype.str,
            "data": (memory.address, False),
            "strides": None,
            "stream": stream or _DEFAULT_STREAM,
        }


class ArrayLibrary:
    """The generic adapter, for any library that has the CUDA array interface."""

    # Whether each array names a stream, and not the library one for all.
    has_array_streams = True

    def is_on_device(self, array: Any) -> bool:
        return hasattr(array, "__cuda_array_interface__")

    def current_stream(self, array: Any) -> int:
        return int(array.__cuda_array_interface__.get("stream") or 0)

    def producer(self, array: Any) -> int | None:
        """The stream that a reader must wait for. An array that names none is ready."""
        if not self.has_array_streams:
            return self.current_stream(array)
        handle = array.__cuda_array_interface__.get("stream")
        return None if handle is None else int(handle)

    def using(self, stream: CallerStream, array: Any) -> AbstractContextManager[object]:
        """Makes the library's own copies and allocations follow the stream."""
        return nullcontext()

    def packed(self, array: Any) -> Any:
        """The array made C-contiguous, if the library can do that on the device."""
        return array

    def view(self, array: Any) -> DeviceView:
        interface = array.__cuda_array_interface__
        shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
        strides = interface.get("strides")
        is_packed = strides is None or all(
            size == 1 or stride == math.prod(shape[axis + 1 :]) * dtype.itemsize
            for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
        )
        address = int(interface["data"][0] or 0)
        return DeviceView(address, shape, _type_name(dtype), None if is_packed else tuple(strides))

    def empty(
        self, like: Any, driver: Driver, stream: int, shape: Shape, dtype: str
    ) -> tuple[Any, int]:
        """A new array, and its address."""
        array = DeviceArray(driver, shape, dtype, stream)
        return array, self.view(array).address


class _PyCuda(ArrayLibrary):
    has_array_streams = False

    def is_on_device(self, array: Any) -> bool:
        return hasattr(array, "gpudata")

    def current_stream(self, array: Any) -> int:
        return 0

    def view(self, array: Any) -> DeviceView:
        strides = None if array.flags.c_contiguous else array.strides
        return DeviceView(int(array.gpudata or 0), array.shape, _type_name(array.dtype), strides)

    def empty(
        self, like: Any, driver: Driver, stream: int, shape: Shape, dtype: str
    ) -> tuple[Any, int]:
        array = sys.modules["pycuda.gpuarray"].empty(shape, dtype, allocator=like.allocator)
        return array, int(array.gpudata or 0)


class _Torch(ArrayLibrary):
    has_array_streams = False

    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        # The private call that PyTorch's compiled kernels use. The public call is ten times slower.
        self._stream_of = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
            lambda device: torch.cuda.current_stream(device).cuda_stream
        )

    def is_on_device(self, array: Any) -> bool:
        return bool(array.is_cuda)

    def current_stream(self, array: Any) -> int:
        return int(self._stream_of(array.get_device()))

    def using(self, stream: CallerStream, array: Any) -> Any:
        cuda, own = self._torch.cuda, stream.native
        if not stream.handle:
            own = cuda.default_stream(array.device)
        elif not isinstance(own, cuda.Stream):
            own = cuda.ExternalStream(stream.handle, array.device)
        return cuda.stream(own)

    def packed(self, array: Any) -> Any:
        return array if array.is_contiguous() else array.contiguous()

    def view(self, array: Any) -> DeviceView:
        return DeviceView(array.data_ptr(), tuple(array.shape), _type_name(array.dtype))

    def empty(
        self, like: Any, driver: Driver, stream: int, shape: Shape, dtype: str
    ) -> tuple[Any, int]:
        array = like.new_empty(shape, dtype=getattr(self._torch, dtype))
        return array, array.data_ptr()


class _CuPy(ArrayLibrary):
    has_array_streams = False

    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def is_on_device(self, array: Any) -> bool:
        return True

    def current_stream(self, array: Any) -> int:
        return int(self._cupy.cuda.get_current_stream().ptr)

    def using(self, stream: CallerStream, array: Any) -> Any:
        cuda = self._cupy.cuda
        if hasattr(cuda.Stream, "from_external"):
            return cuda.Stream.from_external(stream)
        return cuda.ExternalStream(stream.handle)

    def packed(self, array: Any) -> Any:
        return array if array.flags.c_contiguous else array.copy(order="C")

    def view(self, array: Any) -> DeviceView:
        return DeviceView(array.data.ptr, array.shape, _type_name(array.dtype))

    def empty(
        self, like: Any, driver: Driver, stream: int, shape: Shape, dtype: str
    ) -> tuple[Any, int]:
        array = self._cupy.empty(shape, dtype)
        return array, array.data.ptr


_BY_PACKAGE: dict[str, type[ArrayLibrary]] = {"torch": _Torch, "cupy": _CuPy, "pycuda": _PyCuda}


def device_library(array: object) -> ArrayLibrary | None:
    """The adapter for a device array's library, or None for a host array."""
    kind: type = type(array)
    library = _library_of(kind)
    return library if library.is_on_device(array) else None


@cache
def _library_of(kind: type) -> ArrayLibrary:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((_BY_PACKAGE[name] for name in packages if name in _BY_PACKAGE), ArrayLibrary)()


@cache
def _type_name(dtype: object) -> str:
    """A dtype's name. Cached, since NumPy takes microseconds to format a dtype."""
    return str(dtype).removeprefix("torch.")


def caller_stream(stream: Any) -> CallerStream:
    if isinstance(stream, int):
        return CallerStream(stream)
    # The handle's attribute in PyTorch, CuPy and PyCUDA.
    for attribute in ("cuda_stream", "ptr", "handle"):
        if isinstance(handle := getattr(stream, attribute, None), int):
            return CallerStream(handle, stream)
    if hasattr(stream, "__cuda_stream__"):
        return CallerStream(int(stream.__cuda_stream__()[1]), stream)
    raise InputError(
        f"{stream!r} is not a CUDA stream.",
        "Give a stream of PyTorch, CuPy or PyCUDA, or its handle as an int.",
    )
