"""Fitting a model to its reader: a copy for a parser that refuses the file, or at a higher opset.

No copy mends the quantization that ONNX Runtime's quantizers write, so that is only recognized.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx.version_converter
import onnx_ir as ir
from onnx import ModelProto, TensorProto, version_converter

from tacticopt.core.errors import BackendError
from tacticopt.model.graph import (
    DEFAULT_DOMAINS,
    all_nodes,
    all_tensors,
    attributes,
    opset_of,
)
from tacticopt.model.ir_model import Stored, read_ir, stored_tensors
from tacticopt.model.node_names import read_with_node_names
from tacticopt.model.normalize import OLDEST_PARSED_OPSET, parse_model
from tacticopt.model.trt8_workarounds import with_workarounds
from tacticopt.model.weights import WeightPool, is_external

# From this IR version on, initializers need not be listed among the inputs.
_OLDEST_IR = 4

# The first opset in which Clip's bounds and Pad's value are inputs.
_BOUNDS_AS_INPUTS = 11

_PAIR = ("QuantizeLinear", "DequantizeLinear")
_UNREAD_TYPES: dict[int, str] = {
    TensorProto.UINT8: "uint8 values",
    TensorProto.UINT4: "uint4 values",
    TensorProto.INT16: "16-bit integers",
    TensorProto.UINT16: "16-bit integers",
}


class CompatibleModel(NamedTuple):
    data: bytes
    # The folder to which the external data locations are relative.
    folder: Path


def make_compatible(path: Path) -> CompatibleModel:
    """Return an equivalent model that more parsers accept.

    Local functions are inlined, nodes sorted, the TensorRT 8 workarounds applied, the opset and IR
    version set to the oldest that fit, and symbolic links to external data resolved.
    """
    model = with_workarounds(parse_model(path.read_bytes(), path), path.parent)
    with suppress(onnx.defs.SchemaError, onnx.version_converter.ConvertError, RuntimeError):
        model = _with_oldest_versions(model)
    folder = _follow_links(model, path.parent)
    return CompatibleModel(model.SerializeToString(), folder)


def _with_oldest_versions(model: ModelProto) -> ModelProto:
    """Use the oldest opset and IR version that keep every operator's meaning.

    The onnx package stamps each model with its newest versions, which runtimes support months
    later.
    """
    opsets = [opset for opset in model.opset_import if opset.domain in DEFAULT_DOMAINS]
    # Operator semantics are unknown for an opset that is newer than the onnx package.
    if not opsets or (given := opsets[0].version) > onnx.defs.onnx_opset_version():
        return model
    operators = {n.op_type for n in all_nodes(model.graph) if n.domain in DEFAULT_DOMAINS}
    last_changes = [onnx.defs.get_schema(name, given).since_version for name in operators]
    version = max([OLDEST_PARSED_OPSET, *last_changes])
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    model.ir_version = max(_OLDEST_IR, min(model.ir_version, needed))
    if given < version:
        return onnx.version_converter.convert_version(model, version)
    for opset in opsets:
        opset.version = version
    return model


def _follow_links(model: ModelProto, folder: Path) -> Path:
    tensors = filter(is_external, all_tensors(model.graph))
    entries = [each for t in tensors for each in t.external_data if each.key == "location"]
    files = {name: (folder / name).resolve() for name in {entry.value for entry in entries}}
    common = Path(os.path.commonpath([file.parent for file in files.values()] or [folder]))
    for entry in entries:
        entry.value = files[entry.value].relative_to(common).as_posix()
    return common


def at_least(model: ModelProto, opset: int) -> ModelProto:
    # From version 4 on, weights need not be listed among the inputs.
    model.ir_version = max(model.ir_version, 4)
    if opset_of(model) >= opset:
        return model
    try:
        return version_converter.convert_version(model, opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise BackendError(
            f"The model cannot be raised to opset {opset}, which quantizing needs: {error}",
            f"Export it with opset {opset} or later.",
        ) from error


def with_bounds_as_inputs(source: Path, destination: Path) -> bool:
    """ONNX's converter makes these inputs FP32, so it must run before the nodes are lowered."""
    model = read_with_node_names(source)
    if opset_of(model) >= _BOUNDS_AS_INPUTS:
        return False
    raised = at_least(model, _BOUNDS_AS_INPUTS)
    WeightPool(destination.parent).save(raised, source.parent, destination)
    return True


def unreadable_forms(path: Path) -> list[str]:
    """What the model's Q/DQ nodes have that TensorRT refuses, in words."""
    stored = stored_tensors(model := read_ir(path))
    nodes = (node for node in model.graph.all_nodes() if node.op_type in _PAIR)
    return sorted({form for node in nodes for form in _forms(node, stored)})


def _forms(node: ir.Node, stored: Stored) -> Iterator[str]:
    values, _, zero_point = (stored.get(value) for value in [*node.inputs, None][:3])
    types = [tensor.dtype for tensor in (values, zero_point) if tensor]
    yield from (_UNREAD_TYPES[each] for each in types if each in _UNREAD_TYPES)
    if zero_point and zero_point.numpy().astype(np.float32).any():
        yield "zero points other than 0"
    if stated := _UNREAD_TYPES.get(attributes(node).get("output_dtype", 0)):
        yield stated
