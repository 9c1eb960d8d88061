"""Preparing a model for a lower precision, whether casts or a builder flag will bring it."""

from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import onnx_ir as ir
from onnx import ModelProto, NodeProto

from tacticopt.model.element_types import element_types, float_tensors
from tacticopt.model.ir_model import Tensor, as_written, drop_unread_constants, save_ir
from tacticopt.model.node_names import read_with_node_names
from tacticopt.rewrites.precision.constants import ExtremeConstants, clamp_masks
from tacticopt.rewrites.precision.dataflow import Dataflow, key, kind
from tacticopt.rewrites.precision.indices import Indices
from tacticopt.rewrites.precision.magnitudes import KnownValues, Magnitudes
from tacticopt.rewrites.precision.positions import angle_nodes, grid_nodes
from tacticopt.rewrites.precision.powers import power_nodes, variance_nodes

TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
# Three masks and the scores can be added up without an overflow.
_MASK_LIMITS = {"fp16": 2e4, "bf16": 1e37}
# The key in a node's metadata.
_MARK = "tacticopt.needs_fp32"


@dataclass(frozen=True)
class Guards:
    flow: Dataflow
    has_masks: bool
    # The keys of the nodes that must compute in FP32.
    in_fp32: set[Tensor]


def guard(proto: ModelProto, folder: Path, precision: str, is_typed: bool = False) -> Guards:
    """The model with its masks clamped, and the nodes that `precision` would spoil.

    An older, weakly typed TensorRT fuses few patterns, so its attention gets no further node.
    """
    types = element_types(proto)
    floats, model = float_tensors(proto, types), as_written(proto, folder)
    flow = Dataflow(model, types, floats)
    if casts := [node for node in flow.nodes if _casts_like_fp32(node, flow)]:
        for node in casts:
            _state_type(node)
        flow = Dataflow(model, types, floats)
    values = KnownValues(flow)
    sizes = Magnitudes(flow, values)
    if has_masks := clamp_masks(flow, values, sizes, _MASK_LIMITS[precision], is_typed):
        flow = Dataflow(model, types, floats)
        values = KnownValues(flow)
        sizes = Magnitudes(flow, values)
    limits = ml_dtypes.finfo(TYPES[precision].numpy())
    extremes = ExtremeConstants(flow, values, sizes, float(limits.tiny), float(limits.max))
    indices = Indices(flow, values, sizes, whole=2 / float(limits.eps))
    variances = variance_nodes(flow, values)
    in_fp32 = variances.union(
        (key(node) for node in flow.nodes if _MARK in node.metadata_props),
        extremes.needing_fp32(),
        indices.needing_fp32(),
        angle_nodes(flow),
        grid_nodes(flow, values),
        power_nodes(flow, values, variances),
    )
    return Guards(flow, has_masks, in_fp32)


def mark_guards(source: Path, destination: Path, precision: str) -> bool:
    """For a builder that lowers by itself. Whether there was anything to write into the pool."""
    guards = guard(read_with_node_names(source), source.parent, precision)
    if not (guards.has_masks or guards.in_fp32):
        return False
    for node in guards.flow.nodes:
        if key(node) in guards.in_fp32:
            mark(node, precision)
    drop_unread_constants(guards.flow.model)
    save_ir(guards.flow.model, source.parent, destination)
    return True


def guarded_nodes(path: Path, precision: str) -> list[str]:
    """The names of the nodes that work on the model's inputs and must do so in FP32."""
    guards = guard(read_with_node_names(path), path.parent, precision)
    kept = guards.in_fp32 & guards.flow.data
    nodes = (node for node in guards.flow.nodes if key(node) in kept)
    return [node.name or node.outputs[0].name or node.op_type for node in nodes]


def mark(node: ir.Node, against: str = "fp16") -> None:
    node.metadata_props[_MARK] = against


def is_marked(node: NodeProto) -> bool:
    return any(each.key == _MARK for each in node.metadata_props)


def _casts_like_fp32(node: ir.Node, flow: Dataflow) -> bool:
    return kind(node) == "CastLike" and key(node) in flow.floats


def _state_type(node: ir.Node) -> None:
    """Otherwise a constant that is cast like an activation would pass for one."""
    node.op_type = "Cast"
    node.resize_inputs(1)
    node.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)
