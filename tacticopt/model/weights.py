"""External data: weights that lie in files beside the model."""

import hashlib
import math
import os
import uuid
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, numpy_helper

from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array
from tacticopt.model.formats import LFS_POINTER
from tacticopt.model.graph import all_graphs, all_tensors, empty, is_small

# A protocol buffer holds less than 2 GiB.
_LARGEST_SINGLE_FILE = (2 << 30) - (1 << 20)
# Types whose file layout is NumPy's. Narrower types are packed.
_PLAIN_TYPES: dict[int, np.dtype[Any]] = {
    onnx.helper.np_dtype_to_tensor_dtype(np.dtype(code)): np.dtype(f"<{code}")
    for code in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?")
}


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def weight_files(model: ModelProto, path: Path) -> tuple[str, ...]:
    """Return the model's external data files, after checking that each exists and is complete."""
    needed: dict[str, int] = {}
    for tensor in filter(is_external, all_tensors(model.graph)):
        location, offset, length = _placement(tensor)
        needed[location] = max(needed.get(location, 0), offset + (length or _stored_bytes(tensor)))
    for location, size in needed.items():
        # Read as a Windows path, which knows both separators and both kinds of root.
        spelled = PureWindowsPath(location)
        if spelled.anchor or ".." in spelled.parts:
            raise InputError(
                f"{path.name} names weights outside its folder: {location}",
                "Save the model again with its weights beside it.",
            )
        file = path.parent / location
        if not os.path.isfile(file):  # noqa: PTH113, as Path raises on a name that is too long
            raise InputError(
                f"{path.name} keeps its weights in {location}, which is not in {path.parent}.",
                "Copy that file to the model's folder.",
            )
        with file.open("rb") as opened:
            if opened.read(len(LFS_POINTER)) == LFS_POINTER:
                raise InputError(
                    f"{file} is a Git LFS pointer, not the weights themselves.", "Run: git lfs pull"
                )
        if file.stat().st_size < size:
            raise InputError(
                f"{file} has {file.stat().st_size} bytes, but {path.name} reads {size} from it.",
                "Copy or download it again.",
            )
    return tuple(sorted(needed))


def read_bytes(tensor: TensorProto, folder: Path) -> bytes:
    """An external tensor's data. onnx's own reader refuses the links that model caches use."""
    location, offset, length = _placement(tensor)
    with (folder / location).open("rb") as file:
        file.seek(offset)
        return file.read(length or _stored_bytes(tensor) or -1)


def read_array(tensor: TensorProto, folder: Path) -> Array:
    if is_external(tensor):
        data = read_bytes(tensor, folder)
        if tensor.data_type in _PLAIN_TYPES:
            # Not through a TensorProto, which would copy the data twice and holds only 2 GiB.
            return np.frombuffer(data, _PLAIN_TYPES[tensor.data_type]).reshape(tensor.dims)
        tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data)
    return numpy_helper.to_array(tensor)


def save_standalone(model: ModelProto, source_folder: Path, destination: Path) -> None:
    """Write a model for a user to keep, with its external weights in one file beside it."""
    # A unique name, so that no source weight file is overwritten in a shared folder.
    weights = destination.with_suffix(f".{uuid.uuid4().hex[:8]}.weights")
    if any(map(is_external, all_tensors(model.graph))):
        gather_weights(model, source_folder, weights, weights.name)
    destination.write_bytes(model.SerializeToString())


def gather_weights(model: ModelProto, source_folder: Path, file: Path, location: str) -> None:
    """Copy all external data into `file`, which the model then refers to as `location`."""
    with file.open("wb") as opened:
        for tensor in filter(is_external, all_tensors(model.graph)):
            data = read_bytes(tensor, source_folder)
            opened.write(bytes(-opened.tell() % 64))
            _point_at(tensor, location, opened.tell(), len(data))
            opened.write(data)


def fits_one_file(model: ModelProto, folder: Path) -> bool:
    size: int = model.ByteSize()
    for tensor in filter(is_external, all_tensors(model.graph)):
        location, offset, length = _placement(tensor)
        size += length or _stored_bytes(tensor) or (folder / location).stat().st_size - offset
    return size <= _LARGEST_SINGLE_FILE


def embed_weights(model: ModelProto, folder: Path, only_small: bool = False) -> None:
    """Move external data into the model itself."""
    for tensor in filter(is_external, all_tensors(model.graph)):
        if is_small(tensor) or not only_small:
            data = read_bytes(tensor, folder)
            empty(tensor)
            tensor.raw_data = data


class WeightPool:
    """A folder of variants of one model, which share their weights.

    Each large tensor is a file named by its content, so no weight is written twice.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._placed: set[str] = set()

    def place(self, tensor: TensorProto, data: bytes) -> None:
        """Store `data`, and make the tensor refer to it."""
        path = self._folder / f"{hashlib.sha256(data).hexdigest()[:32]}.weights"
        if not path.exists() or path.stat().st_size != len(data):
            # Another worker may be writing or reading the same tensor.
            draft = path.with_suffix(f".{uuid.uuid4().hex}")
            draft.write_bytes(data)
            draft.replace(path)
        self._placed.add(path.name)
        _point_at(tensor, path.name, 0, len(data))

    def save(self, model: ModelProto, source_folder: Path, destination: Path) -> None:
        """Write the model into the pool's folder, with the weights that are not there yet."""
        for tensor in filter(is_external, all_tensors(model.graph)):
            if source_folder != self._folder and _placement(tensor)[0] not in self._placed:
                self.place(tensor, read_bytes(tensor, source_folder))
        for tensor in (each for graph in all_graphs(model.graph) for each in graph.initializer):
            if not is_external(tensor) and not is_small(tensor):
                if tensor.HasField("raw_data"):
                    self.place(tensor, tensor.raw_data)
                elif tensor.data_type in _PLAIN_TYPES:
                    self.place(tensor, numpy_helper.to_array(tensor).tobytes())
        destination.write_bytes(model.SerializeToString())


def _point_at(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    empty(tensor)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def _stored_bytes(tensor: TensorProto) -> int:
    """Compute a tensor's byte length from its shape. Returns 0 unless its type is a plain one."""
    dtype = _PLAIN_TYPES.get(tensor.data_type)
    return 0 if dtype is None else math.prod(tensor.dims) * dtype.itemsize


def _placement(tensor: TensorProto) -> tuple[str, int, int | None]:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location, *numbers = (fields.get(key, "") for key in ("location", "offset", "length"))
    if isinstance(location, str) and location and all(map(_is_count, numbers)):
        offset, length = (int(number) if number else None for number in numbers)
        return location, offset or 0, length
    raise InputError(
        f"The model does not say properly where the weights of {tensor.name!r} are.",
        "Export it again.",
    )


def _is_count(text: str | bytes) -> bool:
    return isinstance(text, str) and (not text or text.isdecimal())
