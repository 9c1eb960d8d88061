"""An imported TensorRT and what its version can do, or a release known only by its version.

Capabilities are probed on the bindings' classes, so no probe needs a GPU or a builder.
"""

import ctypes
import importlib
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any, get_args

from tacticopt.core.errors import BackendError, InputError, MachineError
from tacticopt.core.memory import full_gpu_cure
from tacticopt.core.records.recipe import QdqForm, SiteKind
from tacticopt.core.records.request import BACKEND_TITLES, is_python_plugin
from tacticopt.core.records.tensors import ShapeRange
from tacticopt.core.verbose import is_verbose, print_log
from tacticopt.gpu.presence import tensorrt_cure

_OLDEST = (8, 5)
# Compute capabilities.
_FIRST_WITH_INT8 = (6, 1)
_FIRST_WITH_FP8 = (8, 9)
_PRODUCTS = ("product", "attention")
# From these releases on, the parser is sure to take the operator. Earlier ones get it decomposed.
_PARSED_FROM = {
    (8, 6): ("GroupNormalization", "LayerNormalization"),
    (10, 1): ("CastLike", "Gelu", "HardSwish", "Mish"),
    (11, 0): ("RMSNormalization", "RotaryEmbedding"),
}
# RTX parses these, but has no kernel for them.
SIZED_BY_DATA = frozenset({"NonMaxSuppression", "NonZero"})
_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "INT8": "int8",
    "INT32": "int32",
    "INT64": "int64",
    "UINT8": "uint8",
    "BOOL": "bool",
}
_ABOUT_A_COMPILER = re.compile(r"(?i)compilation.fail|failed to compile|NVRTC_ERROR")
LIBRARY_SOURCES = ("CUBLAS", "CUBLAS_LT", "CUDNN")

# The first version that takes precision from the graph only.
STRONGLY_TYPED = (11, 0)


