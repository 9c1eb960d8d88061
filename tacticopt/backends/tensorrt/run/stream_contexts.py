"""One stream's execution contexts: one for each optimization profile that has been needed.

Several streams may share an engine, and then run concurrently. Everything here is used inside
`with driver.activate():`.
"""

from collections.abc import Callable, Mapping
from functools import partial

from tacticopt.backends.tensorrt.library import Library
from tacticopt.backends.tensorrt.run.context import ExecutionContext
from tacticopt.backends.tensorrt.run.loaded import LoadedEngine
from tacticopt.core.records.profiles import Profile, choose_profile, tritons_profile
from tacticopt.core.records.tensors import Array, DeviceView, Shape
from tacticopt.gpu.driver import Driver

_REMEMBERED_SHAPES = 1024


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
            library, self._driver, self.stream, self._loaded.engine, native, self._wants_graph
        )
        self._contexts[index].keeps_graphs = self._keeps_graphs
        return self._contexts[index]
