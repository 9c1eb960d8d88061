"""Synthetic inputs: random, but valid for the way that the graph uses each input."""

import math
from collections.abc import Sequence

import numpy as np

from tacticopt.core.input_types import to_model
from tacticopt.core.interface import PixelSpec, channels_last
from tacticopt.core.tensors import (
    Array,
    Arrays,
    Shape,
    ShapeRange,
    TensorSpec,
    accepted_range,
)
from tacticopt.data.limits import check_input_sizes

_SETS = 3
_LARGE_SET = 1 << 20


def make_inputs(
    specs: Sequence[TensorSpec], ranges: dict[str, ShapeRange], sets: int | None = None
) -> list[Arrays]:
    """Make sets at the optimum shapes. The seed is fixed, so a resumed search judges alike."""
    check_input_sizes(specs, ranges)
    random = np.random.default_rng(0)
    return [
        {spec.name: _make(spec, ranges, index, random).astype(spec.dtype) for spec in specs}
        for index in range(sets or _sets_needed(specs, ranges))
    ]


def _sets_needed(specs: Sequence[TensorSpec], ranges: dict[str, ShapeRange]) -> int:
    """Return the number of sets.

    One large batch of noise tests as much as several, and its reference is quicker to compute.
    """
    shapes = [accepted_range(spec, ranges).opt for spec in specs]
    is_noise = all(s.dtype.startswith("float") and "mask" not in s.name.lower() for s in specs)
    is_batch = all(len(shape) > 1 and shape[0] >= _SETS for shape in shapes)
    return 1 if is_noise and is_batch and sum(map(math.prod, shapes)) > _LARGE_SET else _SETS


def _make(
    spec: TensorSpec, ranges: dict[str, ShapeRange], index: int, random: np.random.Generator
) -> Array:
    shape = accepted_range(spec, ranges).opt
    name = spec.name.lower()
    if spec.holds_shape:
        return np.reshape(ranges[spec.name].opt, shape)
    if isinstance(spec, PixelSpec):
        shape = channels_last(shape) if spec.pixels.is_transposed else shape
        return to_model(random.integers(0, 256, shape, np.uint8), spec.pixels, spec.dtype)
    if spec.dtype == "bool" and math.prod(shape) == 1:
        # A boolean scalar alternates, so that both branches run.
        return np.full(shape, index % 2 == 0)
    if spec.dtype == "bool" and "pad" in name:
        return ~_mask(shape, index)
    if spec.dtype == "bool" or ("mask" in name and shape):
        return _mask(shape, index)
    if spec.dtype.startswith("float"):
        return np.asarray(random.standard_normal(shape, dtype=np.float32))
    limits = np.iinfo(spec.dtype)
    if spec.table_rows:
        return np.asarray(random.integers(0, min(spec.table_rows, limits.max + 1), shape))
    if limits.bits == 8:
        return np.asarray(random.integers(limits.min, limits.max + 1, shape))
    # A count, a length or an index: 1 is safe for a lone number, 0 and 1 for many.
    return np.asarray(random.integers(0, 2, shape)) if len(shape) > 1 else np.ones(shape)


def _mask(shape: Shape, index: int) -> Array:
    """Make a padding mask: all ones in the first set, and more trailing zeros in later sets."""
    length = shape[-1]
    kept = max(1, length - index * length // 4)
    return np.broadcast_to(np.arange(length) < kept, shape).copy()
