"""Telling probabilities from other scores."""

import numpy as np

from tacticopt.core.records.tensors import Array

# Rounding may put a probability this far outside 0 to 1. ONNX Runtime's Sigmoid exceeds 1.
SLACK = 1e-3


def are_probabilities(values: Array) -> bool:
    return bool(values.min(initial=0) >= -SLACK and values.max(initial=0) <= 1 + SLACK)


def are_distributions(scores: Array, axis: int = -1) -> bool:
    """Whether a softmax along the axis made these scores, or its logarithm."""
    if scores.size == 0 or scores.shape[axis] < 2 or not scores.max() <= 1 + SLACK:
        return False
    shares = scores if are_probabilities(scores) else np.exp(scores)
    return bool(np.abs(shares.sum(axis=axis, dtype=np.float32) - 1).max() <= 1e-2)
