"""A stream's execution contexts, one for each optimization profile: buffers, bindings and graphs.

Everything here is used inside `with driver.activate():`.
"""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tacticopt.backends.tensorrt.library import Library
from tacticopt.backends.tensorrt.run.buffers import Buffer, output_allocator
from tacticopt.backends.tensorrt.run.loaded import LoadedEngine
from tacticopt.core.errors import BackendError
from tacticopt.core.records.buckets import Buckets, Placement, grown
from tacticopt.core.records.formats import ECHO_SUFFIX, ECHOED_PREFIX, FORMATS
from tacticopt.core.records.profiles import Profile, choose_profile, first_launch, tritons_profile
from tacticopt.core.records.tensors import Array, DeviceView, Shape
from tacticopt.gpu.driver import Driver, Graph, Stream

# The address of each input, in the engine's order.
Addresses = tuple[int, ...]
# The inputs' shapes, and the values of the shape tensors.
_Key = tuple[tuple[Shape, ...], tuple[bytes, ...]]
# Blocks until no earlier call still uses the context or its buffers.
Wait = Callable[[], None]

# A CUDA graph fixes its inputs' addresses, and a caching allocator reuses the same few.
_REMEMBERED_ADDRESSES = 16
# TensorRT-RTX 1.4 can crash in a capture while another thread instantiates a graph, of any engine.
_capturing = threading.Lock()

_REMEMBERED_SHAPES = 1024
# Besides the buckets. Each may hold a graph.
_KEPT_SHAPES = 128
# A graph keeps the fallback kernels of a lazy specialization, whose end TensorRT does not tell. So
# a shape that stays is captured again after these many seconds. The clock is read on few calls.
_RENEWALS_S = (5.0, 60.0)
_CALLS_BETWEEN_LOOKS = 256


@dataclass
class _Shaped:
    """What is known of one set of input shapes."""

    key: _Key
    # None for an output whose shape depends on the data.
    outputs: list[Shape | None]
    # Least recently used first. None marks addresses that were seen only once.
    graphs: dict[Addresses, Graph | None] = field(default_factory=dict)
    # A bucket is never forgotten.
    is_bucket: bool = False
    # When its graphs are to be captured again, and the calls so far, while any such time is left.
    renewals: list[float] = field(default_factory=list)
    calls: int = 0

    def drop_graphs(self) -> None:
        while self.graphs:
            if graph := self.graphs.popitem()[1]:
                graph.close()


