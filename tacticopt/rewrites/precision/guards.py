"""Preparing a model for a lower precision, whether casts or a builder flag will bring it."""

from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
from onnx import ModelProto, NodeProto, TensorProto, helper

from tacticopt.model.graph import drop_unread
from tacticopt.model.node_names import read_with_node_names
from tacticopt.model.weights import WeightPool
from tacticopt.rewrites.precision.angles import angle_nodes
from tacticopt.rewrites.precision.constants import ExtremeConstants
from tacticopt.rewrites.precision.dataflow import Dataflow, key, kind
from tacticopt.rewrites.precision.grids import grid_nodes
from tacticopt.rewrites.precision.indices import Indices
from tacticopt.rewrites.precision.known_values import KnownValues
from tacticopt.rewrites.precision.magnitudes import Magnitudes
from tacticopt.rewrites.precision.masks import clamp_masks
from tacticopt.rewrites.precision.powers import power_nodes
from tacticopt.rewrites.precision.variances import variance_nodes

TYPES: dict[str, int] = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
# Three masks and the scores can be added up without an overflow.
_MASK_LIMITS = {"fp16": 2e4, "bf16": 1e37}
# The key in a node's metadata.
_MARK = "tacticopt.needs_fp32"


@dataclass(frozen=True)
class Guards:
    flow: Dataflow
    has_masks: bool
    # The keys of the nodes that must compute in FP32.
    in_fp32: set[str]


def guard(model: ModelProto, folder: Path, precision: str) -> Guards:
    """Clamps the model's masks in place, and finds the nodes that `precision` would spoil."""
    flow = Dataflow(model)
    if casts := [node for node in flow.nodes if _casts_like_fp32(node, flow)]:
        for node in casts:
            _state_type(node)
        flow = Dataflow(model)
    values = KnownValues(flow, folder)
    sizes = Magnitudes(flow, values)
    if has_masks := clamp_masks(flow, values, sizes, _MASK_LIMITS[precision]):
        flow = Dataflow(model)
        values = KnownValues(flow, folder)
        sizes = Magnitudes(flow, values)
    limits = ml_dtypes.finfo(helper.tensor_dtype_to_np_dtype(TYPES[precision]))
    extremes = ExtremeConstants(flow, values, sizes, float(limits.tiny), float(limits.max))
    indices = Indices(flow, values, sizes, whole=2 / float(limits.eps))
    variances = variance_nodes(flow, values)
    in_fp32 = variances.union(
        extremes.needing_fp32(),
        indices.needing_fp32(),
        angle_nodes(flow),
        grid_nodes(flow, values),
        power_nodes(flow, values, variances),
    )
    return Guards(flow, has_masks, in_fp32)


def mark_guards(source: Path, destination: Path, precision: str) -> bool:
    """For a builder that lowers by itself. Whether there was anything to write into the pool."""
    model = read_with_node_names(source)
    guards = guard(model, source.parent, precision)
    if not (guards.has_masks or guards.in_fp32):
        return False
    for node in guards.flow.nodes:
        if key(node) in guards.in_fp32:
            node.metadata_props.add(key=_MARK, value=precision)
    drop_unread(model.graph)
    WeightPool(destination.parent).save(model, source.parent, destination)
    return True


def guarded_nodes(path: Path, precision: str) -> list[str]:
    """The names of the nodes that work on the model's inputs and must do so in FP32."""
    guards = guard(read_with_node_names(path), path.parent, precision)
    kept = guards.in_fp32 & guards.flow.data
    return [node.name or key(node) for node in guards.flow.nodes if key(node) in kept]


def is_marked(node: NodeProto) -> bool:
    return any(each.key == _MARK for each in node.metadata_props)


def _casts_like_fp32(node: NodeProto, flow: Dataflow) -> bool:
    return kind(node) == "CastLike" and key(node) in flow.floats


def _state_type(node: NodeProto) -> None:
    """Otherwise a constant that is cast like an activation would pass for one."""
    node.op_type = "Cast"
    del node.input[1:]
    node.attribute.append(helper.make_attribute("to", TensorProto.FLOAT))
