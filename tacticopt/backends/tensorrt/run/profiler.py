"""Layer times from TensorRT's profiler, joined with the engine inspector's layer details."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from tacticopt.core.records.timing import Layer, bytes_of

# Narrowest first: a layer that reads or writes FP16 computes in it. Versions spell types two ways.
_PRECISIONS = (
    ("fp8", r"fp8"),
    ("int8", r"\bint8"),
    ("bf16", r"bf16|bfloat"),
    ("fp16", r"fp16|half"),
    ("fp32", r"fp32|float"),
    ("int", r"int32|int64|uint8"),
    ("bool", r"bool"),
)


def layer_recorder(trt: Any) -> Any:
    class Recorder(trt.IProfiler):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.times: dict[str, list[float]] = {}

        def report_layer_time(self, name: str, milliseconds: float) -> None:
            self.times.setdefault(name, []).append(milliseconds)

    return Recorder()


def describe_layers(trt: Any, engine: Any, times: Mapping[str, Sequence[float]]) -> list[Layer]:
    return join_layers(_inspect(trt, engine), times)


def kernels_of(trt: Any, engine: Any) -> dict[str, str | None]:
    return {name: item.get("TacticName") for name, item in _details(_inspect(trt, engine)).items()}


def join_layers(inspector_json: str, times: Mapping[str, Sequence[float]]) -> list[Layer]:
    details = _details(inspector_json)
    launches = min(map(len, times.values()))
    # A layer in a loop reports several times a launch.
    return [
        _layer(name, median(samples) * len(samples) / launches, details.get(name, {}))
        for name, samples in times.items()
    ]


def _inspect(trt: Any, engine: Any) -> str:
    inspector = engine.create_engine_inspector()
    return str(inspector.get_engine_information(trt.LayerInformationFormat.JSON))


def _details(inspector_json: str) -> dict[str, Any]:
    try:
        listed = json.loads(inspector_json, strict=False)["Layers"]
    except (KeyError, TypeError, ValueError):
        listed = []
    # An engine built without detailed verbosity lists bare names.
    return {item["Name"]: item for item in listed if isinstance(item, dict)}


def _layer(name: str, milliseconds: float, details: Mapping[str, Any]) -> Layer:
    tensors = (*details.get("Inputs", ()), *details.get("Outputs", ()))
    precision = _narrowest(tensors)
    tactic = details.get("TacticName") or details.get("TacticValue")
    if precision == "fp32" and "tf32" in (tactic or ""):
        precision = "tf32"
    # Entries end at a separator, since a node's name may itself hold brackets.
    nodes = re.findall(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f\[]|$)", details.get("Metadata", ""))
    kind, size = details.get("LayerType"), sum(map(_tensor_bytes, tensors))
    return Layer(name, milliseconds, kind, precision, tactic, tuple(dict.fromkeys(nodes)), size)


def _narrowest(tensors: Sequence[Mapping[str, Any]]) -> str | None:
    types = " ".join(str(t.get("Format/Datatype", t.get("Datatype", ""))) for t in tensors).lower()
    return next((label for label, words in _PRECISIONS if re.search(words, types)), None)


def _tensor_bytes(described: Mapping[str, Any]) -> int:
    """0 while a size is dynamic."""
    sizes = (max(0, size) for size in described.get("Dimensions", [0]))
    return math.prod(sizes) * bytes_of(_narrowest([described]))
