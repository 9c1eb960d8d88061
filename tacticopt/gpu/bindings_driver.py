"""The `Driver` implementation on NVIDIA's cuda-bindings."""

import ctypes
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any, cast

import numpy as np
from cuda.bindings import __version__
from cuda.bindings import driver as cu

from tacticopt.core.errors import BackendError
from tacticopt.core.memory import full_gpu_cure
from tacticopt.core.records.tensors import Array
from tacticopt.gpu.driver import CallerStream, Device, Event, Graph, Stream, check_ordinal
from tacticopt.gpu.presence import (
    driver_cuda_version,
    driver_failure,
    driver_library,
    timing_failure,
)

# CUgraphEdgeData: the two ports, the type, and five bytes in reserve.
_EdgeData = ctypes.c_uint8 * 8


def _checked(result: tuple[Any, ...]) -> Any:
    """Unpack a cuda-bindings result of (status, value), and raise on an error status."""
    if result[0]:
        raise BackendError(f"CUDA reports {result[0].name}.", full_gpu_cure(result[0].name))
    return result[-1]


def _revised(name: str) -> Any:
    """A function that the bindings for CUDA 12 have with a suffix, and those for 13 without."""
    return getattr(cu, f"{name}_v2", None) or getattr(cu, name)


def check_timing() -> None:
    """Refuse to time, but not to run engines, where the bindings are too new for the driver."""
    if failure := timing_failure(__version__, driver_cuda_version()):
        raise failure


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
    def __init__(self, executable: Any, stream: Any, constants: ExitStack) -> None:
        self.executable = executable
        self._stream = stream
        self._constants = constants

    def launch(self) -> None:
        _checked(cu.cuGraphLaunch(self.executable, self._stream))

    def close(self) -> None:
        cu.cuGraphExecDestroy(self.executable)
        self._constants.close()


def capture_graph(stream_handle: int, enqueue: Callable[[], bool], in_order: bool) -> Graph | None:
    """Capture a CUDA graph on any stream of the current context, whichever library made it."""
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
    with ExitStack() as afterwards, ExitStack() as constants:
        afterwards.callback(cu.cuGraphDestroy, graph)
        copies = _copies_in(graph) if enqueued else []
        # TensorRT copies an If's condition to the host to choose a branch, and a graph would
        # freeze that choice.
        if not enqueued or any(_is_on_host(c.dstMemoryType, c.dstDevice) for _, c in copies):
            return None
        for node, copy in copies:
            if _is_on_host(copy.srcMemoryType, copy.srcDevice):
                constants.enter_context(closing(_frozen(node, copy, stream)))
        if in_order:
            _without_early_starts(graph)
        failed, executable = cu.cuGraphInstantiate(graph, 0)
        return None if failed else _Graph(executable, stream, constants.pop_all())


def _copies_in(graph: Any) -> list[tuple[Any, Any]]:
    """Each node that copies memory, with its parameters."""
    count = _checked(cu.cuGraphGetNodes(graph))
    nodes = cu.cuGraphGetNodes(graph, count)[1] if count else ()
    copying = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMCPY
    copies = (node for node in nodes if _checked(cu.cuGraphNodeGetType(node)) == copying)
    return [(node, _checked(cu.cuGraphMemcpyNodeGetParams(node))) for node in copies]


def _without_early_starts(graph: Any) -> None:
    """Make each programmatic dependency an ordinary one."""
    if early := list(_early_edges(graph)):
        sources, targets, kinds = map(list, zip(*early, strict=True))
        _checked(_revised("cuGraphRemoveDependencies")(graph, sources, targets, kinds, len(early)))
        _checked(_revised("cuGraphAddDependencies")(graph, sources, targets, None, len(early)))


def _early_edges(graph: Any) -> Iterator[tuple[Any, Any, Any]]:
    """The driver is asked directly: bindings 12.9 and 13.0 give edges' data in freed memory."""
    # A driver that lacks the function has no such edges.
    if (get_edges := getattr(driver_library(), "cuGraphGetEdges_v2", None)) is None:
        return
    handle, count = ctypes.c_void_p(int(graph)), ctypes.c_size_t()
    _checked((cu.CUresult(get_edges(handle, None, None, None, ctypes.byref(count))),))
    if not count.value:
        return
    sources, targets = ((ctypes.c_void_p * count.value)() for _ in range(2))
    data = (_EdgeData * count.value)()
    _checked((cu.CUresult(get_edges(handle, sources, targets, data, ctypes.byref(count))),))
    for source, target, (from_port, to_port, kind, *_) in zip(sources, targets, data, strict=True):
        if kind:
            own = cu.CUgraphEdgeData()
            own.from_port, own.to_port, own.type = from_port, to_port, kind
            yield cu.CUgraphNode(source), cu.CUgraphNode(target), own


def _is_on_host(kind: Any, address: Any) -> bool:
    if kind == cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED:
        attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        is_pageable, kind = cu.cuPointerGetAttribute(attribute, int(address))
        if is_pageable:
            return True
    return bool(kind == cu.CUmemorytype.CU_MEMORYTYPE_HOST)


