"""The size limit for a tensor. Far above what models take, so that only a typo reaches it."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from tacticopt.core.errors import InputError
from tacticopt.core.tensors import Shape, ShapeRange, TensorSpec, accepted_range, format_shape

LARGEST_TENSOR_GIB = 16


def check_tensor_bytes(what: str, shape: Shape, dtype: DTypeLike) -> None:
    if math.prod(shape) * np.dtype(dtype).itemsize > LARGEST_TENSOR_GIB << 30:
        raise InputError(
            f"{what} at {format_shape(shape)} is larger than {LARGEST_TENSOR_GIB} GiB.",
            "Check the shapes for a typing error.",
        )


def check_input_sizes(specs: Sequence[TensorSpec], ranges: dict[str, ShapeRange]) -> None:
    """Check each input at its maximum shape, for which an engine allocates memory."""
    for spec in specs:
        largest = accepted_range(spec, ranges).max
        check_tensor_bytes(f"Input {spec.name!r}", largest, spec.dtype)
