"""A deserialized engine: the weights that its contexts share, and refitting it with a graph's.

Everything here is used inside `with driver.activate():`.
"""

import threading
from contextlib import AbstractContextManager, nullcontext
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any

from numpy.lib.stride_tricks import as_strided

from tacticopt.backends.protocol import EngineFiles
from tacticopt.backends.tensorrt.library import Library
from tacticopt.core.records.request import WEIGHTS_DATA_FILE, WEIGHTS_GRAPH_FILE
from tacticopt.core.records.tensors import Array
from tacticopt.core.text import parse_percentage, parse_size

# For each type of layer with weights: its class, and the attribute that holds each role's weights.
_LAYERS = {
    "CONSTANT": ("IConstantLayer", {"CONSTANT": "weights"}),
    "CONVOLUTION": ("IConvolutionLayer", {"KERNEL": "kernel", "BIAS": "bias"}),
    "DECONVOLUTION": ("IDeconvolutionLayer", {"KERNEL": "kernel", "BIAS": "bias"}),
    "FULLY_CONNECTED": ("IFullyConnectedLayer", {"KERNEL": "kernel", "BIAS": "bias"}),
    "SCALE": ("IScaleLayer", {"SCALE": "scale", "SHIFT": "shift"}),
}
_ASK_THE_LOG = "For the reason, run the command again with --verbose, which prints TensorRT's log."


class LoadedEngine:
    """Reference-counted: freed when the last session releases it."""

    def __init__(self, library: Library, plan: EngineFiles) -> None:
        self._library = library
        self._plan = plan
        self.engine: Any = None
        self.runtime_cache: Any = None
        self._runtime_config: Any = None
        # Whether a new shape runs fallback kernels, while its own are compiled in the background.
        self.specializes_lazily = library.is_rtx
        # The weights that stay on the host, and are copied in on every launch.
        self.streamed_bytes = 0
        beside = (plan.engine.with_name(name) for name in (WEIGHTS_GRAPH_FILE, WEIGHTS_DATA_FILE))
        self._weights_files = [p for p in beside if plan.features.strip_weights and p.exists()]
        self._holders: set[int] = set()
        self._lock = threading.Lock()
        # RTX promises only one thread for a network, and enqueues at once have failed in it. CUDA
        # graphs are launched without TensorRT, so they still overlap.
        self.enqueuing: AbstractContextManager[object] = (
            threading.Lock() if library.is_rtx else nullcontext()
        )
        try:
            self._load()
        except BaseException:
            self._free()
            raise

    @property
    def memory_bytes(self) -> int:
        """The weights, and the working memory of one context for every profile."""
        profiles = max(1, int(self.engine.num_optimization_profiles))
        contexts = profiles * self._library.context_bytes(self.engine)
        files = sum(path.stat().st_size for path in (self._plan.engine, *self._weights_files))
        return files - self._plan.offset - self.streamed_bytes + contexts

    def create_context(self) -> Any:
        with self._lock:
            context = self.engine.create_execution_context(*filter(None, [self._runtime_config]))
        if context is None:
            raise self._library.failure("cannot create an execution context", _ASK_THE_LOG)
        # It inherits the engine's detailed verbosity, which can double the time of an enqueue.
        context.nvtx_verbosity = self._library.trt.ProfilingVerbosity.NONE
        return context

    def hold(self, holder: object) -> None:
        with self._lock:
            self._holders.add(id(holder))

    def release(self, holder: object) -> None:
        """Drop the reference of a holder that has closed its contexts."""
        with self._lock:
            self._holders.discard(id(holder))
            if not self._holders:
                self._free()

    def _free(self) -> None:
        # In this order: each holds a bare pointer to the next.
        self._runtime_config = None
        self.runtime_cache = None
        self.engine = None

    def _load(self) -> None:
        library = self._library
        inside = self._plan.features.embedded(self._plan.plugins)
        library.load_plugins([path for path in self._plan.plugins if path not in inside])
        library.forget_complaints()
        plan, runtime = self._plan, library.start("Runtime")
        if runs_host_code := plan.allows_host_code or plan.features.has_host_code:
            self._allow_host_code(runtime)
        if plan.features.dla_core is not None:
            runtime.DLA_core = plan.features.dla_core
        self.engine = engine = self._deserialize(runtime)
        if engine is None:
            cure = "An engine runs only on the TensorRT version, GPU and OS that it was built for."
            # Only another tool's engine comes without its model's outputs.
            if not (runs_host_code or plan.outputs):
                cure += (
                    " If it is version-compatible or has plugins inside, add --allow-host-code,"
                    " which runs the plan's own code."
                )
            raise library.failure(f"cannot load {plan.engine}", cure)
        if self._weights_files:
            refit_from_file(library, engine, self._weights_files[0])
        if plan.features.weight_budget and (streamable := engine.streamable_weights_size):
            self._set_weight_budget(plan.features.weight_budget, streamable)
        if library.is_rtx:
            self._configure_rtx()

    def _allow_host_code(self, runtime: Any) -> None:
        # TensorRT 8.5 has no such setting, and no plan that needs it.
        if hasattr(runtime, "engine_host_code_allowed"):
            runtime.engine_host_code_allowed = True

    def _set_weight_budget(self, budget: str, streamable: int) -> None:
        is_share = budget.endswith("%")
        size = int(parse_percentage(budget) * streamable) if is_share else parse_size(budget)
        engine, size = self.engine, min(size, streamable)
        engine.weight_streaming_budget_v2 = size
        if engine.weight_streaming_budget_v2 != size:
            raise self._library.failure(f"did not take the weight budget {budget}", "Lower it.")
        self.streamed_bytes = streamable - size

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
            # A graph would keep the fallback kernels, which run while a lazy compile goes on.
            strategy = "eager" if strategy == "lazy" and self._plan.buckets else strategy
            self.specializes_lazily = strategy == "lazy"
            wanted = getattr(trt.DynamicShapesKernelSpecializationStrategy, str(strategy).upper())
            runtime_config.dynamic_shapes_kernel_specialization_strategy = wanted
            if runtime_config.dynamic_shapes_kernel_specialization_strategy != wanted:
                raise self._library.failure(f"did not take specialization = {strategy}")


