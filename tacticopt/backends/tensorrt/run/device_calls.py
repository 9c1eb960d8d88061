"""Asynchronous inference on the application's own device memory and stream."""

import math
from functools import lru_cache
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from tacticopt.backends.protocol import Allocate, DeviceInputs, EngineFiles
from tacticopt.backends.tensorrt.run.buffers import Buffer
from tacticopt.backends.tensorrt.run.context import StreamContexts
from tacticopt.core.arrays.packing import Packer
from tacticopt.core.arrays.padding import inside
from tacticopt.core.errors import InputError
from tacticopt.core.records.buckets import Margins, grown
from tacticopt.core.records.tensors import Array, DeviceView, Shape
from tacticopt.gpu.driver import CallerStream, Relay

_ALIGNMENT = 256
_MOST_CHECKED = 4096


class DeviceCalls:
    def __init__(
        self, contexts: StreamContexts, relay: Relay, plan: EngineFiles, packer: Packer
    ) -> None:
        self._contexts = contexts
        self._stream = contexts.stream
        # PyCUDA needs its own object for a stream.
        self._own = CallerStream(self._stream.handle, getattr(self._stream, "native", None))
        self._relay = relay
        self._packer = packer
        # A bucket's graph reads the engine's own buffers, so that new addresses cost no capture.
        self._copies_inputs = plan.buckets is not None
        self._reachable = {0}
        names = [buffer.name for buffer in contexts.first.outputs]
        self._outputs = [(spec.name, names.index(spec.name), spec.dtype) for spec in plan.outputs]

    def run(
        self, inputs: DeviceInputs, stream: CallerStream, allocate: Allocate, on_own_stream: bool
    ) -> dict[str, Any]:
        relay = self._relay
        for handle in stream.producers:
            relay.enter(CallerStream(handle))
            relay.mark()
        relay.enter(stream)
        try:
            inputs, placement = self._packer.admit(inputs, self._mask_on_host(inputs))
            execution = self._contexts.context_for(inputs, placement)
            shapes, places = [], []
            for buffer in execution.inputs:
                given, margins = inputs[buffer.name], placement.inputs.get(buffer.name, ())
                shapes.append(grown(given.shape, margins))
                places.append(self._place(buffer, given, margins))
            addresses = tuple(places)
            execution.select(tuple(shapes), addresses, self._wait)
            graph = execution.graph_for(addresses, self._wait)
            if on_own_stream:
                relay.mark()
                relay.enter(self._own)
            if graph:
                relay.launch(graph)
            else:
                handle = (self._own if on_own_stream else stream).handle
                execution.enqueue(addresses, handle, self._wait)
            if on_own_stream:
                # The host waits. If the caller's stream did, so would every thread that shares it.
                self._wait()
                relay.enter(stream)
            # Outputs are copied, so that one CUDA graph serves every call. The host allocates
            # the new arrays while the GPU works.
            return {
                name: self._deliver(
                    execution.outputs[position], placement.outputs.get(name, ()), dtype, allocate
                )
                for name, position, dtype in self._outputs
            }
        finally:
            relay.mark()
            # Nor may they write to those inputs again before the engine has read them.
            for handle in stream.producers:
                relay.enter(CallerStream(handle))

    def drain(self) -> None:
        """Wait for all earlier calls, which use the context and its buffers."""
        self._relay.drain()

    def close(self) -> None:
        try:
            self._relay.drain()
        finally:
            self._relay.close()

    def _mask_on_host(self, inputs: DeviceInputs) -> Array | None:
        """The host chooses the number of packed rows, and so must wait for a mask on the device."""
        mask = self._packer.mask
        if not (mask and isinstance(view := inputs[mask.name], DeviceView)):
            return None
        if view.address not in self._reachable:
            self._check_reach(mask.name, view.address)
        self._wait()
        return self._fetch(view)

    def _place(self, buffer: Buffer, given: DeviceView | Array, margins: Margins) -> int:
        """Return the address to bind: the input's own if TensorRT can use it, else a copy's."""
        if isinstance(given, DeviceView):
            if given.address not in self._reachable:
                self._check_reach(buffer.name, given.address)
            if buffer.fits(given):
                may_stay = not (self._copies_inputs or buffer.is_overwritten)
                if may_stay and given.address and not given.address % _ALIGNMENT:
                    return given.address
                self._copy_in(buffer, given, margins)
                return buffer.address
        self._wait()
        array = self._fetch(given) if isinstance(given, DeviceView) else given
        buffer.send(array, margins, self._stream)
        self._stream.synchronize()
        return buffer.address

    def _copy_in(self, buffer: Buffer, given: DeviceView, margins: Margins) -> None:
        relay, shape = self._relay, grown(given.shape, margins)
        if shape != buffer.shape:
            if buffer.layout or math.prod(shape) * buffer.dtype.itemsize > buffer.capacity:
                self._wait()
            buffer.resize(shape)
        elif not buffer.capacity:
            buffer.resize(shape)
        address, filled = buffer.address, buffer.filled
        buffer.filled = None
        if not margins:
            if buffer.size:
                relay.copy(address, given.address, buffer.size)
            return
        # A cache that grows only ever covers more of the padding that is there already.
        if not (filled and filled[0] == shape and _lies_within(margins, filled[1])):
            if buffer.fill:
                relay.copy(address, buffer.blank(self._stream), buffer.size)
            else:
                relay.clear(address, buffer.size)
        for each in _blocks(given.shape, margins, buffer.dtype.itemsize):
            ends = address + each.in_padded, given.address + each.in_tight
            relay.copy_rows(*ends, (each.pitch, each.width), each.width, each.rows)
        buffer.filled = None if buffer.is_overwritten else (shape, margins)

    def _deliver(self, buffer: Buffer, margins: Margins, dtype: str, allocate: Allocate) -> Any:
        shape = grown(buffer.shape, margins, -1)
        result, address = allocate(shape, dtype)
        if 0 in shape:
            return result
        if dtype == buffer.dtype_name and not (buffer.on_host or buffer.layout):
            if not margins:
                self._relay.copy(address, buffer.address, buffer.size)
                return result
            for each in _blocks(shape, margins, buffer.dtype.itemsize):
                ends = address + each.in_tight, buffer.address + each.in_padded
                self._relay.copy_rows(*ends, (each.width, each.pitch), each.width, each.rows)
            return result
        stream = self._stream
        self._wait()
        buffer.download(stream)
        stream.synchronize()
        widened = inside(buffer.host, margins).astype(dtype, order="C").reshape(-1)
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


