"""A stream's execution contexts, one for each optimization profile: buffers, bindings and graphs.

Everything here is used inside `with driver.activate():`.
"""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tacticopt.backends.tensorrt.library import Library
from tacticopt.backends.tensorrt.run.buffers import Buffer, output_allocator
from tacticopt.backends.tensorrt.run.loaded import LoadedEngine
from tacticopt.core.records.formats import ECHO_SUFFIX, ECHOED_PREFIX, FORMATS
from tacticopt.core.records.profiles import Profile, choose_profile, tritons_profile
from tacticopt.core.records.tensors import Array, DeviceView, Shape
from tacticopt.gpu.driver import Driver, Graph, Stream

# The address of each input, in the engine's order.
Addresses = tuple[int, ...]
_Graphs = dict[Addresses, Graph | None]

# A CUDA graph fixes its inputs' addresses, and a caching allocator reuses the same few.
_REMEMBERED_ADDRESSES = 16
# TensorRT-RTX 1.4 can crash in a capture while another thread instantiates a graph, of any engine.
_capturing = threading.Lock()

_REMEMBERED_SHAPES = 1024


class ExecutionContext:
    def __init__(
        self,
        library: Library,
        driver: Driver,
        stream: Stream,
        loaded: LoadedEngine,
        context: Any,
        wants_graph: bool,
    ) -> None:
        self._library = library
        self.stream = stream
        self.engine = engine = loaded.engine
        self._enqueuing = loaded.enqueuing
        self.context = context
        self.wants_graph = wants_graph
        # Whether a shape's graphs outlive a change of shape. Triton's do. TensorRT promises nothing
        # for a graph whose context has changed, so an application's results never rely on this.
        self.keeps_graphs = False
        self.inputs: list[Buffer] = []
        self.outputs: list[Buffer] = []
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            is_input = engine.get_tensor_mode(name) == library.trt.TensorIOMode.INPUT
            (self.inputs if is_input else self.outputs).append(self._buffer(driver, name))
        echoed = {ECHOED_PREFIX + buffer.name: buffer.name for buffer in self.outputs}
        echoed |= {buffer.name + ECHO_SUFFIX: buffer.name for buffer in self.inputs}
        for buffer in (*self.inputs, *self.outputs):
            buffer.name = echoed.get(buffer.name, buffer.name)
        self._shape_inputs = [each for each in self.inputs if each.on_host]
        self._can_capture = True
        # The inputs' shapes, and the values of the shape tensors.
        self._bound: tuple[list[Shape], list[bytes]] | None = None
        self._addresses: Addresses = ()
        # Least recently used first. None marks addresses that were seen only once.
        self._graphs: _Graphs = {}
        self._kept: dict[tuple[Shape, ...], _Graphs] = {}
        self._allocators: dict[str, Any] = {}

    def is_bound(self, shapes: list[Shape]) -> bool:
        return self._bound == (shapes, self._held_shapes())

    def bind(self, shapes: list[Shape], addresses: Addresses) -> None:
        """Size the context and the outputs for inputs of these shapes."""
        library, context = self._library, self.context
        if self.keeps_graphs and self._bound and not self._shape_inputs:
            self._kept[tuple(self._bound[0])] = self._graphs
            self._graphs = self._kept.pop(tuple(shapes), {})
        else:
            self.drop_graphs()
        self._bound = None
        for buffer, shape in zip(self.inputs, shapes, strict=True):
            is_dynamic = -1 in tuple(self.engine.get_tensor_shape(buffer.engine_name))
            if is_dynamic and not context.set_input_shape(buffer.engine_name, shape):
                raise library.failure(f"refuses the shape of {buffer.name!r}")
        self._point_at(addresses)
        for buffer in self.outputs:
            try:
                shape = tuple(context.get_tensor_shape(buffer.engine_name))
            except ValueError as error:  # a rank of -1, which is how TensorRT refuses
                raise library.failure("cannot run these input shapes together") from error
            if -1 not in shape:
                capacity = buffer.capacity
                buffer.resize(shape)
                if buffer.capacity != capacity:
                    self.drop_graphs()
                context.set_tensor_address(buffer.engine_name, buffer.address)
            elif buffer.engine_name not in self._allocators:
                self._allocators[buffer.engine_name] = output_allocator(library.trt, buffer)
                context.set_output_allocator(
                    buffer.engine_name, self._allocators[buffer.engine_name]
                )
                # Sizing an output synchronizes with the host, which a CUDA graph cannot capture.
                self._can_capture = False
        self._bound = (shapes, self._held_shapes())

    def is_due_for_capture(self, addresses: Addresses) -> bool:
        """Capture only addresses seen before, since a capture costs as much as many launches."""
        is_seen_once = addresses in self._graphs and self._graphs[addresses] is None
        return is_seen_once and self.wants_graph and self._can_capture

    def capture(self, addresses: Addresses) -> None:
        self._point_at(addresses)
        with _capturing:
            graph = self.stream.capture(lambda: self._enqueue(self.stream.handle))
        self._graphs[addresses] = graph
        if graph is None:
            self._can_capture = False
            self.clear_error()

    def clear_error(self) -> None:
        """Clear CUDA's lingering last error with a spare enqueue, which that error may fail."""
        self._enqueue(self.stream.handle)
        self.stream.synchronize()
        self._library.forget_complaints()

    def graph_for(self, addresses: Addresses) -> Graph | None:
        """Return the CUDA graph for these addresses, if any, and mark the addresses as seen."""
        graphs = self._graphs
        graph = graphs[addresses] = graphs.pop(addresses, None)
        if len(graphs) > _REMEMBERED_ADDRESSES and (oldest := graphs.pop(next(iter(graphs)))):
            oldest.close()
        return graph

    def enqueue(self, addresses: Addresses, stream_handle: int) -> None:
        self._point_at(addresses)
        if not self._enqueue(stream_handle):
            # Whatever went wrong, the next call must bind again and not trust this binding.
            self._bound = None
            raise self._library.failure("could not run the engine")

    def drop_graphs(self) -> None:
        for graphs in (self._graphs, *self._kept.values()):
            while graphs:
                if graph := graphs.popitem()[1]:
                    graph.close()
        self._kept.clear()

    def close(self) -> None:
        self.drop_graphs()
        self.context = self.engine = None
        for buffer in (*self.inputs, *self.outputs):
            buffer.close()

    def _held_shapes(self) -> list[bytes]:
        return [b.host.tobytes() for b in self._shape_inputs] if self._shape_inputs else []

    def _point_at(self, addresses: Addresses) -> None:
        if addresses != self._addresses:
            for buffer, address in zip(self.inputs, addresses, strict=True):
                self.context.set_tensor_address(buffer.engine_name, address)
            self._addresses = addresses

    def _enqueue(self, stream_handle: int) -> bool:
        with self._enqueuing:
            return bool(self.context.execute_async_v3(stream_handle))

    def _buffer(self, driver: Driver, name: str) -> Buffer:
        library, trt, engine = self._library, self._library.trt, self.engine
        dtype = library.numpy_dtype(engine.get_tensor_dtype(name), name)
        layout = FORMATS.get(engine.get_tensor_format(name).name.lower())
        on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
        return Buffer(driver, name, dtype, on_host, layout)


