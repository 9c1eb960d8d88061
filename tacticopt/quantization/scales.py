"""Symmetric rounding to INT8 and FP8, as TensorRT does it."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx import NodeProto

from tacticopt.core.records.tensors import Array
from tacticopt.model.nodes import attributes

DTYPES = {"int8": np.dtype(np.int8), "fp8": np.dtype(ml_dtypes.float8_e4m3fn)}
_LARGEST = {"int8": 127.0, "fp8": 448.0}
# A scale may be stored as FP16, and must stay above zero.
_SMALLEST_SCALE = 2.0**-24


def scale_for(limit: Array | float, kind: str) -> Array:
    return np.asarray(np.maximum(np.asarray(limit, np.float32) / _LARGEST[kind], _SMALLEST_SCALE))


def rounded(values: Array, scale: Array, kind: str) -> Array:
    steps = np.clip(values / scale, -_LARGEST[kind], _LARGEST[kind])
    kept = np.rint(steps) if kind == "int8" else steps.astype(DTYPES[kind]).astype(np.float32)
    return np.asarray(kept * scale)


def balanced(rows: Array, means: Array) -> Array:
    """Bias-aware rounding: round each row of weights so that its errors cancel on the mean input.

    Where round-to-nearest leaves a bias, the weights closest to a tie are rounded the other way
    until the bias is gone.
    """
    nearest = np.rint(rows)
    errors = nearest - rows
    flips, sums = -np.sign(errors), (errors * means).sum(axis=1, keepdims=True)
    helps = (flips * means * sums < 0) & (np.abs(nearest + flips) <= _LARGEST["int8"])
    costs = np.divide(
        1 - 2 * np.abs(errors), np.abs(means), np.full_like(rows, np.inf), where=helps
    )
    order = costs.argsort(axis=1)
    effects = np.take_along_axis(flips * means * helps, order, axis=1).cumsum(axis=1)
    counts = np.abs(np.hstack([sums, sums + effects])).argmin(axis=1, keepdims=True)
    is_flipped = np.empty(rows.shape, bool)
    np.put_along_axis(is_flipped, order, np.arange(rows.shape[1]) < counts, axis=1)
    return np.asarray(nearest + flips * is_flipped)


def output_axis(node: NodeProto | ir.Node) -> int:
    """The axis of a node's weight that runs over its output channels."""
    return 0 if node.op_type == "Conv" or attributes(node).get("transB") else 1
