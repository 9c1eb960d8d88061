"""Identifying a file that is not an ONNX model, for a useful error message."""

import re
from pathlib import Path

from tacticopt.core.errors import InputError

HEAD_BYTES = 64 << 10
LFS_POINTER = b"version https://git-lfs"

_EXPORT = "Export the model to ONNX first, for example with torch.onnx.export."
_FROM_TENSORFLOW = "Convert the TensorFlow model to ONNX first, for example with tf2onnx."
_ORIGINAL = "Give the ONNX model that it was made from."
_CAFFE = "a Caffe model, which TensorRT no longer reads", "Convert it to ONNX first."
_ENGINE = "a TensorRT engine", f"{_ORIGINAL} To time the engine itself, use `tacticopt bench`."
_TEXT = "an ONNX model as text", "Save it as binary: onnx.save(onnx.load(PATH), 'model.onnx')"
_PICKLE = "a Python pickle, such as a PyTorch checkpoint", _EXPORT
_CHECKPOINT = "a PyTorch checkpoint", _EXPORT

# Magic bytes at the start of the file. None of these can begin an ONNX model.
_BY_CONTENT = (
    (re.escape(LFS_POINTER), ("a Git LFS pointer, not the model itself", "Run: git lfs pull")),
    (rb"PK\x03\x04.{26}[^\0]{0,255}(data\.pkl|/data/|archive_format)", _CHECKPOINT),
    (rb"PK\x03\x04", ("a zip archive, such as a PyTorch checkpoint", f"Unpack it. {_EXPORT}")),
    (rb"\x1f\x8b|\xfd7zXZ|BZh|.{257}ustar", ("an archive", "Unpack it, and give the .onnx file.")),
    (rb"\x80[\x02-\x05]", _PICKLE),
    # Ultralytics puts a length and that much JSON in front.
    (rb'(.{2}\0\0\{".*\})?[fpv]trt', _ENGINE),
    (rb'.{4}\0{4}\{"', ("a safetensors file, which holds weights but no graph", _EXPORT)),
    (rb"GGUF", ("a GGUF model", _EXPORT)),
    (rb"\x89HDF", ("an HDF5 file, such as a Keras model", _FROM_TENSORFLOW)),
    (rb".{4}TFL3", ("a TensorFlow Lite model", _FROM_TENSORFLOW)),
    (rb".{4}ORTM", ("in ONNX Runtime's own format", _ORIGINAL)),
    (rb"\x93NUMPY", ("a NumPy array", "Give the model first, and arrays with --inputs.")),
    (
        rb"(?i)\s*<(!doctype html|html)",
        ("a web page", "Download the file itself, by the page's raw or download link."),
    ),
    (rb'\s*[{<]?\s*"?ir_?[vV]ersion"?\s*:', _TEXT),
)
# These are protocol buffers too, or text, and have no signature.
_BY_SUFFIX = {
    ".uff": ("a UFF model, which TensorRT no longer reads", _FROM_TENSORFLOW),
    ".pb": ("a TensorFlow graph, or a cut ONNX model", _FROM_TENSORFLOW),
    **dict.fromkeys((".caffemodel", ".prototxt"), _CAFFE),
    **dict.fromkeys((".engine", ".plan", ".trt"), _ENGINE),
    **dict.fromkeys((".pt", ".pth", ".ckpt"), _CHECKPOINT),
    **dict.fromkeys(
        (".onnx_data", ".data"), ("a file of weights", "Give the .onnx file beside it.")
    ),
}


def refuse_other_formats(head: bytes, path: Path) -> None:
    # An ONNX model starts with its IR version. Its later bytes could match a pattern by chance.
    if head.startswith(b"\x08") and head[1:2] < b"\x20" and head[2:3] != b"\0":
        return
    for pattern, (what, cure) in _BY_CONTENT:
        if re.match(pattern, head, re.DOTALL):
            raise InputError(f"{path} is {what}.", cure)


def not_onnx(path: Path, size: int) -> InputError:
    """Return the error for a file that did not parse."""
    if size and (known := _BY_SUFFIX.get(path.suffix.lower())):
        return InputError(f"{path} is not ONNX. By its name, it is {known[0]}.", known[1])
    return InputError(
        f"{path} is {'not a whole ONNX model' if size else 'empty'} ({size} bytes).",
        f"If it was copied or downloaded, do that again. {_EXPORT}",
    )