class ExecutionContext:
    """A graph is launched without TensorRT, which is told of shapes only when it must run."""

    def __init__(
        self,
        library: Library,
        driver: Driver,
        stream: Stream,
        loaded: LoadedEngine,
        context: Any,
        wants_graph: bool,
        profile: int,
    ) -> None:
        self._library = library
        self._profile = profile
        self._specializes_lazily = loaded.specializes_lazily
        self.stream = stream
        self.engine = engine = loaded.engine
        self._enqueuing = loaded.enqueuing
        self.context = context
        self.wants_graph = wants_graph
        # Whether a shape's graphs outlive a change of shape. TensorRT promises nothing for them, so
        # a search checks each bucket's.
        self.keeps_graphs = False
        # Those of its profile.
        self.ranges: Profile = {}
        self.inputs: list[Buffer] = []
        self.outputs: list[Buffer] = []
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            is_input = engine.get_tensor_mode(name) == library.trt.TensorIOMode.INPUT
            (self.inputs if is_input else self.outputs).append(self._buffer(driver, name))
        self._in_place = self._find_aliases()
        echoed = {ECHOED_PREFIX + buffer.name: buffer.name for buffer in self.outputs}
        echoed |= {buffer.name + ECHO_SUFFIX: buffer.name for buffer in self.inputs}
        for buffer in (*self.inputs, *self.outputs):
            buffer.name = echoed.get(buffer.name, buffer.name)
        self._shape_inputs = [each for each in self.inputs if each.on_host]
        self._can_capture = True
        # Least recently used first.
        self._known: dict[_Key, _Shaped] = {}
        self._shaped = _Shaped(((), ()), [])
        # The shapes that TensorRT's context has, and whether it has run on them.
        self._bound: _Key | None = None
        self._has_run = False
        self._addresses: Addresses = ()
        self._allocators: dict[str, Any] = {}

    @property
    def changes_shape(self) -> bool:
        return any(each.min != each.max for each in self.ranges.values())

    def prime(self) -> None:
        """Make the first launch on zeros, since a caller's may spoil the later ones."""
        extents = first_launch(self.ranges)
        for buffer in self.inputs:
            shape = tuple(self.engine.get_tensor_shape(buffer.engine_name))
            extent = extents.get(buffer.name, shape)
            blank = np.reshape(extent, shape) if buffer.on_host else np.zeros(extent, bool)
            buffer.send(blank.astype(buffer.dtype), (), self.stream)
        addresses, wait = tuple(buffer.address for buffer in self.inputs), self.stream.synchronize
        # If the engine cannot run, the caller's own launch says why.
        with suppress(BackendError):
            self.select(tuple(buffer.shape for buffer in self.inputs), addresses, wait)
            self.enqueue(addresses, self.stream.handle, wait)
        wait()
        self.forget()
        for buffer in self.inputs:
            buffer.close()

    def select(self, shapes: tuple[Shape, ...], addresses: Addresses, wait: Wait) -> None:
        """Size the outputs for inputs of these shapes."""
        held = tuple(b.host.tobytes() for b in self._shape_inputs) if self._shape_inputs else ()
        key, known = (shapes, held), self._known
        if key == self._shaped.key and key in known:
            return
        if shaped := known.pop(key, None):
            for buffer, shape in zip(self.outputs, shaped.outputs, strict=True):
                if shape is not None:
                    buffer.resize(shape)
        else:
            wait()
            self.forget(keeping=_KEPT_SHAPES if self.keeps_graphs else 0)
            self._shaped = _Shaped(((), ()), [])
            shaped = _Shaped(key, self._bind(key, addresses))
            if self._specializes_lazily and self.wants_graph and self.changes_shape:
                shaped.renewals = [time.monotonic() + seconds for seconds in _RENEWALS_S]
        self._shaped = known[key] = shaped

    def graph_for(self, addresses: Addresses, wait: Wait) -> Graph | None:
        """A capture costs as much as many launches, so it waits for the addresses' second call."""
        if self._shaped.renewals:
            self._renew_if_due(wait)
        graphs = self._shaped.graphs
        is_seen = addresses in graphs
        graph = graphs.pop(addresses, None)
        if graph is None and is_seen:
            graph = self._capture(addresses, wait)
        graphs[addresses] = graph
        if len(graphs) > _REMEMBERED_ADDRESSES and (oldest := graphs.pop(next(iter(graphs)))):
            wait()
            oldest.close()
        return graph

    def keep_as_bucket(self, addresses: Addresses) -> None:
        """Capture the selected shapes now, and never forget them."""
        shaped = self._shaped
        shaped.is_bucket = True
        if not shaped.graphs.get(addresses):
            shaped.graphs[addresses] = self._capture(addresses, self.stream.synchronize)

    def enqueue(self, addresses: Addresses, stream_handle: int, wait: Wait) -> None:
        if self._bound != self._shaped.key:
            wait()
            self._bind(self._shaped.key, addresses)
        self._point_at(addresses)
        if not self._enqueue(stream_handle):
            # Whatever went wrong, the next call must bind again and not trust this binding.
            self._bound = None
            raise self._library.failure("could not run the engine")
        self._has_run = True

    def clear_error(self) -> None:
        """Clear CUDA's lingering last error with a spare enqueue, which that error may fail."""
        self._enqueue(self.stream.handle)
        self.stream.synchronize()
        self._library.forget_complaints()

    def forget(self, keeping: int = 0) -> None:
        """Forget the shapes that are no buckets, but for the latest few."""
        passing = [key for key, shaped in self._known.items() if not shaped.is_bucket]
        for key in passing[: max(0, len(passing) - keeping)]:
            self._known.pop(key).drop_graphs()

    def drop_graphs(self) -> None:
        for shaped in self._known.values():
            shaped.drop_graphs()

    def close(self) -> None:
        self.drop_graphs()
        self.context = self.engine = None
        for buffer in (*self.inputs, *self.outputs):
            buffer.close()

    def _bind(self, key: _Key, addresses: Addresses) -> list[Shape | None]:
        """Give TensorRT the inputs' shapes, and return the outputs'."""
        library, context = self._library, self.context
        self._bound, self._has_run = None, False
        for buffer, shape in zip(self.inputs, key[0], strict=True):
            is_dynamic = -1 in tuple(self.engine.get_tensor_shape(buffer.engine_name))
            if is_dynamic and not context.set_input_shape(buffer.engine_name, shape):
                raise library.failure(f"refuses the shape of {buffer.name!r}")
        self._point_at(addresses)
        outputs = list(map(self._bind_output, self.outputs))
        self._bound = key
        return outputs

    def _bind_output(self, buffer: Buffer) -> Shape | None:
        library, context = self._library, self.context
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
            return shape
        if buffer.engine_name not in self._allocators:
            self._allocators[buffer.engine_name] = output_allocator(library.trt, buffer)
            context.set_output_allocator(buffer.engine_name, self._allocators[buffer.engine_name])
            # Sizing an output synchronizes with the host, which a CUDA graph cannot capture.
            self._can_capture = False
        return None

    def _capture(self, addresses: Addresses, wait: Wait) -> Graph | None:
        if not (self.wants_graph and self._can_capture):
            return None
        wait()
        # The first enqueue after a change of shapes does work on the host that cannot be captured.
        if self._bound != self._shaped.key or not self._has_run:
            self.enqueue(addresses, self.stream.handle, wait)
            self.stream.synchronize()
        self._point_at(addresses)
        # RTX 1.4's kernels may start early, and then race on rare calls where shapes change.
        in_order = self.keeps_graphs and self._library.is_rtx
        with _capturing:
            graph = self.stream.capture(lambda: self._enqueue(self.stream.handle), in_order)
        if graph is None:
            self._can_capture = False
            self.clear_error()
        return graph

    def _renew_if_due(self, wait: Wait) -> None:
        shaped = self._shaped
        shaped.calls += 1
        if shaped.calls % _CALLS_BETWEEN_LOOKS or (now := time.monotonic()) < shaped.renewals[0]:
            return
        shaped.renewals = [moment for moment in shaped.renewals if moment > now]
        wait()
        seen = list(shaped.graphs)
        shaped.drop_graphs()
        shaped.graphs = dict.fromkeys(seen)
        # TensorRT takes up the new kernels in a plain launch.
        self._has_run = False

    def _find_aliases(self) -> list[Buffer]:
        """The outputs that must have an input's address."""
        inputs = {buffer.name: buffer for buffer in self.inputs}
        if aliased_input := getattr(self.engine, "get_aliased_input_tensor", None):
            for buffer in self.outputs:
                if source := inputs.get(aliased_input(buffer.name)):
                    buffer.aliased, source.is_overwritten = source, True
        return [buffer for buffer in self.outputs if buffer.aliased]

    def _point_at(self, addresses: Addresses) -> None:
        if addresses != self._addresses:
            for buffer, address in zip(self.inputs, addresses, strict=True):
                self.context.set_tensor_address(buffer.engine_name, address)
            for buffer in self._in_place:
                self.context.set_tensor_address(buffer.engine_name, buffer.address)
            self._addresses = addresses

    def _enqueue(self, stream_handle: int) -> bool:
        with self._enqueuing:
            return bool(self.context.execute_async_v3(stream_handle))

    def _buffer(self, driver: Driver, name: str) -> Buffer:
        library, trt, engine = self._library, self._library.trt, self.engine
        dtype = library.numpy_dtype(engine.get_tensor_dtype(name), name)
        # Without an index it is that of profile 0, and TensorRT 8.5 takes none.
        index = [self._profile] if self._profile and not library.binds_profiles else []
        layout = FORMATS.get(engine.get_tensor_format(name, *index).name.lower())
        on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
        return Buffer(driver, name, dtype, on_host, layout)


