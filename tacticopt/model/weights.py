"""Weights that lie in files beside the model."""

import uuid
from pathlib import Path, PureWindowsPath

import onnx
from onnx import ModelProto, TensorProto, numpy_helper

from tacticopt.core.errors import InputError
from tacticopt.core.tensors import Array
from tacticopt.model.graph import all_tensors


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def weight_files(model: ModelProto, path: Path) -> tuple[str, ...]:
    """The files that the model names, each checked to be there and whole."""
    needed: dict[str, int] = {}
    for tensor in filter(is_external, all_tensors(model.graph)):
        location, offset, length = _placement(tensor)
        needed[location] = max(needed.get(location, 0), offset + (length or 0))
    for location, size in needed.items():
        # Read as a Windows path, which knows both separators and both kinds of root.
        spelled = PureWindowsPath(location)
        if spelled.anchor or ".." in spelled.parts:
            raise InputError(
                f"{path.name} names weights outside its folder: {location}",
                "Save the model again with its weights beside it.",
            )
        file = path.parent / location
        if not file.is_file():
            raise InputError(
                f"{path.name} keeps its weights in {location}, which is not in {path.parent}.",
                "Copy that file to the model's folder.",
            )
        if file.stat().st_size < size:
            raise InputError(
                f"{file} has {file.stat().st_size} bytes, but {path.name} reads {size} from it.",
                "Copy it again; if it came from Git, run: git lfs pull",
            )
    return tuple(sorted(needed))


def read_bytes(tensor: TensorProto, folder: Path) -> bytes:
    """An external tensor's data. onnx's own reader refuses the links that model caches use."""
    location, offset, length = _placement(tensor)
    with (folder / location).open("rb") as file:
        file.seek(offset)
        return file.read(-1 if length is None else length)


def read_array(tensor: TensorProto, folder: Path) -> Array:
    if is_external(tensor):
        data = read_bytes(tensor, folder)
        tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data)
    return numpy_helper.to_array(tensor)


class WeightWriter:
    """Writes a model with its tensors moved into one file beside it, so that none is too large."""

    def __init__(self, destination: Path) -> None:
        self._destination = destination
        # A name that no source's own weight file has, since `save` tells them apart by it.
        self._path = destination.with_suffix(f".{uuid.uuid4().hex[:8]}.weights")

    def place(self, tensor: TensorProto, data: bytes) -> None:
        with self._path.open("ab") as file:
            file.write(bytes(-file.tell() % 64))
            placement = {"location": self._path.name, "offset": file.tell(), "length": len(data)}
            file.write(data)
        tensor.ClearField("raw_data")
        tensor.data_location = TensorProto.EXTERNAL
        del tensor.external_data[:]
        tensor.external_data.extend(
            onnx.StringStringEntryProto(key=key, value=str(value))
            for key, value in placement.items()
        )

    def save(self, model: ModelProto, source_folder: Path) -> None:
        """Bring along the weights that still lie beside the source, then write the model."""
        for tensor in filter(is_external, all_tensors(model.graph)):
            if _placement(tensor)[0] != self._path.name:
                self.place(tensor, read_bytes(tensor, source_folder))
        self._destination.write_bytes(model.SerializeToString())


def _placement(tensor: TensorProto) -> tuple[str, int, int | None]:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    try:
        length = int(fields["length"]) if "length" in fields else None
        return fields["location"], int(fields.get("offset", 0)), length
    except (KeyError, ValueError) as error:
        raise InputError(
            f"The model does not say properly where the weights of {tensor.name!r} are.",
            "Export it again.",
        ) from error
