"""Synthetic inputs: random, but valid and plausible for the way that the graph uses each input."""

import math
from collections.abc import Sequence

import numpy as np

from tacticopt.core.records.input_types import to_model
from tacticopt.core.records.interface import PixelSpec, channels_last, picture_channels
from tacticopt.core.records.tensors import (
    Array,
    Arrays,
    InputRole,
    Shape,
    ShapeRange,
    TensorSpec,
    accepted_range,
)
from tacticopt.data.plausible import Plausible
from tacticopt.data.reading import check_input_sizes
from tacticopt.data.signals import Character, pixels, signal, with_peaks

# The first set is the one that is timed.
_CHARACTERS: tuple[Character, ...] = ("noise", "loud", "quiet")
_LARGE_SET = 1 << 20
# So few floats, such as a camera's matrix, are settings, which are never loud or quiet.
_MOST_SETTINGS = 16
# Nothing can underflow in these, and beside a bias a quiet input would only be rounded away.
_NEVER_QUIET = ("biased", "peaked")
_FULL_SAMPLE = 1 << 15


def make_inputs(
    specs: Sequence[TensorSpec], ranges: dict[str, ShapeRange], sets: int | None = None
) -> list[Arrays]:
    """Make sets at the optimum shapes. The seed is fixed, so a resumed search judges alike."""
    check_input_sizes(specs, ranges)
    maker = _Maker(specs, ranges)
    if sets or not _is_large_batch(specs, ranges):
        return [maker.make(index) for index in range(sets or len(_CHARACTERS))]
    # The rows of a large batch test as much as several sets, and its reference is quicker.
    mixed, loud = maker.make(0), maker.make(1)
    for name, rows in mixed.items():
        rows[2::3] = loud[name][2::3]
    # Beside other rows, the errors of a quiet one would be too small to count.
    is_never_quiet = all(spec.role and spec.role.kind in _NEVER_QUIET for spec in specs)
    return [mixed] if is_never_quiet else [mixed, maker.make(2)]


def _is_large_batch(specs: Sequence[TensorSpec], ranges: dict[str, ShapeRange]) -> bool:
    shapes = [accepted_range(spec, ranges).opt for spec in specs]
    is_signal = all(s.dtype.startswith("float") and "mask" not in s.name.lower() for s in specs)
    is_batch = all(len(shape) > 1 and shape[0] >= len(_CHARACTERS) for shape in shapes)
    return is_signal and is_batch and sum(map(math.prod, shapes)) > _LARGE_SET


class _Maker:
    def __init__(self, specs: Sequence[TensorSpec], ranges: dict[str, ShapeRange]) -> None:
        self._specs = specs
        self._ranges = ranges
        self._shapes = {spec.name: accepted_range(spec, ranges).opt for spec in specs}
        self._plausible = Plausible({spec.name: spec for spec in specs}, self._shapes)
        self._random = np.random.default_rng(0)

    def make(self, index: int) -> Arrays:
        return {s.name: self._values(s, index).astype(s.dtype, order="C") for s in self._specs}

    def _values(self, spec: TensorSpec, index: int) -> Array:
        shape, name, random = self._shapes[spec.name], spec.name.lower(), self._random
        is_signal = math.prod(shape) > _MOST_SETTINGS
        character = _CHARACTERS[index % len(_CHARACTERS)] if is_signal else "noise"
        if spec.holds_shape:
            return np.reshape(self._ranges[spec.name].opt, shape)
        if isinstance(spec, PixelSpec):
            shape = channels_last(shape) if spec.pixels.is_transposed else shape
            return to_model(pixels(shape, character, random).astype("B"), spec.pixels, spec.dtype)
        if spec.dtype == "bool" and math.prod(shape) == 1:
            # A boolean scalar alternates, so that both branches run.
            return np.full(shape, index % 2 == 0)
        role = spec.role or InputRole("")
        if role.kind == "mask" and shape:
            return np.asarray(_mask(shape, index) == role.value)
        if spec.dtype == "bool" and "pad" in name:
            return ~_mask(shape, index)
        if spec.dtype == "bool" or ("mask" in name and shape and role.kind != "length"):
            return _mask(shape, index)
        if (described := self._plausible.values(spec, index)) is not None:
            return described
        if spec.dtype.startswith("float"):
            return self._floats(spec, role, character)
        limits = np.iinfo(spec.dtype)
        if spec.table_rows:
            return np.asarray(random.integers(0, min(spec.table_rows, limits.max + 1), shape))
        if spec.dtype == "uint8":
            return pixels(shape, character, random)
        if limits.bits == 8:
            return np.asarray(random.integers(limits.min, limits.max + 1, shape))
        if role.kind == "raw":
            return self._floats(spec, role, character).clip(limits.min, limits.max)
        # A count or an index: 1 is safe for a lone number, 0 and 1 for many.
        return np.asarray(random.integers(0, 2, shape)) if len(shape) > 1 else np.ones(shape)

    def _floats(self, spec: TensorSpec, role: InputRole, character: Character) -> Array:
        shape, random = self._shapes[spec.name], self._random
        if role.kind == "grid":
            return np.asarray(random.uniform(-1, 1, shape))
        if role.kind == "divisor":
            return np.asarray(random.uniform(0.5, 2, shape))
        if role.kind == "raw" and (top := int(role.value or 0)):
            if top in (_FULL_SAMPLE - 1, _FULL_SAMPLE):
                # The loud chord then nearly reaches full scale.
                return np.asarray(np.clip(signal(shape, character, random) * top / 14, -top, top))
            # 127.5 takes pixels to -1 and 1.
            return pixels(shape, character, random, max(top, 255))
        if role.kind in _NEVER_QUIET and character == "quiet":
            character = "noise"
        channels = picture_channels(spec, self._ranges) if len(shape) == 4 else None
        values = signal(shape, character, random, is_picture=bool(channels))
        if role.kind == "peaked" and values.size > _MOST_SETTINGS:
            return with_peaks(values, random)
        return np.asarray(np.abs(values)) if role.kind == "positive" else values


def _mask(shape: Shape, index: int) -> Array:
    """Make a padding mask: all ones in the first set, and more trailing zeros in later sets."""
    # Axes of 1 behind a sequence only spread the mask over its features.
    axis = max((at for at, size in enumerate(shape) if at and size != 1), default=len(shape) - 1)
    kept = np.arange(shape[axis]) < max(1, shape[axis] - index * shape[axis] // 4)
    return np.broadcast_to(kept.reshape(-1, *shape[axis + 1 :]), shape).copy()
