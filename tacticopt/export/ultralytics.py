"""The header that Ultralytics reads in front of an engine: a length, and then that much JSON."""

import ast
import json
from pathlib import Path
from typing import Any

import onnx

from tacticopt.core.errors import InputError
from tacticopt.core.records.record import Record
from tacticopt.core.records.tensors import ShapeRange, accepted_range
from tacticopt.export.obstacles import Obstacles, other_backend, refused_options

_INPUT = "images"
_NEEDED = ("names", "stride", "task")
# Its exporter writes each value into the model as Python prints it.
_LITERALS = ("args", "channels", "end2end", "kpt_names", "kpt_shape", "names", "stride")
_EXPORT_AGAIN = "Export the model with `yolo export format=onnx`, and search that file."


def header_for(record: Record, model: Path) -> bytes:
    """The model's own metadata, with the shapes and types that the engine was built for."""
    for cause, cure in _obstacles(record):
        raise InputError(f"Ultralytics cannot run this engine: {cause}.", cure)
    proto = onnx.load(model, load_external_data=False)
    metadata: dict[str, Any] = {each.key: each.value for each in proto.metadata_props}
    if missing := [key for key in _NEEDED if key not in metadata]:
        raise InputError(
            f"{record.model.file_name} lacks Ultralytics' metadata {missing[0]!r}.", _EXPORT_AGAIN
        )
    (spec,), accepted = record.interface.inputs, _shapes(record)
    try:
        metadata |= {key: ast.literal_eval(metadata[key]) for key in _LITERALS if key in metadata}
        built = {"batch": accepted.max[0], "imgsz": accepted.opt[2:]}
        own = {"dynamic": accepted.min != accepted.max, "half": spec.dtype == "float16"}
        metadata |= built | {"args": {**metadata.get("args", {}), **own, "batch": built["batch"]}}
        if (core := record.request.features.dla_core) is not None:
            metadata["dla"] = core
        text = json.dumps(metadata).encode()
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        cause = f"The metadata of {record.model.file_name} is damaged: {error}."
        raise InputError(cause, _EXPORT_AGAIN) from error
    return len(text).to_bytes(4, "little") + text


def predict_notice(record: Record) -> str | None:
    """For an engine with ranges, Ultralytics picks each picture's shape without asking it."""
    accepted = _shapes(record)
    if accepted.min == accepted.max:
        return None
    return (
        f"The engine takes {accepted}. Ultralytics ignores a dynamic engine's size, so call it "
        f"with imgsz={accepted.opt[2:]} and rect=False."
    )


def _shapes(record: Record) -> ShapeRange:
    return accepted_range(record.interface.inputs[0], record.interface.shapes)


def _obstacles(record: Record) -> Obstacles:
    if [(spec.name, len(spec.dims)) for spec in record.interface.inputs] != [(_INPUT, 4)]:
        yield f"it gives a batch of pictures to one input, {_INPUT!r}", _EXPORT_AGAIN
    yield from other_backend(record, "tensorrt")
    yield from refused_options(
        record,
        "--outputs",
        "--from",
        "--input-type uint8",
        "--input-format",
        "--output-format",
        "--strip-weights",
        "--version-compatible",
        "--plugin",
    )
