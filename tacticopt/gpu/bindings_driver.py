"""The driver on NVIDIA's cuda-bindings."""

import ctypes
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, cast

import numpy as np
from cuda.bindings import driver as cu

from tacticopt.core.errors import BackendError
from tacticopt.core.tensors import Array
from tacticopt.gpu.driver import Device, Event, Graph, Stream, check_ordinal
from tacticopt.gpu.presence import driver_failure


def _checked(result: tuple[Any, ...]) -> Any:
    """cuda-bindings returns a status, then any value."""
    if result[0]:
        raise BackendError(f"CUDA reports {result[0].name}.")
    return result[-1]


class _DeviceMemory:
    def __init__(self, size: int) -> None:
        self.address = int(_checked(cu.cuMemAlloc(size)))

    def close(self) -> None:
        cu.cuMemFree(self.address)


class _PinnedMemory:
    def __init__(self, size: int) -> None:
        self._address = int(_checked(cu.cuMemHostAlloc(size, 0)))
        self.array: Array = np.ctypeslib.as_array(
            (ctypes.c_uint8 * size).from_address(self._address)
        )

    def close(self) -> None:
        cu.cuMemFreeHost(self._address)


class _Graph:
    def __init__(self, executable: Any, stream: Any) -> None:
        self._executable = executable
        self._stream = stream

    def launch(self) -> None:
        _checked(cu.cuGraphLaunch(self._executable, self._stream))

    def close(self) -> None:
        cu.cuGraphExecDestroy(self._executable)


def capture_graph(stream_handle: int, enqueue: Callable[[], bool]) -> Graph | None:
    """Capture on any stream of the current context, whichever library made it."""
    stream = cu.CUstream(stream_handle)
    # Thread-local, so that the application's other threads may go on using CUDA meanwhile.
    mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    _checked(cu.cuStreamBeginCapture(stream, mode))
    try:
        enqueued = enqueue()
    finally:
        failed, graph = cu.cuStreamEndCapture(stream)
    if failed:
        return None
    try:
        if not enqueued:
            return None
        failed, executable = cu.cuGraphInstantiate(graph, 0)
        return None if failed else _Graph(executable, stream)
    finally:
        cu.cuGraphDestroy(graph)


class _Stream:
    def __init__(self) -> None:
        self._stream = _checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        self.handle = int(self._stream)

    def upload(self, address: int, host: Array) -> None:
        _checked(cu.cuMemcpyHtoDAsync(address, host.ctypes.data, host.nbytes, self._stream))

    def download(self, host: Array, address: int) -> None:
        _checked(cu.cuMemcpyDtoHAsync(host.ctypes.data, address, host.nbytes, self._stream))

    def fill(self, address: int, size: int, byte: int) -> None:
        _checked(cu.cuMemsetD8Async(address, byte, size, self._stream))

    def capture(self, enqueue: Callable[[], bool]) -> Graph | None:
        return capture_graph(self.handle, enqueue)

    def synchronize(self) -> None:
        _checked(cu.cuStreamSynchronize(self._stream))

    def close(self) -> None:
        cu.cuStreamDestroy(self._stream)


class _Event:
    def __init__(self, stream: Stream) -> None:
        self._event = _checked(cu.cuEventCreate(0))
        self._stream = cu.CUstream(stream.handle)

    def record(self) -> None:
        _checked(cu.cuEventRecord(self._event, self._stream))

    def synchronize(self) -> None:
        _checked(cu.cuEventSynchronize(self._event))

    def ms_since(self, earlier: Event) -> float:
        return float(_checked(cu.cuEventElapsedTime(cast(_Event, earlier)._event, self._event)))

    def close(self) -> None:
        cu.cuEventDestroy(self._event)


class BindingsDriver:
    name = "bindings"

    def __init__(self, ordinal: int) -> None:
        try:
            _checked(cu.cuInit(0))
            count = _checked(cu.cuDeviceGetCount())
        except (BackendError, RuntimeError) as error:
            raise driver_failure(error) from error
        check_ordinal(ordinal, count)
        self._device = _checked(cu.cuDeviceGet(ordinal))
        self.device = Device(
            name=_text(cu.cuDeviceGetName(256, self._device)),
            compute_capability=(
                self._attribute("COMPUTE_CAPABILITY_MAJOR"),
                self._attribute("COMPUTE_CAPABILITY_MINOR"),
            ),
            multiprocessors=self._attribute("MULTIPROCESSOR_COUNT"),
            memory_bytes=int(_checked(cu.cuDeviceTotalMem(self._device))),
            l2_bytes=self._attribute("L2_CACHE_SIZE"),
            pci_bus_id=_text(cu.cuDeviceGetPCIBusId(32, self._device)),
            uuid=f"GPU-{uuid.UUID(bytes=bytes(_checked(cu.cuDeviceGetUuid(self._device)).bytes))}",
        )

    @cached_property
    def _context(self) -> Any:
        # Made on first use: a process that only asks which GPU this is should not occupy it.
        return _checked(cu.cuDevicePrimaryCtxRetain(self._device))

    @contextmanager
    def activate(self) -> Iterator[None]:
        _checked(cu.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    def allocate(self, size: int) -> _DeviceMemory:
        return _DeviceMemory(size)

    def pin(self, size: int) -> _PinnedMemory:
        return _PinnedMemory(size)

    def stream(self) -> _Stream:
        return _Stream()

    def event(self, stream: Stream) -> _Event:
        return _Event(stream)

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_checked(cu.cuDeviceGetAttribute(attribute, self._device)))


def _text(result: tuple[Any, ...]) -> str:
    return bytes(_checked(result)).partition(b"\0")[0].decode()
