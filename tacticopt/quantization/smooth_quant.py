"""SmoothQuant (Xiao and others, 2022): move an activation's outlier channels into the weights.

x @ W equals (x / s) @ (s * W) for a divisor s of each input channel. Weights have a scale for each
output, and so bear the wider range better than the activation, which has one scale in all.
"""

from collections.abc import Sequence

import numpy as np

from tacticopt.core.records.tensors import Array

# A channel that is near zero in calibration may be larger on other inputs.
_FAINTEST = 0.01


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
