"""One load of a TensorRT engine, run on a stream of its own and timed with CUDA events."""

import time
from collections.abc import Callable
from itertools import pairwise
from statistics import median
from typing import Any

from tacticopt.backends.protocol import Allocate, DeviceInputs, EngineFiles
from tacticopt.backends.tensorrt.library import Library
from tacticopt.backends.tensorrt.run.context import Addresses, StreamContexts
from tacticopt.backends.tensorrt.run.device_calls import DeviceCalls
from tacticopt.backends.tensorrt.run.loaded import LoadedEngine
from tacticopt.backends.tensorrt.run.profiler import describe_layers, layer_recorder
from tacticopt.core.records.knobs import CUDA_GRAPH
from tacticopt.core.records.tensors import Array, Arrays, ShapeRange, TensorSpec
from tacticopt.core.records.timing import Layer, Overheads, Trace
from tacticopt.gpu.driver import (
    CallerStream,
    DeviceMemory,
    Driver,
    Event,
    Graph,
    PinnedMemory,
    Stream,
)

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
                self._contexts = StreamContexts(library, driver, self._loaded, wants_graph)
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
        # The pinned memory that callers fill, by the identity of its array.
        self._lent: dict[int, PinnedMemory] = {}

    @property
    def shares_weights(self) -> bool:
        """Before TensorRT 10 only one context of an engine may use an optimization profile."""
        return not (self._library.binds_profiles and self.interface()[1])

    def new_context(self) -> "TensorRTSession":
        shared = self._loaded if self.shares_weights else None
        return TensorRTSession(self._library, self.driver, self._plan, shared)

    def run_as_triton(self, is_batched: bool) -> None:
        self._contexts.run_as_triton(is_batched)

    def run(self, inputs: Arrays) -> Arrays:
        with self.driver.activate():
            self._stage(inputs)
            self._choose_launch()
            self._launch()
            self._download()
            self._stream.synchronize()
            results = {buffer.name: buffer.host for buffer in self._execution.outputs}
            if not self._plan.outputs:
                return {name: array.copy() for name, array in results.items()}
            return {spec.name: results[spec.name].astype(spec.dtype) for spec in self._plan.outputs}

    def pinned_bytes(self, size: int, replacing: Array | None = None) -> Array:
        with self.driver.activate():
            if replacing is not None:
                self._lent.pop(id(replacing)).close()
            memory = self.driver.pin(size)
        self._lent[id(memory.array)] = memory
        return memory.array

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
                self._device_calls = DeviceCalls(self._contexts, relay, self._plan.outputs)
            return self._device_calls.run(inputs, stream, allocate, on_own_stream)

    def prepare(self, inputs: Arrays, plainly: bool = False) -> bool:
        with self.driver.activate():
            self._stage(inputs)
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
                while self._lent:
                    self._lent.popitem()[1].close()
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

    def _stage(self, inputs: Arrays) -> None:
        if self._device_calls:
            self._device_calls.drain()
        self._execution = execution = self._contexts.context_for(inputs)
        for buffer in execution.inputs:
            buffer.stage(inputs[buffer.name], (memory.array for memory in self._lent.values()))
        shapes = [buffer.shape for buffer in execution.inputs]
        self._addresses = tuple(buffer.address for buffer in execution.inputs)
        if not execution.is_bound(shapes):
            execution.bind(shapes, self._addresses)
        self._upload()

    def _choose_launch(self) -> None:
        if self._execution.is_due_for_capture(self._addresses):
            self._execution.capture(self._addresses)
        self._graph = self._execution.graph_for(self._addresses)

    def _warm_and_capture(self) -> None:
        self._choose_launch()
        self._launch()
        self._stream.synchronize()
        self._choose_launch()

    def _launch(self) -> None:
        if self._graph:
            self._graph.launch()
        else:
            self._execution.enqueue(self._addresses, self._stream.handle)

    def _upload(self) -> None:
        for buffer in self._execution.inputs:
            buffer.upload(self._stream)

    def _download(self) -> None:
        for buffer in self._execution.outputs:
            buffer.download(self._stream)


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