def _frozen(node: Any, copy: Any, stream: Any) -> _DeviceMemory:
    """Make a copy from the host read, ever after, what the host holds now.

    TensorRT uploads numbers that depend on the shapes from a buffer that it fills anew for other
    shapes. A graph that read it again would give wrong answers.
    """
    last_row = (copy.srcZ + copy.Depth - 1) * copy.srcHeight + copy.srcY + copy.Height - 1
    size = last_row * copy.srcPitch + copy.srcXInBytes + copy.WidthInBytes
    is_unified = copy.srcMemoryType == cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
    source, memory = int(copy.srcDevice if is_unified else copy.srcHost), _DeviceMemory(size)
    _checked(cu.cuMemcpyHtoDAsync(memory.address, source, size, stream))
    _checked(cu.cuStreamSynchronize(stream))
    copy.srcMemoryType, copy.srcDevice = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED, memory.address
    _checked(cu.cuGraphMemcpyNodeSetParams(node, copy))
    return memory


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

    def capture(self, enqueue: Callable[[], bool], in_order: bool = False) -> Graph | None:
        return capture_graph(self.handle, enqueue, in_order)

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
        try:
            result = cu.cuEventElapsedTime(cast(_Event, earlier)._event, self._event)
        except RuntimeError:  # how the bindings report a function that the driver lacks
            check_timing()
            raise
        return float(_checked(result))

    def close(self) -> None:
        cu.cuEventDestroy(self._event)


class BindingsRelay:
    def __init__(self) -> None:
        self._mark = _checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))
        self._rows = rows = cu.CUDA_MEMCPY2D()
        rows.srcMemoryType = rows.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
        self._handle = 0
        self._stream = cu.CUstream(0)

    def enter(self, stream: CallerStream) -> None:
        if stream.handle != self._handle:
            self._handle, self._stream = stream.handle, cu.CUstream(stream.handle)
        # Wait even on the same handle: it may have been reused, or mean a per-thread stream.
        _checked(cu.cuStreamWaitEvent(self._stream, self._mark, 0))

    def copy(self, destination: int, source: int, size: int) -> None:
        _checked(cu.cuMemcpyDtoDAsync(destination, source, size, self._stream))

    def copy_rows(
        self, destination: int, source: int, pitches: tuple[int, int], width: int, rows: int
    ) -> None:
        copy = self._rows
        copy.dstDevice, copy.srcDevice = destination, source
        copy.dstPitch, copy.srcPitch = pitches
        copy.WidthInBytes, copy.Height = width, rows
        _checked(cu.cuMemcpy2DAsync(copy, self._stream))

    def clear(self, address: int, size: int) -> None:
        _checked(cu.cuMemsetD8Async(address, 0, size, self._stream))

    def launch(self, graph: Any) -> None:
        _checked(cu.cuGraphLaunch(graph.executable, self._stream))

    def mark(self) -> None:
        _checked(cu.cuEventRecord(self._mark, self._stream))

    def drain(self) -> None:
        _checked(cu.cuEventSynchronize(self._mark))

    def reaches(self, address: int) -> bool:
        attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER
        return not cu.cuPointerGetAttribute(attribute, address)[0]

    def close(self) -> None:
        cu.cuEventDestroy(self._mark)


class _Activation:
    """Pushes a CUDA context. A class, since @contextmanager adds a microsecond to every call."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __enter__(self) -> None:
        _checked(cu.cuCtxPushCurrent(self._context))

    def __exit__(self, *exception: object) -> None:
        cu.cuCtxPopCurrent()


class BindingsDriver:
    name = "bindings"

    def __init__(self, ordinal: int | None) -> None:
        try:
            _checked(cu.cuInit(0))
            count = _checked(cu.cuDeviceGetCount())
        except (BackendError, RuntimeError) as error:
            raise driver_failure(error) from error
        has_no_context, current = cu.cuCtxGetDevice()
        if ordinal is None:
            ordinal = 0 if has_no_context else int(current)
        check_ordinal(ordinal, count)
        is_elsewhere = has_no_context or int(current) != ordinal
        self._found_context = None if is_elsewhere else _checked(cu.cuCtxGetCurrent())
        self._device = _checked(cu.cuDeviceGet(ordinal))
        # For CUDA 12 the plain name gives the whole card's, which its MIG instances share.
        identity = bytes(_checked(_revised("cuDeviceGetUuid")(self._device)).bytes)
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
            uuid=f"GPU-{uuid.UUID(bytes=identity)}",
        )

    @cached_property
    def _activation(self) -> _Activation:
        if self._found_context is not None:
            return _Activation(self._found_context)
        # Made on first use: a process that only asks which GPU this is should not occupy it.
        return _Activation(_checked(cu.cuDevicePrimaryCtxRetain(self._device)))

    def activate(self) -> _Activation:
        return self._activation

    def allocate(self, size: int) -> _DeviceMemory:
        return _DeviceMemory(size)

    def pin(self, size: int) -> _PinnedMemory:
        return _PinnedMemory(size)

    def stream(self) -> _Stream:
        return _Stream()

    def event(self, stream: Stream) -> _Event:
        return _Event(stream)

    def relay(self) -> BindingsRelay:
        return BindingsRelay()

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_checked(cu.cuDeviceGetAttribute(attribute, self._device)))


def _text(result: tuple[Any, ...]) -> str:
    return bytes(_checked(result)).partition(b"\0")[0].decode()
