"""Reading one file of inputs: NumPy, Polygraphy JSON, ONNX test data or trtexec's raw bytes."""

import base64
import errno
import io
import json
import math
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from tacticopt.core.arrays.streaming import Spool, Spooled
from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array, Arrays, Shape, TensorSpec, format_shape
from tacticopt.data.disk_arrays import BLOCK_BYTES, in_file, in_spool, is_large
from tacticopt.data.reading import check_tensor_bytes, read_json
from tacticopt.model.formats import LFS_POINTER

# NumPy's key for an array that was saved without a name.
NAMELESS = "arr_0"
SUFFIXES = (".npz", ".npy", ".json", ".pb")
HOW_TO_SAVE = "Save each set with np.savez('set.npz', **{'input name': array})."
RAW_EXAMPLE = "--inputs NAME:FILE,NAME:FILE"

_NPY = b"\x93NUMPY"
# A damaged archive can name any compression, and NumPy reads a header as Python.
_DAMAGE = (
    *(EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error),
    *(SyntaxError, TokenError, TypeError, ValueError),
)
# TensorRT narrows these types, so a file that was made for trtexec may hold the narrow type.
_NARROWED = {"int64": "int32", "float64": "float32"}


def load_file(path: Path) -> list[Arrays]:
    """Return the file's input sets, under the file's own names."""
    head = _head(path)
    if path.suffix.lower() == ".json":
        return _polygraphy_sets(path)
    if path.suffix.lower() == ".pb":
        return [_onnx_tensor(path)]
    if head and not head.startswith((_NPY, b"PK")) and path.suffix.lower() not in SUFFIXES:
        raise InputError(
            f"{path} is no .npz, .npy or Polygraphy .json file (pickles are never read).",
            f"{HOW_TO_SAVE} For raw bytes, name their input as trtexec does: {RAW_EXAMPLE}",
        )
    try:
        with path.open("rb") as file:
            return [_numpy_arrays(file, str(path), path)]
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise
        raise InputError(
            f"{path} is not a whole .npz or .npy file of plain arrays (pickles are never read).",
            HOW_TO_SAVE,
        ) from error


def load_named(path: Path, spec: TensorSpec, shape: Shape | None) -> Array:
    """Read one input's file: an .npy, or else raw bytes with no header, as trtexec does."""
    if _head(path).startswith(_NPY) or path.suffix.lower() in SUFFIXES:
        arrays = [array for each in load_file(path) for array in each.values()]
        if len(arrays) != 1:
            raise InputError(f"{path} holds {len(arrays)} arrays.", "Give it without a name.")
        return arrays[0]
    size, dtype = path.stat().st_size, np.dtype(spec.dtype)
    if shape is None:
        shape = _shape_from_size(path, spec)
    elif 2 * size == math.prod(shape) * dtype.itemsize and _may_be_narrow(path, spec):
        dtype = np.dtype(_NARROWED[spec.dtype])
    if size != (needed := math.prod(shape) * dtype.itemsize):
        raise InputError(
            f"{path} has {size} bytes, but {spec.name!r} as {format_shape(shape)} {dtype} "
            f"takes {needed}.",
            f"Write it with array.astype(np.{dtype}).tofile(...), and check --shapes.",
        )
    check_tensor_bytes(str(path), shape, dtype)
    if is_large(shape, dtype):
        return in_file(path, 0, shape, dtype)
    return np.fromfile(path, dtype).reshape(shape)


def _may_be_narrow(path: Path, spec: TensorSpec) -> bool:
    """Whether the file may hold 32-bit values.

    Half as many int64 values have the same size, but a zero in every other 32-bit word.
    """
    if spec.dtype != "int64":
        return spec.dtype in _NARROWED
    words = np.fromfile(path, np.int32)
    return len(words) % 2 == 1 or bool(words[1::2].any()) or not words.any()


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            head = file.read(len(LFS_POINTER))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.", "Check the path.") from error
    if head == LFS_POINTER:
        raise InputError(f"{path} is a Git LFS pointer, not the inputs.", "Run: git lfs pull")
    return head


