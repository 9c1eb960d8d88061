"""Recognizing 2:4 structured sparsity: at most two of every four input channels have a weight."""

import math
from contextlib import suppress
from pathlib import Path

import numpy as np
from onnx import GraphProto

from tacticopt.core.records.tensors import Array
from tacticopt.model.graph import all_tensors, is_small
from tacticopt.model.weights import read_array

# A pruned model has nearly all its layers pruned, so a few weights tell.
_SAMPLED = 8
_MOST_ELEMENTS = 1 << 24


def has_sparse_weights(graph: GraphProto, folder: Path) -> bool:
    large = (tensor for tensor in all_tensors(graph) if not is_small(tensor))
    weights = [t for t in large if len(t.dims) >= 2 and math.prod(t.dims) <= _MOST_ELEMENTS]
    for tensor in weights[:: math.ceil(len(weights) / _SAMPLED) or 1]:
        # A malformed tensor is for the back end to refuse, by name.
        with suppress(ValueError, TypeError, KeyError):
            if _is_two_of_four(read_array(tensor, folder)):
                return True
    return False


def _is_two_of_four(weight: Array) -> bool:
    # A mask or an identity matrix is sparser than pruning makes a weight.
    if not weight.size / 4 <= np.count_nonzero(weight) <= weight.size / 2:
        return False
    # The input channels are axis 1 of a convolution's or a Gemm's weight, and axis 0 of a MatMul's.
    rows = (np.moveaxis(weight != 0, axis, -1) for axis in (0, 1) if not weight.shape[axis] % 4)
    return any(each.reshape(-1, 4).sum(axis=1).max() <= 2 for each in rows)
