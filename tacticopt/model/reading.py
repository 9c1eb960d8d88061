"""Opening an ONNX file and describing it, or saying why it is not a usable model."""

import hashlib
import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto

from tacticopt.core.errors import InputError
from tacticopt.core.files import sha256_file, sha256_model
from tacticopt.core.records.tensors import Array, Dim, ModelInfo, TensorSpec
from tacticopt.core.text import format_bytes
from tacticopt.model.formats import HEAD_BYTES, refuse_other_formats
from tacticopt.model.graph import (
    DEFAULT_DOMAINS,
    all_graphs,
    all_nodes,
    all_tensors,
    attributes,
    cast_type,
    empty,
    inferred_types,
    is_shorthand,
    is_small,
    strip_weights,
)
from tacticopt.model.input_roles import InputRoles
from tacticopt.model.ir_model import readers, stored_tensors, to_ir
from tacticopt.model.normalize import decode_model, normalized, refused_spellings
from tacticopt.model.roles import Roles
from tacticopt.model.weights import read_array, weight_files

# The size limit of a protocol buffer.
_LARGEST_FILE = 2 << 30
_OTHERS_CURE = " Or choose other tensors with --outputs."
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
NAMELESS = ("", "?", "-1", "None", "none")

# A pruned model has nearly all its layers pruned, so a few weights tell.
_SAMPLED = 8
_MOST_ELEMENTS = 1 << 24


def read_model(path: Path) -> ModelInfo:
    """Describe a model. `rewrites.applying.describe_model` adds the graph rewrites that match."""
    return read_with_graph(path)[0]


def read_with_graph(path: Path, is_cut: bool = False) -> tuple[ModelInfo, ir.Model]:
    """The description, and the model without its large weights.

    A model that `is_cut` may have outputs that no engine returns, which are left out.
    """
    model = decode_model(_read_whole(path), path)
    spellings, model = refused_spellings(model), normalized(model, path.name)
    file_sha256 = sha256_file(path)
    weights = weight_files(model, path)
    size_bytes = sum((path.parent / name).stat().st_size for name in (path.name, *weights))
    is_pruned = has_sparse_weights(model.graph, path.parent)
    strip_weights(model)
    graph = model.graph
    # Before onnx-ir reads it, which changes how a few things are spelled.
    graph_sha256, has_shorthands = _graph_sha256(model), any(map(is_shorthand, all_nodes(graph)))
    inferred, wired = cache(partial(inferred_types, model)), to_ir(model, path.parent)
    roles, input_roles = Roles(wired, inferred), InputRoles(wired, inferred)
    # Old exporters list the weights among the inputs.
    given = {value.name: value for value in wired.graph.inputs}
    inputs = tuple(_input_spec(v, given[v.name], roles) for v in graph.input if v.name in given)
    if not inputs:
        raise InputError(f"{path} has no inputs.", "Export it with its inputs left variable.")
    info = ModelInfo(
        file_name=path.name,
        sha256=sha256_model(file_sha256, path.parent, weights),
        file_sha256=file_sha256,
        graph_sha256=graph_sha256,
        weight_files=weights,
        size_bytes=size_bytes,
        inputs=tuple(replace(spec, role=input_roles.of(spec)) for spec in inputs),
        outputs=tuple(
            TensorSpec(v.name, _dtype(v, _OTHERS_CURE), _dims(v), selection=roles.selection(result))
            for v, result in zip(graph.output, wired.graph.outputs, strict=True)
            if not is_cut or io_type(v.type.tensor_type.elem_type)
        ),
        operators=tuple(sorted({node.op_type for node in all_nodes(graph)})),
        precision=_precision(wired),
        quantized=_quantized(wired),
        has_shorthands=has_shorthands,
        custom_operators=_custom_operators(graph),
        has_halves=_has_halves(graph),
        has_sparse_weights=is_pruned,
        refused_spellings=spellings,
    )
    return info, wired


def _read_whole(path: Path) -> bytes:
    """Read the file. A huge checkpoint is refused by its first bytes, before being loaded."""
    with path.open("rb") as file:
        refuse_other_formats(file.read(HEAD_BYTES), path)
    if (size := path.stat().st_size) >= _LARGEST_FILE:
        raise InputError(
            f"{path} has {format_bytes(size)}, and an ONNX file holds less than 2 GiB.",
            "Save the model with save_as_external_data=True, and give its small .onnx file.",
        )
    return path.read_bytes()


def _input_spec(value: ValueInfoProto, tensor: ir.Value, roles: Roles) -> TensorSpec:
    dtype, dims = _dtype(value), _dims(value)
    if not value.type.tensor_type.HasField("shape"):
        raise InputError(
            f"Input {value.name!r} does not declare its rank.",
            "Export the model with a shape for it; single dimensions may stay open.",
        )
    if "int" not in dtype:
        return TensorSpec(value.name, dtype, dims)
    is_short = len(dims) <= 1 and all(isinstance(dim, int) for dim in dims)
    holds_shape = is_short and roles.holds_shape(tensor)
    return TensorSpec(value.name, dtype, dims, holds_shape, roles.table_rows(tensor))


