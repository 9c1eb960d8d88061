"""A deserialized engine, with an execution for each optimization profile that has been needed.

Everything here is used inside `with driver.activate():`.
"""

from collections.abc import Mapping
from mmap import ACCESS_READ, mmap
from typing import Any

from tacticopt.backends.protocol import Plan
from tacticopt.backends.tensorrt.context import ExecutionContext
from tacticopt.backends.tensorrt.library import Library
from tacticopt.core.knobs import CUDA_GRAPH
from tacticopt.core.profiles import Profile, choose_profile
from tacticopt.core.tensors import Array, DeviceView, Shape
from tacticopt.gpu.driver import Driver

_REMEMBERED_SHAPES = 1024


class LoadedEngine:
    def __init__(self, library: Library, driver: Driver, plan: Plan) -> None:
        self._library = library
        self._driver = driver
        self._plan = plan
        self.engine: Any = None
        self.runtime_cache: Any = None
        self._runtime_config: Any = None
        # A context of its own for each, since switching one's profile costs many launches.
        self._contexts: dict[int, ExecutionContext] = {}
        self._choices: dict[tuple[Shape, ...], int] = {}
        self.stream = driver.stream()
        try:
            self._load()
        except BaseException:
            self.close()
            raise

    @property
    def memory_bytes(self) -> int:
        """The weights, and the working memory of a context for every profile."""
        contexts = len(self._profiles) * self._library.context_bytes(self.engine)
        return self._plan.engine.stat().st_size - self._plan.offset + contexts

    def context_for(self, inputs: Mapping[str, DeviceView | Array]) -> ExecutionContext:
        if len(self._profiles) == 1:
            return self.first
        shapes = tuple(self._extent(name, inputs[name]) for name in self._profiles[0])
        if (index := self._choices.get(shapes)) is None:
            if len(self._choices) > _REMEMBERED_SHAPES:
                self._choices.clear()
            named = dict(zip(self._profiles[0], shapes, strict=True))
            index = self._choices[shapes] = choose_profile(self._profiles, named)
        return self._contexts.get(index) or self._start(index)

    def close(self) -> None:
        # In this order: each holds a bare pointer to the next.
        while self._contexts:
            self._contexts.popitem()[1].close()
        self._runtime_config = None
        self.runtime_cache = None
        self.engine = None
        self.stream.close()

    def _extent(self, name: str, given: DeviceView | Array) -> Shape:
        if name not in self._holding_shapes:
            return tuple(given.shape)
        # Values on the device would have to be waited for, and the first profile takes any.
        return () if isinstance(given, DeviceView) else tuple(given.ravel().tolist())

    def _load(self) -> None:
        library = self._library
        logger = library.logger
        library.load_plugins(self._plan.plugins)
        library.forget_complaints()
        self.engine = engine = self._deserialize(library.trt.Runtime(logger))
        if engine is None:
            raise library.failure(
                f"cannot load {self._plan.engine}",
                "An engine runs only on the TensorRT version, GPU and OS that built it.",
            )
        if library.is_rtx:
            self._configure_rtx()
        self.first = self._start(0)
        inputs = self.first.inputs
        self._holding_shapes = {buffer.name for buffer in inputs if buffer.on_host}
        ranged = [b for b in inputs if b.on_host or len(engine.get_tensor_shape(b.name))]
        self._profiles: list[Profile] = [{}]
        if (count := engine.num_optimization_profiles) > 1:
            self._profiles = [
                {b.name: library.profile_range(engine, b.name, b.on_host, index) for b in ranged}
                for index in range(count)
            ]

    def _deserialize(self, runtime: Any) -> Any:
        plan = self._plan
        if plan.engine.stat().st_size <= plan.offset:
            return None
        # Mapped, not read: a race loads the same large file dozens of times.
        with plan.engine.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
            return runtime.deserialize_cuda_engine(data[plan.offset :] if plan.offset else data)

    def _configure_rtx(self) -> None:
        """RTX compiles kernels for each context, which takes seconds unless a cache has them."""
        engine, trt = self.engine, self._library.trt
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

    def _start(self, index: int) -> ExecutionContext:
        library, engine = self._library, self.engine
        context = engine.create_execution_context(*filter(None, [self._runtime_config]))
        if context is None:
            raise library.failure("cannot create an execution context", "Is the GPU's memory full?")
        if index:
            if not context.set_optimization_profile_async(index, self.stream.handle):
                raise library.failure(f"cannot use optimization profile {index}")
            self.stream.synchronize()
        wants_graph = bool(self._plan.settings.get(CUDA_GRAPH))
        execution = ExecutionContext(
            library, self._driver, self.stream, engine, context, wants_graph
        )
        self._contexts[index] = execution
        return execution
