"""The CPU back end's knobs, and its build step: saving ONNX Runtime's optimized model."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tacticopt.backends.call_knobs import (
    SEQUENCE_PACKING,
    SHAPE_BUCKETS,
    why_no_buckets,
    why_no_packing,
)
from tacticopt.backends.cpu.runtime import CpuRuntime, opening
from tacticopt.backends.operator_origins import cure_by_origin
from tacticopt.backends.protocol import Built
from tacticopt.core.errors import BackendError, InputError, RefusedOperatorError
from tacticopt.core.ort_import import import_onnxruntime
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.commands import spell_features
from tacticopt.core.records.knobs import (
    CUDA_GRAPH,
    PRECISION,
    Capabilities,
    Knob,
    Settings,
)
from tacticopt.core.records.recipe import Recipe
from tacticopt.core.records.request import Request, is_python_plugin
from tacticopt.core.records.tensors import ModelInfo
from tacticopt.reference.ort_session import open_given_model

_LEVELS = {
    "all": "ORT_ENABLE_ALL",
    "extended": "ORT_ENABLE_EXTENDED",
    "basic": "ORT_ENABLE_BASIC",
    "none": "ORT_DISABLE_ALL",
}
# A protobuf holds 2 GiB, and optimizing can grow a model.
_LARGEST_SINGLE_FILE = 1 << 30


def cpu_knobs(cores: int) -> tuple[Knob, ...]:
    counts = tuple(sorted({1, min(2, cores), max(1, cores // 4), max(1, cores // 2), cores}))
    return (
        Knob(
            "graph_optimization",
            "How far ONNX Runtime fuses and lays out the graph",
            ("all", "extended", "basic"),
            "all",
            leads=("extended",),
            fallbacks=("none",),
        ),
        Knob(
            "threads",
            "Threads within one operator",
            ("auto", *counts) if cores > 1 else ("auto",),
            "auto",
            leads=counts if cores > 1 else (),
            bounds=(1, 1024),
            stage="load",
        ),
        Knob(
            "execution_mode",
            "Whether independent branches run at the same time",
            ("sequential", "parallel"),
            "sequential",
            leads=("parallel",),
            stage="load",
        ),
        Knob("memory_arena", "Keep freed memory for reuse", (True, False), True, stage="load"),
        Knob("memory_pattern", "Plan one allocation for a run", (True, False), True, stage="load"),
        Knob("spinning", "Idle threads spin before they sleep", (True, False), True, stage="load"),
    )


class CpuBuilder:
    def __init__(self, cores: int) -> None:
        self._cores = cores

    def offer(self, model: ModelInfo, request: Request) -> Capabilities:
        if flags := list(spell_features(request.features)):
            raise InputError(
                f"{flags[0].partition('=')[0]} is a feature of TensorRT's builder, and this search "
                "runs ONNX Runtime on the processor.",
                "Leave it out, or search on a GPU.",
            )
        reasons = {
            SHAPE_BUCKETS: why_no_buckets(model, request),
            SEQUENCE_PACKING: why_no_packing(model, request),
        }
        return Capabilities(
            (*cpu_knobs(self._cores), *(knob for knob, why in reasons.items() if not why)),
            accuracy_knob="graph_optimization",
            absent={
                PRECISION: "the processor runs the model in its own precision",
                CUDA_GRAPH: "the processor has no CUDA graphs",
                **{knob.name: why for knob, why in reasons.items() if why},
            },
        )

    def graph_form(self, source: BuildInput, settings: Settings, recipe: Recipe) -> None:
        return None

    def unparsed_operators(self) -> None:
        return None

    def inspect_graph(self, graph: Path, source: BuildInput) -> list[str]:
        if any(map(is_python_plugin, source.plugins)):
            raise InputError(
                "Python plugins are for TensorRT, and this search runs on the processor.",
                "Search on a GPU, or give a library of custom operators with --plugin.",
            )
        try:
            _open(graph, source, _options("none"))
        except BackendError as error:
            cure = _cure_for_unopened(source.model, error.cause)
            raise RefusedOperatorError(error.cause, cure) from error
        return []

    def build_engine(
        self,
        graph: Path,
        source: BuildInput,
        settings: Settings,
        folder: Path,
        timing_cache: bytes,
        recipe: Recipe,
    ) -> Built:
        options = _options(str(settings["graph_optimization"]))
        engine = folder / f"{source.prefix}{CpuRuntime.engine_file}"
        options.optimized_model_filepath = str(engine)
        if source.model.weight_files or source.model.size_bytes > _LARGEST_SINGLE_FILE:
            setting = "session.optimized_model_external_initializers_"
            options.add_session_config_entry(f"{setting}file_name", f"{engine.stem}.weights")
            options.add_session_config_entry(f"{setting}min_size_in_bytes", "1024")
        started = time.monotonic()
        _open(graph, source, options)
        # ONNX Runtime gives the group no write permission, whatever the umask.
        with suppress(OSError):
            engine.chmod(folder.stat().st_mode & 0o666)
        return Built(time.monotonic() - started)

    def reference_settings(self, model: ModelInfo) -> Settings:
        return {"graph_optimization": "none"}


def _cure_for_unopened(model: ModelInfo, refusal: str) -> str:
    is_about_opset = "opset" in refusal.lower()
    if is_about_opset and "no opset import" not in refusal.lower():
        return "Export the model with an older opset, or run: pip install -U onnx onnxruntime"
    return cure_by_origin(model, refusal, on_cpu=True) or (
        "Export the model with standard operators, "
        "or give the library of its custom operators with --plugin."
    )


def _open(graph: Path, source: BuildInput, options: Any) -> None:
    with opening(graph, options, source.plugins) as new_session:
        open_given_model(graph, options, new_session)


def _options(level: str) -> Any:
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, _LEVELS[level])
    return options