class _Block(NamedTuple):
    """Rows that lie evenly apart in a padded tensor, and side by side in a tight one. In bytes."""

    in_padded: int
    in_tight: int
    pitch: int
    width: int
    rows: int


@lru_cache(4096)
def _blocks(shape: Shape, margins: Margins, itemsize: int) -> tuple[_Block, ...]:
    """One block, unless there are two padded axes behind the first axis."""
    if 0 in shape:
        return ()
    whole, last = grown(shape, margins), margins[-1][0]
    strides = [math.prod(whole[axis + 1 :]) * itemsize for axis in range(len(shape))]
    start = sum(before * strides[axis] for axis, before, _ in margins)
    first = margins[-2][0] if len(margins) > 1 else 0
    rows, width = math.prod(shape[first:last]), shape[last] * strides[last]
    pitch = whole[last] * strides[last] if rows > 1 else width
    offsets = (sum(map(mul, index, strides)) for index in np.ndindex(shape[:first]))
    return tuple(
        _Block(start + offset, number * rows * width, pitch, width, rows)
        for number, offset in enumerate(offsets)
    )


def _lies_within(margins: Margins, others: Margins) -> bool:
    sizes = {axis: (before, after) for axis, before, after in others}
    return all(
        axis in sizes and before <= sizes[axis][0] and after <= sizes[axis][1]
        for axis, before, after in margins
    )
