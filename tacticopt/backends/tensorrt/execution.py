"""A deserialized engine with its context and buffers: binding inputs, and launching on them.

Everything here is used inside `with driver.activate():`.
"""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from mmap import ACCESS_READ, mmap
from typing import Any

from tacticopt.backends.protocol import Plan
from tacticopt.backends.tensorrt.buffers import Buffer, output_allocator
from tacticopt.backends.tensorrt.library import Library
from tacticopt.core.errors import InputError
from tacticopt.core.knobs import CUDA_GRAPH
from tacticopt.core.tensors import Shape
from tacticopt.gpu.driver import Driver, Graph

# Where each input lies, in the engine's order.
Addresses = tuple[int, ...]

# A graph holds its inputs' addresses, and a caching allocator hands out the same few in turn.
_REMEMBERED_ADDRESSES = 16


class Execution:
    def __init__(self, library: Library, driver: Driver, plan: Plan) -> None:
        self._library = library
        self._driver = driver
        self._plan = plan
        self.wants_graph = bool(plan.settings.get(CUDA_GRAPH))
        self.inputs: list[Buffer] = []
        self.outputs: list[Buffer] = []
        self.engine: Any = None
        self.context: Any = None
        self.runtime_cache: Any = None
        self._runtime_config: Any = None
        self._can_capture = True
        # The inputs' shapes, and the values of those that hold shapes.
        self._bound: tuple[list[Shape], list[bytes]] | None = None
        self._addresses: Addresses = ()
        # The least recently used first. None stands for addresses that have come only once.
        self._graphs: dict[Addresses, Graph | None] = {}
        self._allocators: dict[str, Any] = {}
        self._resources = ExitStack()
        try:
            self._load()
        except BaseException:
            self.close()
            raise

    def is_bound(self, shapes: list[Shape]) -> bool:
        return self._bound == (shapes, self._held_shapes())

    def bind(self, shapes: list[Shape], addresses: Addresses) -> None:
        """Size the context and the outputs for inputs of these shapes."""
        library, context = self._library, self.context
        self._bound = None
        self.drop_graphs()
        for buffer, shape in zip(self.inputs, shapes, strict=True):
            is_open = -1 in tuple(self.engine.get_tensor_shape(buffer.name))
            if is_open and not context.set_input_shape(buffer.name, shape):
                raise library.failure(f"refuses the shape of {buffer.name!r}")
        self._point_at(addresses)
        for buffer in self.outputs:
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
                self._can_capture = False
        self._bound = (shapes, self._held_shapes())

    def is_due_for_capture(self, addresses: Addresses) -> bool:
        """Inputs must come twice to be captured: a capture costs many launches."""
        is_seen_once = addresses in self._graphs and self._graphs[addresses] is None
        return is_seen_once and self.wants_graph and self._can_capture

    def capture(self, addresses: Addresses) -> None:
        self._point_at(addresses)
        self._graphs[addresses] = self.stream.capture(lambda: self._enqueue(self.stream.handle))
        if self._graphs[addresses] is None:
            self._can_capture = False
            self.clear_error()

    def clear_error(self) -> None:
        """CUDA's last error lingers, and may fail the next enqueue as it is cleared."""
        self._enqueue(self.stream.handle)
        self.stream.synchronize()
        self._library.forget_complaints()

    def graph_for(self, addresses: Addresses) -> Graph | None:
        """The graph that was captured for these addresses, if any. Notes that they have come."""
        graphs = self._graphs
        graph = graphs[addresses] = graphs.pop(addresses, None)
        if len(graphs) > _REMEMBERED_ADDRESSES and (oldest := graphs.pop(next(iter(graphs)))):
            oldest.close()
        return graph

    def enqueue(self, addresses: Addresses, stream_handle: int) -> None:
        self._point_at(addresses)
        if not self._enqueue(stream_handle):
            # Whatever went wrong, the next call must not take this binding for a tried one.
            self._bound = None
            raise self._library.failure("could not run the engine")

    def drop_graphs(self) -> None:
        while self._graphs:
            if graph := self._graphs.popitem()[1]:
                graph.close()

    def close(self) -> None:
        self.drop_graphs()
        # In this order: each holds a bare pointer to the next.
        self.context = None
        self._runtime_config = None
        self.runtime_cache = None
        self.engine = None
        self._resources.close()

    def _held_shapes(self) -> list[bytes]:
        return [b.host.tobytes() for b in self._shape_inputs] if self._shape_inputs else []

    def _point_at(self, addresses: Addresses) -> None:
        if addresses != self._addresses:
            for buffer, address in zip(self.inputs, addresses, strict=True):
                self.context.set_tensor_address(buffer.name, address)
            self._addresses = addresses

    def _enqueue(self, stream_handle: int) -> bool:
        return bool(self.context.execute_async_v3(stream_handle))

    def _load(self) -> None:
        library, trt = self._library, self._library.trt
        logger = library.logger
        library.load_plugins(self._plan.plugins)
        library.forget_complaints()
        self.stream = self._resources.enter_context(closing(self._driver.stream()))
        self.engine = engine = self._deserialize(trt.Runtime(logger))
        if engine is None:
            raise library.failure(
                f"cannot load {self._plan.engine}",
                "An engine runs only on the TensorRT version, GPU and OS that built it.",
            )
        self.context = self._create_context()
        if self.context is None:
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
            (self.inputs if is_input else self.outputs).append(buffer)
        self._shape_inputs: Sequence[Buffer] = [each for each in self.inputs if each.on_host]

    def _deserialize(self, runtime: Any) -> Any:
        plan = self._plan
        if plan.engine.stat().st_size <= plan.offset:
            return None
        # Mapped, not read: a race loads the same large file dozens of times.
        with plan.engine.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
            return runtime.deserialize_cuda_engine(data[plan.offset :] if plan.offset else data)

    def _create_context(self) -> Any:
        engine, trt = self.engine, self._library.trt
        if not self._library.is_rtx:
            return engine.create_execution_context()
        # RTX compiles its kernels here, which takes seconds unless the cache has them.
        self._runtime_config = runtime_config = engine.create_runtime_config()
        self.runtime_cache = runtime_cache = runtime_config.create_runtime_cache()
        if self._plan.cache and self._plan.cache.exists():
            runtime_cache.deserialize(self._plan.cache.read_bytes())
        runtime_config.set_runtime_cache(runtime_cache)
        if strategy := self._plan.settings.get("specialization"):
            wanted = getattr(trt.DynamicShapesKernelSpecializationStrategy, str(strategy).upper())
            runtime_config.dynamic_shapes_kernel_specialization_strategy = wanted
            if runtime_config.dynamic_shapes_kernel_specialization_strategy != wanted:
                raise self._library.failure(f"did not take specialization = {strategy}")
        return engine.create_execution_context(runtime_config)