def io_type(element: int) -> str | None:
    """NumPy's name of the type, if an engine can take and return it."""
    known = element in onnx.helper.get_all_tensor_dtypes()
    name = onnx.helper.tensor_dtype_to_np_dtype(element).name if known else None
    return name if name in _IO_TYPES else None


def _dtype(value: ValueInfoProto, further_cure: str = "") -> str:
    name = io_type(value.type.tensor_type.elem_type)
    if not value.type.ByteSize():
        raise InputError(
            f"{value.name!r} does not declare its type.",
            "Declare it with onnx.helper.make_tensor_value_info.",
        )
    if name is None:
        raise InputError(
            f"{value.name!r} has the type {_type_name(value)}, "
            "which cannot pass in or out of an engine as a NumPy array.",
            "Export the model with float, integer or boolean tensors as inputs and outputs."
            + further_cure,
        )
    return name


def _type_name(value: ValueInfoProto) -> str:
    kind, element = value.type.WhichOneof("value"), value.type.tensor_type.elem_type
    if kind == "tensor_type" and element in TensorProto.DataType.values():
        return str(TensorProto.DataType.Name(element)).lower()
    return str(kind or "none").removesuffix("_type")


def _dims(value: ValueInfoProto) -> tuple[Dim, ...]:
    return tuple(
        dim.dim_value
        if dim.dim_value > 0
        else None
        if dim.dim_param in NAMELESS or not isinstance(dim.dim_param, str)
        else dim.dim_param
        for dim in value.type.tensor_type.shape.dim
    )


def _custom_operators(graph: GraphProto) -> tuple[str, ...]:
    used = {("" if n.domain in DEFAULT_DOMAINS else n.domain, n.op_type) for n in all_nodes(graph)}
    return tuple(
        f"{domain}::{name}" for domain, name in sorted(used) if domain or not onnx.defs.has(name)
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


def _precision(model: ir.Model) -> str:
    """Return the type in which most weights are used, or the inputs' type if there are none."""
    elements: Counter[str] = Counter()
    for value, tensor in stored_tensors(model).items():
        nodes = (node for node, _ in readers([value]) if node.op_type != "Identity")
        # Weights may be stored in FP16 only to halve the file.
        kinds = {attributes(n).get("to") if n.op_type == "Cast" else tensor.dtype for n in nodes}
        if tensor.dtype in _FLOAT_NAMES and len(tensor.shape):
            for kind in _FLOAT_NAMES.keys() & kinds:
                elements[_FLOAT_NAMES[kind]] += tensor.size
    if not elements:
        types = (value.dtype for value in model.graph.inputs)
        elements.update(_FLOAT_NAMES[kind] for kind in types if kind and kind in _FLOAT_NAMES)
    return max(elements, key=elements.__getitem__, default="fp32")


def _has_halves(graph: GraphProto) -> bool:
    types = {*map(cast_type, all_nodes(graph)), *(each.data_type for each in all_tensors(graph))}
    return not types.isdisjoint((TensorProto.FLOAT16, TensorProto.BFLOAT16))


def _quantized(model: ir.Model) -> str | None:
    stored = stored_tensors(model)
    kinds = {
        stored[value].dtype.name if value in stored else ""
        for node in model.graph.all_nodes()
        if node.op_type == "DequantizeLinear"
        for value in node.inputs
    }
    if not kinds:
        return None
    # FP4 comes first, since its scales are FP8.
    marks = {"fp4": "FLOAT4", "fp8": "FLOAT8", "int4": "INT4"}
    return next((name for name, mark in marks.items() if any(mark in k for k in kinds)), "int8")


def has_sparse_weights(graph: GraphProto, folder: Path) -> bool:
    large = (tensor for tensor in all_tensors(graph) if not is_small(tensor))
    weights = [t for t in large if len(t.dims) >= 2 and math.prod(t.dims) <= _MOST_ELEMENTS]
    for tensor in weights[:: math.ceil(len(weights) / _SAMPLED) or 1]:
        # A malformed tensor is for the back end to refuse, by name.
        with suppress(ValueError, TypeError, KeyError):
            if _is_two_of_four(read_array(tensor, folder)):
                return True
    return False


def _is_two_of_four(weight: Array) -> bool:
    # A mask or an identity matrix is sparser than pruning makes a weight.
    if not weight.size / 4 <= np.count_nonzero(weight) <= weight.size / 2:
        return False
    # The input channels are axis 1 of a convolution's or a Gemm's weight, and axis 0 of a MatMul's.
    rows = (np.moveaxis(weight != 0, axis, -1) for axis in (0, 1) if not weight.shape[axis] % 4)
    return any(each.reshape(-1, 4).sum(axis=1).max() <= 2 for each in rows)
