"""The `Driver` implementation on PyCUDA.

PyCUDA lacks CUDA graphs, other libraries' streams and the device UUID, so those come from
cuda-bindings if it is installed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, cast

import numpy as np
import pycuda.driver as cu

from tacticopt.core.errors import BackendError, MachineError
from tacticopt.core.memory import full_gpu_cure
from tacticopt.core.records.tensors import Array
from tacticopt.gpu.driver import CallerStream, Device, Event, Graph, Relay, Stream, check_ordinal
from tacticopt.gpu.presence import bindings_requirement, driver_failure, has_bindings

_NON_BLOCKING = 1


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except cu.Error as error:
        raise BackendError(f"CUDA reports: {error}.", full_gpu_cure(str(error))) from error


class _DeviceMemory:
    def __init__(self, size: int) -> None:
        self._allocation = _call(cu.mem_alloc, size)
        self.address = int(self._allocation)

    def close(self) -> None:
        self._allocation.free()


class _PinnedMemory:
    def __init__(self, size: int) -> None:
        self.array: Array = _call(cu.pagelocked_empty, size, np.uint8)

    def close(self) -> None:
        cast(Any, self.array.base).free()


class _Stream:
    def __init__(self) -> None:
        self.native = _call(cu.Stream, _NON_BLOCKING)
        self.handle = int(self.native.handle)

    def upload(self, address: int, host: Array) -> None:
        _call(cu.memcpy_htod_async, address, host, self.native)

    def download(self, host: Array, address: int) -> None:
        _call(cu.memcpy_dtoh_async, host, address, self.native)

    def fill(self, address: int, size: int, byte: int) -> None:
        _call(cu.memset_d8_async, address, byte, size, self.native)

    def capture(self, enqueue: Callable[[], bool], in_order: bool = False) -> Graph | None:
        if not has_bindings():
            return None
        from tacticopt.gpu.bindings_driver import capture_graph

        return capture_graph(self.handle, enqueue, in_order)

    def synchronize(self) -> None:
        _call(self.native.synchronize)

    def close(self) -> None:
        # PyCUDA destroys streams and events with their last reference.
        del self.native


class _Event:
    def __init__(self, stream: Stream) -> None:
        self._event = _call(cu.Event)
        self._stream = cast(_Stream, stream).native

    def record(self) -> None:
        _call(self._event.record, self._stream)

    def synchronize(self) -> None:
        _call(self._event.synchronize)

    def ms_since(self, earlier: Event) -> float:
        return float(_call(self._event.time_since, cast(_Event, earlier)._event))

    def close(self) -> None:
        del self._event, self._stream


class _Relay:
    """The `Relay` for a host without cuda-bindings."""

    def __init__(self) -> None:
        self._mark = _call(cu.Event, cu.event_flags.DISABLE_TIMING)
        self._stream: Any = None

    def enter(self, stream: CallerStream) -> None:
        if isinstance(stream.native, cu.Stream):
            self._stream = stream.native
            _call(self._stream.wait_for_event, self._mark)
        elif stream.handle:
            raise MachineError(
                "PyCUDA cannot work on another library's stream.",
                f"Run: pip install '{bindings_requirement()}'",
            )
        elif self._stream is not None:
            # PyCUDA has no object for the default stream, so the host waits in its place.
            self._stream = None
            self.drain()

    def copy(self, destination: int, source: int, size: int) -> None:
        _call(cu.memcpy_dtod_async, destination, source, size, self._stream)

    def copy_rows(
        self, destination: int, source: int, pitches: tuple[int, int], width: int, rows: int
    ) -> None:
        copy = cu.Memcpy2D()
        copy.set_dst_device(destination)
        copy.set_src_device(source)
        copy.dst_pitch, copy.src_pitch = pitches
        copy.width_in_bytes, copy.height = width, rows
        # In the place of a stream, False asks for an unaligned copy on the default one.
        _call(copy, self._stream or False)

    def clear(self, address: int, size: int) -> None:
        _call(cu.memset_d8_async, address, 0, size, self._stream)

    def launch(self, graph: Graph) -> None:
        raise AssertionError("no graph is captured without cuda-bindings")

    def mark(self) -> None:
        _call(self._mark.record, self._stream)

    def drain(self) -> None:
        _call(self._mark.synchronize)

    def reaches(self, address: int) -> bool:
        """Always true, since PyCUDA cannot check an address."""
        return True

    def close(self) -> None:
        del self._mark, self._stream


class PyCudaDriver:
    name = "pycuda"

    def __init__(self, ordinal: int | None) -> None:
        try:
            cu.init()
            count = cu.Device.count()
        except cu.Error as error:
            raise driver_failure(error) from error
        found = cu.Context.get_current()
        current = next((n for n in range(count) if found and cu.Device(n) == found.get_device()), 0)
        ordinal = current if ordinal is None else ordinal
        check_ordinal(ordinal, count)
        self._found_context = found if ordinal == current else None
        self._device = cu.Device(ordinal)
        self.device = Device(
            name=self._device.name(),
            compute_capability=self._device.compute_capability(),
            multiprocessors=self._device.get_attribute(cu.device_attribute.MULTIPROCESSOR_COUNT),
            memory_bytes=self._device.total_memory(),
            l2_bytes=self._device.get_attribute(cu.device_attribute.L2_CACHE_SIZE),
            pci_bus_id=self._device.pci_bus_id(),
            uuid=_borrowed_uuid(ordinal),
        )

    @cached_property
    def _context(self) -> Any:
        return self._found_context or _call(self._device.retain_primary_context)

    @contextmanager
    def activate(self) -> Iterator[None]:
        _call(self._context.push)
        try:
            yield
        finally:
            _call(cu.Context.pop)

    def allocate(self, size: int) -> _DeviceMemory:
        return _DeviceMemory(size)

    def pin(self, size: int) -> _PinnedMemory:
        return _PinnedMemory(size)

    def stream(self) -> _Stream:
        return _Stream()

    def event(self, stream: Stream) -> _Event:
        return _Event(stream)

    def relay(self) -> Relay:
        if not has_bindings():
            return _Relay()
        from tacticopt.gpu.bindings_driver import BindingsRelay

        return BindingsRelay()


def _borrowed_uuid(ordinal: int) -> str | None:
    if not has_bindings():
        return None
    from tacticopt.gpu.bindings_driver import BindingsDriver

    return BindingsDriver(ordinal).device.uuid
