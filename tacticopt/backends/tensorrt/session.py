"""One load of a TensorRT engine: its context, buffers, stream and CUDA graph."""

from contextlib import ExitStack, closing
from mmap import ACCESS_READ, mmap
from statistics import median
from typing import Any

import numpy as np

from tacticopt.backends.protocol import Plan
from tacticopt.backends.tensorrt.buffers import Buffer, output_allocator
from tacticopt.backends.tensorrt.layers import describe_layers, layer_recorder
from tacticopt.backends.tensorrt.library import Library
from tacticopt.backends.tensorrt.stopwatch import Stopwatch
from tacticopt.core.arrays import convert
from tacticopt.core.errors import InputError
from tacticopt.core.knobs import CUDA_GRAPH
from tacticopt.core.tensors import Arrays, ShapeRange, TensorSpec
from tacticopt.core.timing import Layer, Overheads, Trace
from tacticopt.gpu.driver import Driver, Graph

_OVERHEAD_SAMPLES = 15
_OVERHEAD_MS = 300.0


class TensorRTSession:
    def __init__(self, library: Library, driver: Driver, plan: Plan) -> None:
        self._library = library
        self._driver = driver
        self._plan = plan
        self._may_capture = bool(plan.settings.get(CUDA_GRAPH))
        self._graph: Graph | None = None
        # The shapes that the context is bound to, and the values of inputs that hold shapes.
        self._bound: list[tuple[int, ...]] | None = None
        self._inputs: list[Buffer] = []
        self._outputs: list[Buffer] = []
        self._allocators: dict[str, Any] = {}
        self._engine: Any = None
        self._context: Any = None
        self._runtime_config: Any = None
        self._runtime_cache: Any = None
        self._resources = ExitStack()
        try:
            with driver.activate():
                self._load()
        except BaseException:
            self.close()
            raise

    def run(self, inputs: Arrays) -> Arrays:
        with self._driver.activate():
            # Shapes must come twice in a row to be captured: a capture costs many launches.
            if not self._bind(inputs):
                self._capture()
            self._upload()
            self._launch()
            self._download()
            self._stream.synchronize()
            results = {buffer.name: buffer.host for buffer in self._outputs}
            if not self._plan.outputs:
                return {name: array.copy() for name, array in results.items()}
            return {spec.name: results[spec.name].astype(spec.dtype) for spec in self._plan.outputs}

    def prepare(self, inputs: Arrays) -> bool:
        with self._driver.activate():
            self._bind(inputs)
            self._upload()
            self._launch()
            self._stream.synchronize()
            self._capture()
        return self._graph is not None

    def time(self, launches: int) -> list[float]:
        return self.trace(launches).device_ms

    def trace(self, launches: int) -> Trace:
        with self._driver.activate():
            return self._stopwatch.trace(self._launch, launches, self._plan.flush_l2)

    def time_queued(self, launches: int) -> list[float]:
        with self._driver.activate():
            return self._stopwatch.time_queued(self._launch, launches)

    def overheads(self) -> Overheads:
        launches = max(3, min(_OVERHEAD_SAMPLES, int(_OVERHEAD_MS / self.time(1)[0])))
        with self._driver.activate():
            return Overheads(
                enqueue_ms=self._stopwatch.host_ms(self._launch, launches),
                upload_ms=median(self._stopwatch.trace(self._upload, _OVERHEAD_SAMPLES).device_ms),
                download_ms=median(
                    self._stopwatch.trace(self._download, _OVERHEAD_SAMPLES).device_ms
                ),
            )

    def layers(self, launches: int) -> list[Layer]:
        context = self._context
        with self._driver.activate():
            self._drop_graph()
            context.profiler = recorder = layer_recorder(self._library.trt)
            context.enqueue_emits_profile = False
            self._launch()
            self._stream.synchronize()
            # Under a graph no layer waits for the host, which would count as that layer's time.
            self._may_capture = not self._allocators
            self._capture()
            for _ in range(launches):
                self._launch()
                self._stream.synchronize()
                context.report_to_profiler()
            if not recorder.times:
                raise self._library.failure("reported no layer times")
            return describe_layers(self._library.trt, self._engine, recorder.times)

    def interface(self) -> tuple[tuple[TensorSpec, ...], dict[str, ShapeRange]]:
        specs, ranges = [], {}
        for buffer in self._inputs:
            name = buffer.name
            dims = tuple(None if d < 0 else d for d in self._engine.get_tensor_shape(name))
            specs.append(TensorSpec(name, buffer.dtype.name, dims, holds_shape=buffer.on_host))
            if buffer.on_host or None in dims:
                ranges[name] = self._library.profile_range(self._engine, name, buffer.on_host)
        return tuple(specs), ranges

    def save_cache(self) -> None:
        if self._runtime_cache is not None and self._plan.cache:
            self._plan.cache.write_bytes(self._runtime_cache.serialize())

    def close(self) -> None:
        with self._driver.activate():
            self._drop_graph()
            # In this order: each holds a bare pointer to the next.
            self._context = None
            self._runtime_config = None
            self._runtime_cache = None
            self._engine = None
            self._resources.close()

    def _load(self) -> None:
        library, trt = self._library, self._library.trt
        logger = library.logger
        library.load_plugins(self._plan.plugins)
        library.forget_complaints()
        self._stream = self._resources.enter_context(closing(self._driver.stream()))
        self._stopwatch = self._resources.enter_context(
            closing(Stopwatch(self._driver, self._stream))
        )
        self._engine = engine = self._deserialize(trt.Runtime(logger))
        if engine is None:
            raise library.failure(
                f"cannot load {self._plan.engine}",
                "An engine runs only on the TensorRT version, GPU and OS that built it.",
            )
        self._context = self._create_context()
        if self._context is None:
            raise library.failure("cannot create an execution context", "Is the GPU's memory full?")
        for index in range(engine.num_io_tensors):
            name = engine.get_tensor_name(index)
            dtype = library.numpy_dtype(engine.get_tensor_dtype(name), name)
            if engine.get_tensor_vectorized_dim(name) != -1:
                raise InputError(
                    f"The engine's tensor {name!r} has a vectorized memory layout.",
                    "Build it with linear inputs and outputs, which is TensorRT's default.",
                )
            on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
            is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            buffer = Buffer(self._driver, name, dtype, on_host)
            self._resources.callback(buffer.close)
            (self._inputs if is_input else self._outputs).append(buffer)

    def _deserialize(self, runtime: Any) -> Any:
        plan = self._plan
        if plan.engine.stat().st_size <= plan.offset:
            return None
        # Mapped, not read: a race loads the same large file dozens of times.
        with plan.engine.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
            return runtime.deserialize_cuda_engine(data[plan.offset :] if plan.offset else data)

    def _create_context(self) -> Any:
        engine, trt = self._engine, self._library.trt
        if not self._library.is_rtx:
            return engine.create_execution_context()
        # RTX compiles its kernels here, which takes seconds unless the cache has them.
        self._runtime_config = runtime_config = engine.create_runtime_config()
        self._runtime_cache = runtime_cache = runtime_config.create_runtime_cache()
        if self._plan.cache and self._plan.cache.exists():
            runtime_cache.deserialize(self._plan.cache.read_bytes())
        runtime_config.set_runtime_cache(runtime_cache)
        if strategy := self._plan.settings.get("specialization"):
            wanted = getattr(trt.DynamicShapesKernelSpecializationStrategy, str(strategy).upper())
            runtime_config.dynamic_shapes_kernel_specialization_strategy = wanted
            if runtime_config.dynamic_shapes_kernel_specialization_strategy != wanted:
                raise self._library.failure(f"did not take specialization = {strategy}")
        return engine.create_execution_context(runtime_config)

    def _bind(self, inputs: Arrays) -> bool:
        """Copy the inputs to pinned memory, and say whether the context had to be bound anew."""
        arrays = [convert(b.name, inputs[b.name], b.dtype) for b in self._inputs]
        signature = [
            (*array.shape, *(array.ravel().tolist() if buffer.on_host else ()))
            for buffer, array in zip(self._inputs, arrays, strict=True)
        ]
        is_new = signature != self._bound
        if is_new:
            self._bound = None
            self._drop_graph()
        for buffer, array in zip(self._inputs, arrays, strict=True):
            buffer.resize(array.shape)
            np.copyto(buffer.host, array)
        if is_new:
            self._bind_context()
            self._bound = signature
        return is_new

    def _bind_context(self) -> None:
        library, context = self._library, self._context
        for buffer in self._inputs:
            is_open = -1 in tuple(self._engine.get_tensor_shape(buffer.name))
            if is_open and not context.set_input_shape(buffer.name, buffer.shape):
                raise library.failure(f"refuses the shape of {buffer.name!r}")
            context.set_tensor_address(buffer.name, buffer.address)
        for buffer in self._outputs:
            try:
                shape = tuple(context.get_tensor_shape(buffer.name))
            except ValueError as error:  # a rank of -1, which is how TensorRT says no
                raise library.failure("cannot run these input shapes together") from error
            if -1 not in shape:
                buffer.resize(shape)
                context.set_tensor_address(buffer.name, buffer.address)
            elif buffer.name not in self._allocators:
                self._allocators[buffer.name] = output_allocator(library.trt, buffer)
                context.set_output_allocator(buffer.name, self._allocators[buffer.name])
                # Sizing an output makes the host wait for the GPU, which no graph can hold.
                self._may_capture = False

    def _capture(self) -> None:
        if self._graph or not self._may_capture:
            return
        self._graph = self._stream.capture(self._enqueue)
        if self._graph is None:
            self._may_capture = False
            # The failed capture's error lingers, and may fail the next enqueue as it is cleared.
            self._enqueue()
            self._stream.synchronize()
            self._library.forget_complaints()

    def _drop_graph(self) -> None:
        if self._graph:
            self._graph.close()
            self._graph = None

    def _enqueue(self) -> bool:
        return bool(self._context.execute_async_v3(self._stream.handle))

    def _launch(self) -> None:
        if self._graph:
            self._graph.launch()
        elif not self._enqueue():
            # Whatever went wrong, the next call must not take this binding for a tried one.
            self._bound = None
            raise self._library.failure("could not run the engine")

    def _upload(self) -> None:
        for buffer in self._inputs:
            buffer.upload(self._stream)

    def _download(self) -> None:
        for buffer in self._outputs:
            buffer.download(self._stream)