def refits_from_files(library: Library) -> bool:
    return hasattr(library.trt, "OnnxParserRefitter")


def refit_from_file(library: Library, engine: Any, graph: Path) -> None:
    trt = library.trt
    refitter = trt.Refitter(engine, library.logger)
    reader = trt.OnnxParserRefitter(refitter, library.logger)
    if not reader.refit_from_file(str(graph)):
        reason = f" ({reader.get_error(0).desc()})" if reader.num_errors else ""
        raise library.failure(f"cannot take the engine's weights from {graph.name}{reason}")
    _finish(library, refitter)


def refit_from_network(library: Library, engine: Any, network: Any) -> None:
    """For TensorRT 8, whose parser renames and rearranges weights, and cannot refit by itself."""
    trt = library.trt
    refitter = trt.Refitter(engine, library.logger)
    layers = {layer.name: layer for layer in map(network.get_layer, range(network.num_layers))}
    for name, role in zip(*refitter.get_all(), strict=True):
        layer = layers.get(name)
        kind, attributes = _LAYERS.get(layer.type.name if layer else "", ("", {}))
        if layer is None or role.name not in attributes:
            raise library.failure(f"finds no new weights for the layer {name!r}")
        # The bindings give every layer the base class, and this is their way to cast it.
        layer.__class__ = getattr(trt, kind)
        if not refitter.set_weights(name, role, _whole(getattr(layer, attributes[role.name]))):
            raise library.failure(f"refuses the new weights of the layer {name!r}")
    _finish(library, refitter)


def _whole(weights: Array) -> Array:
    """Under NumPy 2, TensorRT 8's bindings give a stride of 0, which repeats the first weight."""
    return as_strided(weights, strides=(weights.itemsize,))


def _finish(library: Library, refitter: Any) -> None:
    if not refitter.refit_cuda_engine():
        raise library.failure("could not refit the engine")