# One stream's execution contexts: one for each optimization profile that has been needed. Several
# streams may share an engine, and then run concurrently.


class StreamContexts:
    def __init__(
        self,
        library: Library,
        driver: Driver,
        loaded: LoadedEngine,
        wants_graph: bool,
        buckets: Buckets | None,
    ) -> None:
        self._library = library
        self._driver = driver
        self._loaded = loaded
        self._wants_graph = wants_graph
        # A context for each profile, since switching one context's profile costs many launches.
        self._contexts: dict[int, ExecutionContext] = {}
        self._choices: dict[tuple[Shape, ...], int] = {}
        self._choose: Callable[[list[Profile], dict[str, Shape]], int] = choose_profile
        self._keeps_graphs = buckets is not None
        self._fills = buckets.fills if buckets else {}
        self.stream = driver.stream()
        try:
            self.first = self._start(0)
            self._holding_shapes = {buffer.name for buffer in self.first.inputs if buffer.on_host}
            count = max(1, loaded.engine.num_optimization_profiles)
            self._profiles = [self._read_profile(self.first, index) for index in range(count)]
        except BaseException:
            self.close()
            raise

    def context_for(
        self, inputs: Mapping[str, DeviceView | Array], placement: Placement
    ) -> ExecutionContext:
        if len(self._profiles) == 1:
            return self.first
        shapes = tuple(
            grown(self._extent(name, inputs[name]), placement.inputs.get(name, ()))
            for name in self._profiles[0]
        )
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

    def forget(self) -> None:
        for execution in self._contexts.values():
            execution.forget()

    def forget_values(self) -> None:
        """No engine may be timed on what its inputs now hold: zeros draw less power."""
        for execution in self._contexts.values():
            for buffer in execution.inputs:
                buffer.written = 0

    def close(self) -> None:
        while self._contexts:
            self._contexts.popitem()[1].close()
        self.stream.close()

    def _extent(self, name: str, given: DeviceView | Array) -> Shape:
        if name not in self._holding_shapes:
            return tuple(given.shape)
        # Reading device values would synchronize, and profile 0 accepts every value.
        return () if isinstance(given, DeviceView) else tuple(given.ravel().tolist())

    def _read_profile(self, execution: ExecutionContext, index: int) -> Profile:
        engine, range_of = self._loaded.engine, self._library.profile_range
        return {
            buffer.name: range_of(engine, buffer.engine_name, buffer.on_host, index)
            for buffer in execution.inputs
            if buffer.on_host or -1 in tuple(engine.get_tensor_shape(buffer.engine_name))
        }

    def _start(self, index: int) -> ExecutionContext:
        library, native = self._library, self._loaded.create_context()
        if index:
            is_set = False
            # The bindings raise where the library returns false.
            with suppress(RuntimeError):
                is_set = native.set_optimization_profile_async(index, self.stream.handle)
            if not is_set:
                raise library.failure(f"cannot use optimization profile {index}")
            self.stream.synchronize()
        execution = self._contexts[index] = ExecutionContext(
            library, self._driver, self.stream, self._loaded, native, self._wants_graph, index
        )
        execution.keeps_graphs = self._keeps_graphs
        execution.ranges = self._read_profile(execution, index)
        for buffer in execution.inputs:
            buffer.fill = self._fills.get(buffer.name, 0)
        if library.is_rtx and execution.changes_shape:
            execution.prime()
        return execution
