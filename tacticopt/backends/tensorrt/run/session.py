"""One load of a TensorRT engine, run on a stream of its own and timed with CUDA events."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import numpy as np

from tacticopt.backends.protocol import Allocate, DeviceInputs, EngineFiles
from tacticopt.backends.tensorrt.library import Library
from tacticopt.backends.tensorrt.run.buffers import LARGE_BYTES
from tacticopt.backends.tensorrt.run.context import Addresses, StreamContexts
from tacticopt.backends.tensorrt.run.device_calls import DeviceCalls
from tacticopt.backends.tensorrt.run.loaded import LoadedEngine
from tacticopt.backends.tensorrt.run.profiler import describe_layers, layer_recorder
from tacticopt.core.arrays.packing import Packer
from tacticopt.core.arrays.padding import inside
from tacticopt.core.records.buckets import UNPADDED, grown
from tacticopt.core.records.knobs import CUDA_GRAPH
from tacticopt.core.records.packing import SPANS, TEXTS
from tacticopt.core.records.tensors import (
    Array,
    Arrays,
    Shape,
    ShapeRange,
    TensorSpec,
    accepted_range,
)
from tacticopt.core.records.timing import Layer, Overheads, Trace
from tacticopt.gpu.driver import (
    CallerStream,
    DeviceMemory,
    Driver,
    Event,
    Graph,
    Stream,
)
from tacticopt.gpu.pinned import pinned_array

_OVERHEAD_SAMPLES = 15
_OVERHEAD_MS = 300.0

# Event times are quantized, and the statistics take logarithms.
_RESOLUTION_MS = 1e-4
_QUEUE_DEPTH = 32


class TensorRTSession:
    def __init__(
        self,
        library: Library,
        driver: Driver,
        plan: EngineFiles,
        shared: LoadedEngine | None = None,
    ) -> None:
        self.driver = driver
        self._library = library
        self._plan = plan
        with driver.activate():
            self._loaded = shared or LoadedEngine(library, plan)
            self._loaded.hold(self)
            try:
                # A launch that streams weights cannot be captured.
                wants_graph = (
                    bool(plan.settings.get(CUDA_GRAPH)) and not self._loaded.streamed_bytes
                )
                self._contexts = StreamContexts(
                    library, driver, self._loaded, wants_graph, plan.buckets
                )
            except BaseException:
                self._loaded.release(self)
                raise
        # The context that the latest NumPy inputs went to.
        self._execution = self._contexts.first
        self._stream = self._contexts.stream
        self._stopwatch = Stopwatch(driver, self._stream)
        self._device_calls: DeviceCalls | None = None
        self._addresses: Addresses = ()
        self._graph: Graph | None = None
        self._packer = Packer(plan.packed_by, plan.buckets)
        self._placement, self._is_ready = UNPADDED, False

    @property
    def shares_weights(self) -> bool:
        """Before TensorRT 10 only one context of an engine may use an optimization profile."""
        return not (self._library.binds_profiles and self._declared()[1])

    def new_context(self) -> "TensorRTSession":
        shared = self._loaded if self.shares_weights else None
        return TensorRTSession(self._library, self.driver, self._plan, shared)

    def run_as_triton(self, is_batched: bool) -> None:
        self._contexts.run_as_triton(is_batched)

    def run(self, inputs: Arrays) -> Arrays:
        with self.driver.activate():
            self._stage(inputs)
            self._select_and_launch()
            self._download()
            self._stream.synchronize()
            margins = self._placement.outputs
            results = {
                buffer.name: inside(buffer.host, margins.get(buffer.name, ()))
                for buffer in self._execution.outputs
            }
            if not self._plan.outputs:
                return {name: array.copy() for name, array in results.items()}
            return {spec.name: results[spec.name].astype(spec.dtype) for spec in self._plan.outputs}

    def pinned(self, shape: Shape, dtype: str) -> Array:
        return pinned_array(self.driver, shape, dtype)

    def make_ready(self) -> None:
        if (buckets := self._plan.buckets) is None or self._is_ready:
            return
        specs, _ = self._declared()
        with self.driver.activate():
            # The largest first, since a buffer that grows takes the graphs with it.
            for point in sorted(buckets.ready, key=lambda p: -sum(map(math.prod, p.values()))):
                shapes = ((s, point.get(s.name) or accepted_range(s, {}).opt) for s in specs)
                blank = {spec.name: np.zeros(shape, spec.dtype) for spec, shape in shapes}
                for name, fill in buckets.fills.items():
                    blank[name][...] = fill
                self._stage(blank, spares_large=True)
                self._select_and_launch(plainly=True)
                self._execution.keep_as_bucket(self._addresses)
                if graph := self._execution.graph_for(self._addresses, self._stream.synchronize):
                    # A graph's first launch uploads it.
                    graph.launch()
                self._stream.synchronize()
            self._contexts.forget_values()
        self._is_ready = True

    def run_on_device(
        self,
        inputs: DeviceInputs,
        stream: CallerStream,
        allocate: Allocate,
        on_own_stream: bool = False,
    ) -> dict[str, Any]:
        with self.driver.activate():
            if self._device_calls is None:
                relay = self.driver.relay()
                self._device_calls = DeviceCalls(self._contexts, relay, self._plan, self._packer)
            return self._device_calls.run(inputs, stream, allocate, on_own_stream)

    def prepare(self, inputs: Arrays, plainly: bool = False) -> bool:
        with self.driver.activate():
            self._stage(inputs)
            self._select()
            if plainly:
                self._graph = None
            else:
                self._warm_and_capture()
        return self._graph is not None

    def time(self, launches: int) -> list[float]:
        return self.trace(launches).device_ms

    def trace(self, launches: int) -> Trace:
        with self.driver.activate():
            return self._stopwatch.trace(self._launch, launches, self._plan.flush_l2)

    def time_queued(self, launches: int) -> list[float]:
        with self.driver.activate():
            return self._stopwatch.time_queued(self._launch, launches)

    def replay(
        self, calls: Sequence[Arrays], plainly: bool = False, with_transfers: bool = False
    ) -> list[float]:
        if self._plan.buckets:
            with self.driver.activate():
                self._contexts.forget()
        if with_transfers:
            return [_wall_ms(partial(self.run, inputs)) for inputs in calls]
        samples = []
        with self.driver.activate():
            for inputs in calls:
                # No other engine has that work to do, so it is part of this one's time.
                packing_ms = (
                    _wall_ms(partial(self._packer.admit, inputs)) if self._packer.mask else 0
                )
                self._stage(inputs, spares_large=True)
                self._stream.synchronize()
                launch = partial(self._select_and_launch, plainly)
                (device_ms,) = self._stopwatch.trace(launch, 1, self._plan.flush_l2).device_ms
                samples.append(packing_ms + device_ms)
        return samples

    def overheads(self) -> Overheads:
        launches = max(3, min(_OVERHEAD_SAMPLES, int(_OVERHEAD_MS / self.time(1)[0])))
        with self.driver.activate():
            return Overheads(
                enqueue_ms=self._stopwatch.host_ms(self._launch, launches),
                wait_ms=self._stopwatch.trace(self._launch, launches).wait_ms,
                upload_ms=median(self._stopwatch.trace(self._upload, _OVERHEAD_SAMPLES).device_ms),
                download_ms=median(
                    self._stopwatch.trace(self._download, _OVERHEAD_SAMPLES).device_ms
                ),
            )

    def layers(self, launches: int) -> list[Layer]:
        library, execution = self._library, self._execution
        with self.driver.activate():
            execution.context.profiler = recorder = layer_recorder(library.trt)
            # Under a graph no layer waits for the host, which would count as that layer's time.
            if library.profiles_graphs:
                self._profile(launches, under_graph=True)
                execution.clear_error()
            if not recorder.times:
                self._profile(launches, under_graph=False)
            if not recorder.times:
                raise library.failure("reported no layer times")
            return describe_layers(library.trt, execution.engine, recorder.times)

    def interface(self) -> tuple[tuple[TensorSpec, ...], dict[str, ShapeRange]]:
        specs, ranges = self._declared()
        given = tuple(spec for spec in specs if spec.name not in (TEXTS, SPANS))
        return given, {spec.name: ranges[spec.name] for spec in given if spec.name in ranges}

    def _declared(self) -> tuple[tuple[TensorSpec, ...], dict[str, ShapeRange]]:
        engine = self._loaded.engine
        specs, ranges = [], {}
        for buffer in self._execution.inputs:
            name, own = buffer.name, buffer.engine_name
            dims = tuple(None if d < 0 else d for d in engine.get_tensor_shape(own))
            specs.append(TensorSpec(name, buffer.dtype.name, dims, holds_shape=buffer.on_host))
            if buffer.on_host or None in dims:
                ranges[name] = self._library.profile_range(engine, own, buffer.on_host)
        return tuple(specs), ranges

    def memory_bytes(self) -> int:
        return self._loaded.memory_bytes

    def save_cache(self) -> None:
        if self._loaded.runtime_cache is not None and self._plan.cache:
            self._plan.cache.write_bytes(self._loaded.runtime_cache.serialize())

    def close(self) -> None:
        with self.driver.activate():
            calls, self._device_calls = self._device_calls, None
            try:
                if calls:
                    calls.close()
            finally:
                self._stopwatch.close()
                self._contexts.close()
                self._loaded.release(self)

    def _profile(self, launches: int, under_graph: bool) -> None:
        execution = self._execution
        execution.drop_graphs()
        execution.wants_graph = under_graph
        execution.context.enqueue_emits_profile = not under_graph
        self._warm_and_capture()
        for _ in range(launches):
            self._launch()
            self._stream.synchronize()
            if under_graph:
                execution.context.report_to_profiler()

    def _stage(self, inputs: Arrays, spares_large: bool = False) -> None:
        """Where only times count, a large array of floats or pixels may keep an earlier call's."""
        if self._device_calls:
            self._device_calls.drain()
        inputs, placement = self._packer.admit(inputs)
        self._placement = placement
        self._execution = execution = self._contexts.context_for(inputs, placement)
        for buffer in execution.inputs:
            array, margins = inputs[buffer.name], placement.inputs.get(buffer.name, ())
            if spares_large and buffer.dtype.kind in "fu":
                shape = grown(array.shape, margins)
                if LARGE_BYTES <= math.prod(shape) * buffer.dtype.itemsize <= buffer.written:
                    buffer.resize(shape)
                    continue
            buffer.send(array, margins, self._stream)
        self._addresses = tuple([buffer.address for buffer in execution.inputs])

    def _select(self) -> None:
        shapes = tuple([buffer.shape for buffer in self._execution.inputs])
        self._execution.select(shapes, self._addresses, _no_wait)

    def _choose_launch(self) -> None:
        self._graph = self._execution.graph_for(self._addresses, _no_wait)

    def _select_and_launch(self, plainly: bool = False) -> None:
        self._select()
        self._graph = None if plainly else self._execution.graph_for(self._addresses, _no_wait)
        self._launch()

    def _warm_and_capture(self) -> None:
        self._choose_launch()
        self._launch()
        self._stream.synchronize()
        self._choose_launch()

    def _launch(self) -> None:
        if self._graph:
            self._graph.launch()
        else:
            self._execution.enqueue(self._addresses, self._stream.handle, _no_wait)

    def _upload(self) -> None:
        for buffer in self._execution.inputs:
            buffer.upload(self._stream)

    def _download(self) -> None:
        for buffer in self._execution.outputs:
            buffer.download(self._stream, self._placement.outputs.get(buffer.name, ()))


