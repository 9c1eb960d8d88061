"""Scales: TensorRT's symmetric rounding, clipping methods, and SmoothQuant."""

from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx import NodeProto

from tacticopt.core.records.tensors import Array
from tacticopt.model.graph import attributes

DTYPES = {"int8": np.dtype(np.int8), "fp8": np.dtype(ml_dtypes.float8_e4m3fn)}
_LARGEST = {"int8": 127.0, "fp8": 448.0}
# A scale may be stored as FP16, and must stay above zero.
_SMALLEST_SCALE = 2.0**-24

_PERCENTILE = 99.99
_SHARES_OF_PEAK = np.geomspace(1, 1 / 8, 25)

# A channel that is near zero in calibration may be larger on other inputs.
_FAINTEST = 0.01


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


def _maximum(sample: Array, peak: float) -> float:
    return peak


def _percentile(sample: Array, peak: float) -> float:
    # Zeros, as after a ReLU, are exact at any scale.
    magnitudes = np.abs(sample[sample != 0])
    return float(np.percentile(magnitudes, _PERCENTILE)) if magnitudes.size else peak


def _least_squared_error(sample: Array, peak: float) -> float:
    values = sample[sample != 0]

    def squared_error(limit: float) -> float:
        return float(np.square(rounded(values, scale_for(limit, "int8"), "int8") - values).sum())

    return float(min(peak * _SHARES_OF_PEAK, key=squared_error))


# Each takes a random sample of a tensor and its largest magnitude, and returns the limit.
CLIPPINGS: dict[str, Callable[[Array, float], float]] = {
    "max": _maximum,
    "percentile": _percentile,
    "MSE": _least_squared_error,
}


# SmoothQuant (Xiao and others, 2022): move an activation's outlier channels into the weights. x @ W
# equals (x / s) @ (s * W) for a divisor s of each input channel. Weights have a scale for each
# output, and so bear the wider range better than the activation, which has one scale in all.


def smoothing_divisors(
    activation_peaks: Array, weight_peaks: Sequence[Array], alpha: float
) -> Array:
    """Take the peaks by input channel of a tensor, and of each weight that it is multiplied by.

    `alpha` is the share of the imbalance that the weights take. The median divisor is 1, which
    keeps both sides within FP16's range.
    """
    divisors = _floored(activation_peaks) ** alpha / _floored(np.max(weight_peaks, 0)) ** (
        1 - alpha
    )
    return np.asarray(divisors / np.median(divisors), np.float32)


def _floored(peaks: Array) -> Array:
    return np.maximum(peaks, _FAINTEST * peaks.mean()) if peaks.any() else np.ones_like(peaks)