# One stream's execution contexts: one for each optimization profile that has been needed. Several
# streams may share an engine, and then run concurrently.


class StreamContexts:
    def __init__(
        self, library: Library, driver: Driver, loaded: LoadedEngine, wants_graph: bool
    ) -> None:
        self._library = library
        self._driver = driver
        self._loaded = loaded
        self._wants_graph = wants_graph
        # A context for each profile, since switching one context's profile costs many launches.
        self._contexts: dict[int, ExecutionContext] = {}
        self._choices: dict[tuple[Shape, ...], int] = {}
        self._choose: Callable[[list[Profile], dict[str, Shape]], int] = choose_profile
        self._keeps_graphs = False
        self.stream = driver.stream()
        try:
            self.first = self._start(0)
            self._holding_shapes = {buffer.name for buffer in self.first.inputs if buffer.on_host}
            self._profiles = self._read_profiles()
        except BaseException:
            self.close()
            raise

    def context_for(self, inputs: Mapping[str, DeviceView | Array]) -> ExecutionContext:
        if len(self._profiles) == 1:
            return self.first
        shapes = tuple(self._extent(name, inputs[name]) for name in self._profiles[0])
        if (index := self._choices.get(shapes)) is None:
            if len(self._choices) > _REMEMBERED_SHAPES:
                self._choices.clear()
            named = dict(zip(self._profiles[0], shapes, strict=True))
            index = self._choices[shapes] = self._choose(self._profiles, named)
        return self._contexts.get(index) or self._start(index)

    def run_as_triton(self, is_batched: bool) -> None:
        if not self._holding_shapes:
            self._choose = partial(tritons_profile, is_batched=is_batched)
            self._choices.clear()
        self._keeps_graphs = True
        for execution in self._contexts.values():
            execution.keeps_graphs = True

    def close(self) -> None:
        while self._contexts:
            self._contexts.popitem()[1].close()
        self.stream.close()

    def _extent(self, name: str, given: DeviceView | Array) -> Shape:
        if name not in self._holding_shapes:
            return tuple(given.shape)
        # Reading device values would synchronize, and profile 0 accepts every value.
        return () if isinstance(given, DeviceView) else tuple(given.ravel().tolist())

    def _read_profiles(self) -> list[Profile]:
        engine, range_of = self._loaded.engine, self._library.profile_range
        if (count := engine.num_optimization_profiles) <= 1:
            return [{}]
        ranged = [
            b for b in self.first.inputs if b.on_host or len(engine.get_tensor_shape(b.engine_name))
        ]
        return [
            {b.name: range_of(engine, b.engine_name, b.on_host, index) for b in ranged}
            for index in range(count)
        ]

    def _start(self, index: int) -> ExecutionContext:
        library, native = self._library, self._loaded.create_context()
        if index:
            if not native.set_optimization_profile_async(index, self.stream.handle):
                raise library.failure(f"cannot use optimization profile {index}")
            self.stream.synchronize()
        self._contexts[index] = ExecutionContext(
            library, self._driver, self.stream, self._loaded, native, self._wants_graph
        )
        self._contexts[index].keeps_graphs = self._keeps_graphs
        return self._contexts[index]
