"""Telling probabilities from other scores."""

from tacticopt.core.tensors import Array

# Rounding may put a probability this far outside 0 to 1. ONNX Runtime's Sigmoid exceeds 1.
SLACK = 1e-3


def are_probabilities(values: Array) -> bool:
    return bool(values.min(initial=0) >= -SLACK and values.max(initial=0) <= 1 + SLACK)
