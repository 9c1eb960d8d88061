"""An execution context for one optimization profile: its buffers, bindings and CUDA graphs.

Everything here is used inside `with driver.activate():`.
"""

import threading
from typing import Any

from tacticopt.backends.tensorrt.library import Library
from tacticopt.backends.tensorrt.run.buffers import Buffer, output_allocator
from tacticopt.core.records.echoes import ECHO_SUFFIX, ECHOED_PREFIX
from tacticopt.core.records.formats import FORMATS
from tacticopt.core.records.tensors import Shape
from tacticopt.gpu.driver import Driver, Graph, Stream

# The address of each input, in the engine's order.
Addresses = tuple[int, ...]
_Graphs = dict[Addresses, Graph | None]

# A CUDA graph fixes its inputs' addresses, and a caching allocator reuses the same few.
_REMEMBERED_ADDRESSES = 16
# TensorRT-RTX 1.4 can crash in a capture while another thread instantiates a graph, of any engine.
_capturing = threading.Lock()


class ExecutionContext:
    def __init__(
        self,
        library: Library,
        driver: Driver,
        stream: Stream,
        engine: Any,
        context: Any,
        wants_graph: bool,
    ) -> None:
        self._library = library
        self.stream = stream
        self.engine = engine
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
            is_open = -1 in tuple(self.engine.get_tensor_shape(buffer.engine_name))
            if is_open and not context.set_input_shape(buffer.engine_name, shape):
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
        return bool(self.context.execute_async_v3(stream_handle))

    def _buffer(self, driver: Driver, name: str) -> Buffer:
        library, trt, engine = self._library, self._library.trt, self.engine
        dtype = library.numpy_dtype(engine.get_tensor_dtype(name), name)
        layout = FORMATS.get(engine.get_tensor_format(name).name.lower())
        on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
        return Buffer(driver, name, dtype, on_host, layout)
