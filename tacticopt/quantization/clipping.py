"""Calibration methods: how much of an activation's range its INT8 scale covers."""

from collections.abc import Callable

import numpy as np

from tacticopt.core.records.tensors import Array
from tacticopt.quantization.scales import rounded, scale_for

_PERCENTILE = 99.99
_SHARES_OF_PEAK = np.geomspace(1, 1 / 8, 25)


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
