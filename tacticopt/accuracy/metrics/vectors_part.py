"""Finding the vectors in an output: class scores or embeddings."""

import numpy as np

from tacticopt.core.records.tensors import Array


def without_pooled_axes(array: Array) -> Array:
    """[N, C, 1, 1] as [N, C]."""
    while array.ndim > 2 and array.shape[-1] == 1:
        array = array[..., 0]
    return array


def as_rows(array: Array) -> Array:
    """The vectors along the last axis, in float64. An empty array has none."""
    width = array.shape[-1] if array.ndim and array.size else 1
    return array.reshape(-1, width).astype(np.float64, copy=False)
