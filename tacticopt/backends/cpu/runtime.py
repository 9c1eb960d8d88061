"""Loading, running, timing and profiling a model that ONNX Runtime has optimized."""

import copy
import json
import platform
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from tacticopt.backends.host import host_environment, processor_name, usable_cores
from tacticopt.backends.protocol import EngineFiles
from tacticopt.core.arrays.packing import Packer
from tacticopt.core.arrays.padding import cropped, padded
from tacticopt.core.errors import BackendError
from tacticopt.core.ort_import import import_onnxruntime
from tacticopt.core.records.buckets import Placement
from tacticopt.core.records.knobs import Settings
from tacticopt.core.records.packing import SPANS, TEXTS
from tacticopt.core.records.record import Environment
from tacticopt.core.records.request import Target
from tacticopt.core.records.tensors import Arrays, ShapeRange, TensorSpec
from tacticopt.core.records.timing import Conditions, Layer, Overheads, Trace
from tacticopt.core.text import without_source_lines
from tacticopt.core.verbose import is_verbose

_INFO, _FATAL_ONLY = 1, 4
# Writing this much pushes a model out of the caches of all but the largest processors.
_CACHE_BYTES = 64 << 20
# An event of the profile takes about 7 kB of memory by the time that it has been read.
_MOST_EVENTS = 5000
_FEWEST_PROFILED = 3

_KERNEL = "_kernel_time"
_PRECISIONS = {"float": "fp32", "float16": "fp16", "double": "fp64"}