def _shape_from_size(path: Path, spec: TensorSpec) -> Shape:
    fixed = [dim for dim in spec.dims if isinstance(dim, int)]
    if len(spec.dims) - len(fixed) > 1:
        raise InputError(
            f"{path} has no header, and {spec.name!r} is {format_shape(spec.dims)}.",
            "Give its shape with --shapes, or save it as .npy.",
        )
    size = path.stat().st_size
    count = size and max(1, size // (math.prod(fixed) * np.dtype(spec.dtype).itemsize))
    return tuple(dim if isinstance(dim, int) else count for dim in spec.dims)


def _numpy_arrays(file: IO[bytes], label: str, path: Path | None = None) -> Arrays:
    """With a `path`, large arrays stay on disk."""
    is_archive = file.read(2) == b"PK"
    file.seek(0)
    if not is_archive:
        if path and (form := _large_form(file, label)):
            if path.stat().st_size < file.tell() + math.prod(form[0]) * form[1].itemsize:
                raise EOFError
            return {NAMELESS: in_file(path, file.tell(), *form)}
        return {NAMELESS: _numpy_array(file, label)}
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            with archive.open(member) as packed:
                name = member.filename.removesuffix(".npy")
                if path and (form := _large_form(packed, label)):
                    is_stored = member.compress_type == zipfile.ZIP_STORED
                    place = (path, _start_of(member, path) + packed.tell()) if is_stored else None
                    arrays[name] = _large_member(packed, place, *form)
                else:
                    arrays[name] = _numpy_array(packed, label)
    return arrays


def _large_member(
    packed: IO[bytes], place: tuple[Path, int] | None, shape: Shape, dtype: np.dtype[Any]
) -> Array:
    """Read it through for its checksum. A compressed one has no place, and is unpacked to disk."""
    spool, size = Spool(), 0
    while block := packed.read(BLOCK_BYTES):
        size += len(block)
        if place is None:
            spool.append(np.frombuffer(block, np.uint8))
    if size < math.prod(shape) * dtype.itemsize:
        raise EOFError
    return in_file(*place, shape, dtype) if place else in_spool(spool, Spooled(0, shape, dtype))


def _start_of(member: zipfile.ZipInfo, path: Path) -> int:
    """A member's local header has 30 bytes, of which the last four say how many more follow."""
    lengths = np.fromfile(path, "<u2", 2, offset=member.header_offset + 26)
    return member.header_offset + 30 + sum(lengths.tolist())


def _header(file: IO[bytes], label: str) -> tuple[Shape, bool, np.dtype[Any]]:
    """Check an .npy's size, since NumPy allocates whatever the header says."""
    npy: Any = np.lib.format
    file.seek(0)
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    check_tensor_bytes(f"An array in {label}", shape, dtype)
    return shape, is_fortran, dtype


def _large_form(file: IO[bytes], label: str) -> tuple[Shape, np.dtype[Any]] | None:
    shape, is_fortran, dtype = _header(file, label)
    return (shape, dtype) if is_large(shape, dtype) and not is_fortran else None


def _numpy_array(file: IO[bytes], label: str) -> Array:
    _header(file, label)
    file.seek(0)
    return np.asarray(np.lib.format.read_array(file, allow_pickle=False))


def _polygraphy_sets(path: Path) -> list[Arrays]:
    """Read Polygraphy's JSON: a list with a dict for each iteration."""
    try:
        content = read_json(path)
        sets = [content] if isinstance(content, dict) else content
        found = [{name: _from_json(each, path) for name, each in s.items()} for s in sets]
    except (*_DAMAGE, AttributeError, KeyError) as error:
        why = f"it is not whole JSON: {error}" if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(
            f"{path} does not hold Polygraphy's inputs: {why or 'its arrays cannot be read'} "
            "(pickles are never read).",
            f"Write it with `polygraphy run --save-inputs`. Or: {HOW_TO_SAVE}",
        ) from error
    if not found:
        raise InputError(f"{path} holds no input set.", HOW_TO_SAVE)
    return found


def _from_json(value: Any, path: Path) -> Array:
    if not isinstance(value, dict):
        return np.asarray(value)
    text = value["array"]
    # Old releases wrote the bytes as Latin-1 text, and an .npz instead of an .npy.
    is_plain = text.startswith((_NPY.decode("latin-1"), "PK\x03\x04"))
    data = text.encode("latin-1") if is_plain else base64.b64decode(text, validate=True)
    (array,) = _numpy_arrays(io.BytesIO(data), str(path)).values()
    return array


def _onnx_tensor(path: Path) -> Arrays:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        if tensor.external_data:
            raise ValueError("its data lies elsewhere")
        return {tensor.name or NAMELESS: onnx.numpy_helper.to_array(tensor)}
    except (DecodeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a whole ONNX tensor.", HOW_TO_SAVE) from error
