"""An `onnx.ModelProto` as a model. It is saved as `onnx.save` would, and shares that file's key."""

import hashlib
import tempfile
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import EncodeError
from onnx.external_data_helper import uses_external_data

from tacticopt.core.errors import InputError
from tacticopt.core.records.progress import Progress
from tacticopt.frontends.model_file import ModelFile
from tacticopt.model.graph import all_tensors
from tacticopt.store.entry import Entry
from tacticopt.store.models import Models
from tacticopt.store.store import Store

# The size limit of a protocol buffer.
_LARGEST_FILE = (2 << 30) - 1
_NAME = "model"


def keep(
    model: onnx.ModelProto, keywords: Mapping[str, Any], store: Store, progress: Progress
) -> ModelFile:
    return ModelFile(Models(store).keep(_NAME, *_serialized(model)))


def entries_of(model: onnx.ModelProto, store: Store) -> list[Entry]:
    fingerprint, write = _serialized(model)
    if path := Models(store).find(fingerprint):
        return list(store.entries_of_model(path))
    # It may have been tuned from a file, and loading writes nothing to the store.
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, f"{_NAME}.onnx"))
        return list(store.entries_of_model(path))


def _serialized(model: onnx.ModelProto) -> tuple[str, Callable[[Path], object]]:
    """A hash of the model, and the function that saves it."""
    if not (model.graph.output and model.opset_import):
        raise InputError(
            "The ModelProto has no outputs or no opset, so it is not a whole model.",
            "Make it with onnx.load or onnx.helper.make_model.",
        )
    if outside := next(filter(uses_external_data, all_tensors(model.graph)), None):
        raise InputError(
            f"The ModelProto does not hold its weights: {outside.name!r} is in an external file.",
            "Give the model's path, or first call onnx.load_external_data_for_model.",
        )
    if (data := _in_one_piece(model)) is not None:
        return hashlib.sha256(data).hexdigest(), lambda path: path.write_bytes(data)
    # Copies, since both steps take the weights out of the model that they are given.
    bare, checksum = deepcopy(model), hashlib.sha256()
    for tensor in all_tensors(bare.graph):
        checksum.update(hashlib.sha256(tensor.raw_data).digest())
        tensor.ClearField("raw_data")
    if (graph := _in_one_piece(bare)) is None:
        raise InputError(
            "The ModelProto is over 2 GiB even without its raw weights, so it cannot be saved.",
            "Make its large tensors with onnx.numpy_helper.from_array.",
        )
    checksum.update(graph)
    return checksum.hexdigest(), lambda path: onnx.save_model(
        deepcopy(model), path, save_as_external_data=True, location=f"{path.name}.data"
    )


def _in_one_piece(model: onnx.ModelProto) -> bytes | None:
    try:
        data: bytes = model.SerializeToString()
    except (EncodeError, ValueError):
        return None
    return data if len(data) <= _LARGEST_FILE else None