def _no_wait() -> None:
    """Every call on host arrays has ended before the next begins."""


def _wall_ms(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000


class Stopwatch:
    def __init__(self, driver: Driver, stream: Stream) -> None:
        self._driver = driver
        self._stream = stream
        self._events: list[Event] = []
        self._filler: DeviceMemory | None = None

    def trace(self, work: Callable[[], None], launches: int, flush_l2: bool = False) -> Trace:
        """Time each launch alone, so that another process's time slice spoils only one sample."""
        start, end = self._take_events(2)
        trace = Trace([], [], [])
        for _ in range(launches):
            if flush_l2:
                self._flush_l2()
            started = time.perf_counter()
            start.record()
            work()
            end.record()
            issued = time.perf_counter()
            end.synchronize()
            trace.wall_ms.append((time.perf_counter() - started) * 1000)
            trace.host_ms.append((issued - started) * 1000)
            trace.device_ms.append(max(end.ms_since(start), _RESOLUTION_MS))
        return trace

    def time_queued(self, work: Callable[[], None], launches: int) -> list[float]:
        samples: list[float] = []
        while len(samples) < launches:
            marks = self._take_events(min(_QUEUE_DEPTH, launches - len(samples)) + 1)
            # One launch ahead of the first mark, so that the queue is never empty when timed.
            for mark in marks:
                work()
                mark.record()
            marks[-1].synchronize()
            samples += [max(end.ms_since(start), _RESOLUTION_MS) for start, end in pairwise(marks)]
        return samples

    def host_ms(self, work: Callable[[], None], launches: int) -> float:
        """Return the median time for which enqueueing blocks the calling thread."""
        samples = []
        for _ in range(launches):
            started = time.perf_counter()
            work()
            samples.append((time.perf_counter() - started) * 1000)
            self._stream.synchronize()
        return median(samples)

    def close(self) -> None:
        while self._events:
            self._events.pop().close()
        if self._filler:
            self._filler.close()
            self._filler = None

    def _flush_l2(self) -> None:
        size = 2 * self._driver.device.l2_bytes
        self._filler = self._filler or self._driver.allocate(size)
        self._stream.fill(self._filler.address, size, 0)
        # Or the launch would be issued during the flush, and look faster than a warm launch.
        self._stream.synchronize()

    def _take_events(self, count: int) -> list[Event]:
        while len(self._events) < count:
            self._events.append(self._driver.event(self._stream))
        return self._events[:count]
