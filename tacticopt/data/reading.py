"""Limits on inputs. Far above what models take, so that only a mistake reaches one."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import (
    Shape,
    ShapeRange,
    TensorSpec,
    accepted_range,
    format_shape,
)

LARGEST_TENSOR_GIB = 16
LONGEST_PICTURE_SIDE = 100_000
# For a user's preprocessing, which may scale the short side up and the long one with it.
THINNEST_PICTURE = 1000
DEEPEST_NESTING = 100
LARGEST_YAML_KIB = 1024
MOST_YAML_ALIASES = 16
LONGEST_LOADER = 10_000_000
# What a loader may yield without a length, or beyond the one that it states.
MOST_UNANNOUNCED_ITEMS = 100_000
MOST_UNANNOUNCED_GIB = 4


def too_deeply_nested(path: Path) -> InputError:
    return InputError(
        f"{path} is nested more than {DEEPEST_NESTING} levels deep, which is the limit.",
        "Check that it is the right file, and write it again.",
    )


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