@cache
def import_library(backend: str, module: str) -> "Library":
    """Import TensorRT. Cached, because TensorRT takes only one logger per process."""
    title = BACKEND_TITLES[backend]

    def unusable(cause: str) -> MachineError:
        return MachineError(cause, f"To replace it, {tensorrt_cure(backend, is_broken=True)}")

    try:
        library = Library(backend, importlib.import_module(module))
    except (ImportError, OSError, AttributeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            raise MachineError(
                f"{title} is not installed.", f"To get it, {tensorrt_cure(backend)}"
            ) from error
        raise unusable(f"{title} is broken: {error}") from error
    if not library.is_rtx and library.release < _OLDEST:
        raise unusable(f"TensorRT {library.version} is older than 8.5.")
    return library


class Library:
    def __init__(self, backend: str, module: Any) -> None:
        self.backend = backend
        self.trt = trt = module
        self.version: str = trt.__version__
        self.release = tuple(int(part) for part in self.version.split(".")[:2])
        self.is_rtx = hasattr(trt, "IRuntimeCache")
        # RTX lists the FP16 flag for a while yet, but ignores it.
        self.strongly_typed = self.is_rtx or not self.has_flag("FP16")
        self._complaints: deque[str] = deque(maxlen=64)
        self._listeners: list[Callable[[str], None]] = []
        self._plugins: set[str] = set()

    @property
    def title(self) -> str:
        return f"{BACKEND_TITLES[self.backend]} {self.version}"

    def has_flag(self, name: str) -> bool:
        return hasattr(self.trt.BuilderFlag, name)

    def has_setting(self, name: str) -> bool:
        return hasattr(self.trt.IBuilderConfig, name)

    @property
    def tactic_sources(self) -> tuple[str, ...]:
        return tuple(self.trt.TacticSource.__members__)

    @property
    def library_sources(self) -> tuple[str, ...]:
        """The cuBLAS and cuDNN tactic sources, if used by default.

        From 8.6 the core does not use them.
        """
        return LIBRARY_SOURCES if not self.is_rtx and self.release < (8, 6) else ()

    @property
    def has_tactic_heuristic(self) -> bool:
        """From 8.6 the flag lingers, but optimization level 2 has taken its place."""
        superseded = self.has_setting("builder_optimization_level")
        return self.has_flag("ENABLE_TACTIC_HEURISTIC") and not superseded

    @property
    def misreads_shorthands(self) -> bool:
        """Whether the parser needs the TensorRT 8 workarounds of `model.trt8_workarounds`."""
        return not self.is_rtx and self.release < (10, 0)

    @property
    def unparsed_operators(self) -> frozenset[str]:
        later = (names for first, names in _PARSED_FROM.items() if self.release < first)
        # RTX 1.4 cannot build a second Elu in a graph that has a loop.
        return SIZED_BY_DATA | {"Elu"} if self.is_rtx else frozenset().union(*later)

    @property
    def binds_profiles(self) -> bool:
        """Before 10.0, contexts share an optimization profile only as a preview feature."""
        return not self.is_rtx and self.release < (10, 0)

    @property
    def profiles_graphs(self) -> bool:
        """Whether layers can be profiled in a CUDA graph. RTX cannot read captured events."""
        return not self.is_rtx

    @property
    def takes_plugins(self) -> bool:
        """RTX 1.4 has the classes and a registry, which its parser never asks."""
        return not self.is_rtx or self.release > (1, 4)

    @property
    def edits_timing_cache(self) -> bool:
        return not self.is_rtx and self.has_flag("EDITABLE_TIMING_CACHE")

    def quantizable(self, capability: tuple[int, int]) -> dict[str, tuple[str, ...]]:
        """Return, for each 8-bit type, the kinds of node that have kernels for the type."""
        kinds: dict[str, tuple[str, ...]] = {}
        if capability >= _FIRST_WITH_INT8:
            # RTX fails to build INT8 convolutions.
            kinds["int8"] = _PRODUCTS if self.is_rtx else get_args(SiteKind)
        # 8.6 declares the FP8 type, but has no kernels for it.
        if capability >= _FIRST_WITH_FP8 and (self.is_rtx or self.release >= (10, 0)):
            kinds["fp8"] = _PRODUCTS
        return kinds

    @property
    def qdq_form(self) -> QdqForm:
        # RTX has its fast 8-bit kernels only for weights that are stored as [out, in].
        return QdqForm(self.is_rtx or self.release >= (10, 0), transposes_weights=self.is_rtx)

    def context_bytes(self, engine: Any) -> int:
        if hasattr(self.trt.ICudaEngine, "device_memory_size_v2"):
            return int(engine.device_memory_size_v2)
        return int(engine.device_memory_size)

    @contextmanager
    def listening(self, listener: Callable[[str], None]) -> Iterator[None]:
        """Pass every line of TensorRT's log to `listener`, at any severity."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    @cached_property
    def logger(self) -> Any:
        trt, complaints, listeners = self.trt, self._complaints, self._listeners
        severities = trt.ILogger.Severity
        errors = (severities.INTERNAL_ERROR, severities.ERROR)

        class Logger(trt.ILogger):  # type: ignore[name-defined,misc]
            def log(self, severity: Any, message: str) -> None:
                if severity in errors:
                    complaints.append(message.strip())
                if is_verbose():
                    print_log(f"[TensorRT {severity.name.lower()}] {message}")
                for listener in listeners:
                    for line in message.splitlines():
                        listener(line)

        logger = Logger()
        if hasattr(trt, "init_libnvinfer_plugins"):
            trt.init_libnvinfer_plugins(logger, "")
        return logger

    def start(self, kind: str) -> Any:
        """A new `Builder` or `Runtime`."""
        try:
            return getattr(self.trt, kind)(self.logger)
        except TypeError as error:  # how pybind11 reports a factory that returned null
            raise MachineError(
                self.failure("cannot start on this GPU").cause,
                "For a TensorRT that suits the GPU and its driver, "
                f"{tensorrt_cure(self.backend, is_broken=True)}",
            ) from error

    def forget_complaints(self) -> None:
        self._complaints.clear()

    def failure(self, what: str, cure: str = "") -> BackendError:
        """Make an error from the log: TensorRT returns None or False, and only logs the reason.

        `cure` is for a reason that has none of its own.
        """
        complaints = list(dict.fromkeys(self._complaints))
        self.forget_complaints()
        shown = complaints[:3]
        # Memory comes first, since a compiler fails for lack of it too.
        for cure_for in (full_gpu_cure, _compiler_cure):
            if telling := next(filter(cure_for, complaints), None):
                shown, cure = shown if telling in shown else [*shown, telling], cure_for(telling)
                break
        reasons = " ".join(shown)
        return BackendError(f"{self.title} {what}{': ' if reasons else '.'}{reasons}", cure)

    def load_plugins(self, paths: Sequence[str]) -> None:
        # First, since making the logger registers TensorRT's own plugins.
        _ = self.logger
        for path in paths:
            if path in self._plugins:
                continue
            if is_python_plugin(path):
                self._import_plugin(path)
                continue
            try:
                # Classic plugins register themselves as the library loads.
                handle = ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)
            except OSError as error:
                raise InputError(
                    f"The plugin library cannot be loaded: {error}",
                    f"Check that it was built for this machine and for {self.title}.",
                ) from error
            # Newer plugin libraries export their creators, which the registry must load.
            is_asked = hasattr(handle, "getCreators") or hasattr(handle, "getPluginCreators")
            if is_asked and hasattr(self.trt.IPluginRegistry, "load_library"):
                self.trt.get_plugin_registry().load_library(path)
            self._plugins.add(path)

    def _import_plugin(self, path: str) -> None:
        if not hasattr(self.trt, "IPluginV3"):
            raise InputError(
                f"Python plugins need TensorRT 10.0 or later. This is {self.title}.",
                "Upgrade TensorRT, or give a compiled library with --plugin.",
            )
        from tacticopt.backends.tensorrt.python_plugins import import_plugin

        import_plugin(Path(path))
        self._plugins.add(path)

    def create_network(self, builder: Any, is_strong: bool = False) -> Any:
        flags = self.trt.NetworkDefinitionCreationFlag
        flag = flags.STRONGLY_TYPED if is_strong or self.strongly_typed else flags.EXPLICIT_BATCH
        mask = 1 << int(flag)
        # A plugin with both forms is refused without a preference. This one needs no Python to run.
        ahead_of_time = getattr(flags, "PREFER_AOT_PYTHON_PLUGINS", None)
        if ahead_of_time is not None and any(map(is_python_plugin, self._plugins)):
            mask |= 1 << int(ahead_of_time)
        return builder.create_network(mask)

    def profile_range(
        self, engine: Any, name: str, holds_shape: bool, index: int = 0
    ) -> ShapeRange:
        """An input's range in one of an engine's optimization profiles."""
        if not holds_shape:
            corners = engine.get_tensor_profile_shape(name, index)
        elif hasattr(self.trt.ICudaEngine, "get_tensor_profile_values"):
            # The index really comes first, whatever the keywords' names say.
            corners = engine.get_tensor_profile_values(index, name)
        else:
            with deprecations_accepted():
                corners = engine.get_profile_shape_input(index, name)
        return ShapeRange(*map(tuple, corners))

    def numpy_dtype(self, dtype: Any, tensor: str) -> str:
        if dtype.name not in _DTYPES:
            raise InputError(
                f"The engine's tensor {tensor!r} is {dtype.name}, which NumPy does not have.",
                "Build it with float, integer or boolean inputs and outputs.",
            )
        return _DTYPES[dtype.name]


def _compiler_cure(message: str) -> str:
    cure = "TensorRT cannot compile one of its kernels. Use another precision, or another TensorRT."
    return cure if _ABOUT_A_COMPILER.search(message) else ""


@contextmanager
def deprecations_accepted() -> Iterator[None]:
    """Silence deprecation warnings: deprecated settings still work, and are searched."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        yield


def release_of(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())


class Release(Library):
    """It answers the questions that decide a graph, and has no builder settings."""

    def __init__(self, backend: str, version: str) -> None:
        self.backend = backend
        self.version = version
        self.release = release_of(version)
        self.is_rtx = backend == "tensorrt-rtx"
        self.strongly_typed = self.is_rtx or self.release >= STRONGLY_TYPED

    def has_flag(self, name: str) -> bool:
        return False

    def has_setting(self, name: str) -> bool:
        return False

    @property
    def tactic_sources(self) -> tuple[str, ...]:
        return ()