@contextmanager
def reporting(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no base class
        reason = without_source_lines(str(error))
        raise BackendError(f"ONNX Runtime cannot {action}: {reason}") from error


def open_model(path: Path, options: Any, plugins: Sequence[str]) -> Any:
    with opening(path, options, plugins) as new_session:
        return new_session(path)


@contextmanager
def opening(
    path: Path, options: Any, plugins: Sequence[str]
) -> Iterator[Callable[[Path | bytes], Any]]:
    options.log_severity_level = _INFO if is_verbose() else _FATAL_ONLY
    with reporting(f"load {path.name}"):
        for plugin in plugins:
            options.register_custom_ops_library(plugin)
        session = import_onnxruntime().InferenceSession
        yield partial(session, sess_options=options, providers=["CPUExecutionProvider"])


class CpuSession:
    def __init__(self, plan: EngineFiles) -> None:
        self._plan = plan
        self._session = open_model(plan.engine, _session_options(plan.settings), plan.plugins)
        self._names = [output.name for output in self._session.get_outputs()]
        self._prepared: Arrays = {}
        self._packer = Packer(plan.packed_by, plan.buckets)
        self._filler = np.zeros(_CACHE_BYTES if plan.flush_l2 else 0, np.uint8)

    def new_context(self) -> "CpuSession":
        """One ONNX Runtime session takes calls from several threads."""
        return copy.copy(self)

    def run(self, inputs: Arrays) -> Arrays:
        whole, placement = self._padded(inputs)
        with reporting("run the model"):
            found = self._session.run(self._names, whole)
        return cropped(dict(zip(self._names, found, strict=True)), placement)

    def prepare(self, inputs: Arrays, plainly: bool = False) -> bool:
        self._prepared, _ = self._padded(inputs)
        return False

    def _padded(self, inputs: Arrays) -> tuple[Arrays, Placement]:
        inputs, placement = self._packer.admit(inputs)
        return padded(inputs, placement, self._packer.padder.fills), placement

    def time(self, launches: int) -> list[float]:
        samples = []
        with reporting("run the model"):
            for _ in range(launches):
                self._filler += 1
                started = time.perf_counter()
                self._session.run(self._names, self._prepared)
                samples.append((time.perf_counter() - started) * 1000)
        return samples

    def time_queued(self, launches: int) -> list[float]:
        return self.time(launches)

    def replay(
        self, calls: Sequence[Arrays], plainly: bool = False, with_transfers: bool = False
    ) -> list[float]:
        samples = []
        for inputs in calls:
            self._filler += 1
            started = time.perf_counter()
            self.run(inputs)
            samples.append((time.perf_counter() - started) * 1000)
        return samples

    def trace(self, launches: int) -> Trace:
        samples = self.time(launches)
        return Trace(samples, [0.0] * launches, samples)

    def overheads(self) -> Overheads:
        return Overheads()

    def layers(self, launches: int) -> list[Layer]:
        """A graph of many nodes gets fewer launches, since each adds an event for every node."""
        found = self._profile(min(launches, _FEWEST_PROFILED))
        launches = min(launches, _MOST_EVENTS // max(1, len(found)))
        return self._profile(launches) if launches > _FEWEST_PROFILED else found

    def _profile(self, launches: int) -> list[Layer]:
        plan = self._plan
        with tempfile.TemporaryDirectory() as folder:
            options = _session_options(plan.settings)
            options.enable_profiling = True
            options.profile_file_prefix = str(Path(folder, "profile"))
            self._session = open_model(plan.engine, options, plan.plugins)
            self.time(launches)
            return read_profile(Path(self._session.end_profiling()))

    def interface(self) -> tuple[tuple[TensorSpec, ...], dict[str, ShapeRange]]:
        specs = []
        for declared in self._session.get_inputs():
            element = declared.type.removeprefix("tensor(").removesuffix(")")
            dtype = {"float": "float32", "double": "float64"}.get(element, element)
            specs.append(TensorSpec(declared.name, dtype, tuple(declared.shape)))
        return tuple(spec for spec in specs if spec.name not in (TEXTS, SPANS)), {}

    def memory_bytes(self) -> None:
        """ONNX Runtime does not report its memory use."""

    def save_cache(self) -> None:
        """Do nothing: ONNX Runtime has no cache besides the optimized model."""

    def close(self) -> None:
        self._session = None


def _session_options(settings: Settings) -> Any:
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    if "graph_optimization" in settings:
        # The file is optimized already, to the level that was chosen for it.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if settings.get("threads", "auto") != "auto":
        options.intra_op_num_threads = settings["threads"]
    if settings.get("execution_mode") == "parallel":
        options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.enable_cpu_mem_arena = settings.get("memory_arena", True)
    options.enable_mem_pattern = settings.get("memory_pattern", True)
    if not settings.get("spinning", True):
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


class CpuRuntime:
    device_id = "cpu"
    engine_file = "model.onnx"
    cache_file: str | None = None
    # ONNX Runtime's worker threads spin for a while after each run.
    idles_quietly = False
    loading_threads = 1

    def __init__(self) -> None:
        self.target = Target(
            backend="cpu",
            version=import_onnxruntime().__version__,
            device=processor_name(),
            cores=usable_cores(),
            os=platform.system(),
            architecture=platform.machine(),
        )

    def open(self, plan: EngineFiles) -> CpuSession:
        return CpuSession(plan)

    def conditions(self) -> Conditions:
        return Conditions()

    def environment(self) -> Environment:
        return host_environment()


def read_profile(path: Path) -> list[Layer]:
    events: dict[str, list[Any]] = {}
    runs = 0
    for event in json.loads(path.read_text(encoding="utf-8", errors="replace"), strict=False):
        runs += event["name"] == "model_run"
        if event["name"].endswith(_KERNEL):
            events.setdefault(event["name"].removesuffix(_KERNEL), []).append(event)
    return [_layer(name, own, runs) for name, own in events.items()]


def _layer(name: str, events: list[Any], runs: int) -> Layer:
    details = events[0]["args"]
    element = next((kind for shape in details.get("output_type_shape", ()) for kind in shape), None)
    # A node in a loop is run several times a launch.
    milliseconds = median(event["dur"] for event in events) / 1000 * len(events) / runs
    operator = details["op_name"]
    kernel = f"{operator} (NCHWc)" if name.endswith("_nchwc") else operator
    return Layer(name, milliseconds, operator, _PRECISIONS.get(element or "", element), kernel)
