"""Asynchronous inference on the application's own device memory and stream."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tacticopt.backends.protocol import Allocate, DeviceInputs
from tacticopt.backends.tensorrt.run.buffers import Buffer
from tacticopt.backends.tensorrt.run.context import StreamContexts
from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array, DeviceView, TensorSpec
from tacticopt.gpu.driver import CallerStream, Relay

_ALIGNMENT = 256
_MOST_CHECKED = 4096


class DeviceCalls:
    def __init__(
        self, contexts: StreamContexts, relay: Relay, outputs: Sequence[TensorSpec]
    ) -> None:
        self._contexts = contexts
        self._stream = contexts.stream
        # PyCUDA needs its own object for a stream.
        self._own = CallerStream(self._stream.handle, getattr(self._stream, "native", None))
        self._relay = relay
        self._reachable = {0}
        names = [buffer.name for buffer in contexts.first.outputs]
        self._outputs = [(spec.name, names.index(spec.name), spec.dtype) for spec in outputs]

    def run(
        self, inputs: DeviceInputs, stream: CallerStream, allocate: Allocate, on_own_stream: bool
    ) -> dict[str, Any]:
        execution, relay = self._contexts.context_for(inputs), self._relay
        relay.enter(stream)
        try:
            shapes, places = [], []
            for buffer in execution.inputs:
                given = inputs[buffer.name]
                shapes.append(given.shape)
                places.append(self._place(buffer, given))
            addresses = tuple(places)
            if not execution.is_bound(shapes):
                self._wait()
                execution.bind(shapes, addresses)
            elif execution.is_due_for_capture(addresses):
                self._wait()
                execution.capture(addresses)
            if on_own_stream:
                relay.mark()
                relay.enter(self._own)
            if graph := execution.graph_for(addresses):
                relay.launch(graph)
            else:
                execution.enqueue(addresses, (self._own if on_own_stream else stream).handle)
            if on_own_stream:
                # The host waits. If the caller's stream did, so would every thread that shares it.
                self._wait()
                relay.enter(stream)
            # Outputs are copied, so that one CUDA graph serves every call. The host allocates
            # the new arrays while the GPU works.
            return {
                name: self._deliver(execution.outputs[position], dtype, allocate)
                for name, position, dtype in self._outputs
            }
        finally:
            relay.mark()

    def drain(self) -> None:
        """Wait for all earlier calls, which use the context and its buffers."""
        self._relay.drain()

    def close(self) -> None:
        try:
            self._relay.drain()
        finally:
            self._relay.close()

    def _place(self, buffer: Buffer, given: DeviceView | Array) -> int:
        """Return the address to bind: the input's own if TensorRT can use it, else a copy's."""
        if isinstance(given, DeviceView):
            if given.address not in self._reachable:
                self._check_reach(buffer.name, given.address)
            if buffer.fits(given):
                if given.address and not given.address % _ALIGNMENT:
                    return given.address
                if given.shape != buffer.shape:
                    self._wait()
                buffer.resize(given.shape)
                if buffer.size:
                    self._relay.copy(buffer.address, given.address, buffer.size)
                return buffer.address
        self._wait()
        buffer.stage(self._fetch(given) if isinstance(given, DeviceView) else given)
        buffer.upload(self._stream)
        self._stream.synchronize()
        return buffer.address

    def _deliver(self, buffer: Buffer, dtype: str, allocate: Allocate) -> Any:
        result, address = allocate(buffer.shape, dtype)
        if not buffer.size:
            return result
        if dtype == buffer.dtype_name and not (buffer.on_host or buffer.layout):
            self._relay.copy(address, buffer.address, buffer.size)
            return result
        stream = self._stream
        self._wait()
        buffer.download(stream)
        stream.synchronize()
        widened = buffer.host.astype(dtype).reshape(-1)
        stream.upload(address, widened)
        stream.synchronize()
        return result

    def _fetch(self, view: DeviceView) -> Array:
        """Copy a device array with any strides to the host."""
        array = np.empty(view.shape, view.dtype)
        if not array.size:
            return array
        strides = view.strides or array.strides
        reaches = [(size - 1) * stride for size, stride in zip(view.shape, strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        span = np.empty(sum(map(abs, reaches)) + array.itemsize, np.uint8)
        self._stream.download(span, view.address - before)
        self._stream.synchronize()
        return np.ndarray(view.shape, view.dtype, span, before, strides)

    def _wait(self) -> None:
        """Wait for all work that is queued on the caller's stream."""
        self._relay.mark()
        self._relay.drain()

    def _check_reach(self, name: str, address: int) -> None:
        # Reading an unreachable address would fault, and kill the application's CUDA context.
        if not self._relay.reaches(address):
            raise InputError(
                f"Input {name!r} lies on another GPU, or in another CUDA context, than the engine.",
                "Move the array, or call tacticopt.load while the array's context is current.",
            )
        if len(self._reachable) > _MOST_CHECKED:
            self._reachable = {0}
        self._reachable.add(address)
