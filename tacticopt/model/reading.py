"""Opening an ONNX file and describing it, or saying why it is not a usable model."""

import hashlib
import math
from collections import Counter
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto

from tacticopt.core.errors import InputError
from tacticopt.core.files import sha256_file, sha256_model
from tacticopt.core.tensors import Dim, ModelInfo, TensorSpec
from tacticopt.model.graph import (
    all_graphs,
    all_nodes,
    all_tensors,
    constants,
    empty,
    strip_weights,
)
from tacticopt.model.projections import has_projections
from tacticopt.model.roles import Roles
from tacticopt.model.weights import weight_files

_EXPORT = "Export the model to ONNX first, for example with torch.onnx.export."
_OTHER_FORMATS = (
    (b"version https://git-lfs", "a Git LFS pointer, not the model itself", "Run: git lfs pull"),
    (b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint", _EXPORT),
    (b"\x80\x02", "a Python pickle, such as a PyTorch checkpoint", _EXPORT),
    (b"ftrt", "a TensorRT engine", "Give the ONNX model that it was built from."),
    (b"ptrt", "a TensorRT engine", "Give the ONNX model that it was built from."),
)
_IO_TYPES = frozenset(
    {"bool", "float16", "float32", "float64"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)
_FLOAT_NAMES: dict[int, str] = {
    TensorProto.FLOAT: "fp32",
    TensorProto.DOUBLE: "fp64",
    TensorProto.FLOAT16: "fp16",
    TensorProto.BFLOAT16: "bf16",
}
_NAMELESS = ("", "?", "-1", "None", "none")


def parse_model(data: bytes, path: Path) -> ModelProto:
    for signature, what, cure in _OTHER_FORMATS:
        if data.startswith(signature):
            raise InputError(f"{path} is {what}.", cure)
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        model = ModelProto()
    if not (model.graph.node and model.graph.output and model.opset_import):
        raise InputError(
            f"{path} is not a whole ONNX model ({len(data)} bytes).",
            "If it was copied or downloaded, do that again. " + _EXPORT,
        )
    return model


def read_model(path: Path) -> ModelInfo:
    data = path.read_bytes()
    model = parse_model(data, path)
    file_sha256 = sha256_file(path)
    weights = weight_files(model, path)
    size_bytes = len(data) + sum((path.parent / name).stat().st_size for name in weights)
    del data
    strip_weights(model)
    graph = model.graph
    roles = Roles(graph)
    # Old exporters list the weights among the inputs.
    stored = {tensor.name for tensor in graph.initializer}
    inputs = tuple(_input_spec(value, roles) for value in graph.input if value.name not in stored)
    if not inputs:
        raise InputError(f"{path} has no inputs.", "Export it with its inputs left variable.")
    return ModelInfo(
        file_name=path.name,
        sha256=sha256_model(file_sha256, path.parent, weights),
        file_sha256=file_sha256,
        graph_sha256=_graph_sha256(model),
        weight_files=weights,
        size_bytes=size_bytes,
        inputs=inputs,
        outputs=tuple(
            TensorSpec(v.name, _dtype(v), _dims(v), selection=roles.selection(v.name))
            for v in graph.output
        ),
        operators=tuple(sorted({node.op_type for node in all_nodes(graph)})),
        precision=_precision(graph),
        quantized=_quantized(graph),
        has_projections=has_projections(model),
    )


def _input_spec(value: ValueInfoProto, roles: Roles) -> TensorSpec:
    dtype, dims = _dtype(value), _dims(value)
    if not value.type.tensor_type.HasField("shape"):
        raise InputError(
            f"Input {value.name!r} does not declare its rank.",
            "Export the model with a shape for it; single dimensions may stay open.",
        )
    if "int" not in dtype:
        return TensorSpec(value.name, dtype, dims)
    is_short = len(dims) <= 1 and all(isinstance(dim, int) for dim in dims)
    holds_shape = is_short and roles.holds_shape(value.name)
    return TensorSpec(value.name, dtype, dims, holds_shape, roles.table_rows(value.name))


def _dtype(value: ValueInfoProto) -> str:
    element = value.type.tensor_type.elem_type
    known = element in onnx.helper.get_all_tensor_dtypes()
    name = onnx.helper.tensor_dtype_to_np_dtype(element).name if known else "unknown"
    if name not in _IO_TYPES:
        raise InputError(
            f"{value.name!r} has the type {onnx.helper.printable_type(value.type) or 'none'}, "
            "which cannot pass in or out of an engine as a NumPy array.",
            "Export the model with float, integer or boolean tensors as inputs and outputs.",
        )
    return str(name)


def _dims(value: ValueInfoProto) -> tuple[Dim, ...]:
    return tuple(
        dim.dim_value
        if dim.dim_value > 0
        else None
        if dim.dim_param in _NAMELESS
        else dim.dim_param
        for dim in value.type.tensor_type.shape.dim
    )


def _graph_sha256(model: ModelProto) -> str:
    """A hash that stays the same when a model is trained further and exported again."""
    bare = GraphProto()
    bare.CopyFrom(model.graph)
    for tensor in all_tensors(bare):
        if tensor.data_type in _FLOAT_NAMES or tensor.external_data:
            empty(tensor)
    for graph in all_graphs(bare):
        graph.ClearField("doc_string")
        for node in graph.node:
            node.ClearField("doc_string")
            node.ClearField("metadata_props")
    opsets = sorted((opset.domain, opset.version) for opset in model.opset_import)
    text = bare.SerializeToString(deterministic=True) + repr(opsets).encode()
    return hashlib.sha256(text).hexdigest()


def _precision(graph: GraphProto) -> str:
    """The type that most of the weights have; failing weights, that of the inputs."""
    elements: Counter[str] = Counter()
    for tensor in all_tensors(graph):
        if tensor.data_type in _FLOAT_NAMES and tensor.dims:
            elements[_FLOAT_NAMES[tensor.data_type]] += math.prod(tensor.dims)
    if not elements:
        types = (value.type.tensor_type.elem_type for value in graph.input)
        elements.update(_FLOAT_NAMES[kind] for kind in types if kind in _FLOAT_NAMES)
    return max(elements, key=elements.__getitem__, default="fp32")


def _quantized(graph: GraphProto) -> str | None:
    stored = {name: t for inner in all_graphs(graph) for name, t in constants(inner).items()}
    kinds = {
        TensorProto.DataType.Name(stored[name].data_type) if name in stored else ""
        for node in all_nodes(graph)
        if node.op_type == "DequantizeLinear"
        for name in node.input
    }
    if not kinds:
        return None
    return "fp8" if any(kind.startswith("FLOAT8") for kind in kinds) else "int8"
