"""Layer times from ONNX Runtime's profile."""

import json
from pathlib import Path
from statistics import median
from typing import Any

from tacticopt.core.records.timing import Layer

_KERNEL = "_kernel_time"
_PRECISIONS = {"float": "fp32", "float16": "fp16", "double": "fp64"}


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
