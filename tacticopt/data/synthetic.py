"""Synthetic inputs: random, but valid and plausible for the way that the graph uses each input."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Literal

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
from tacticopt.data.reading import check_input_sizes

_LARGE_SET = 1 << 20
# So few floats, such as a camera's matrix, are settings, which are never loud or quiet.
_MOST_SETTINGS = 16
# Nothing can underflow in these, and beside a bias a quiet input would only be rounded away.
_NEVER_QUIET = ("biased", "peaked")
_FULL_SAMPLE = 1 << 15

_LENGTH = re.compile(
    r"len(gth)?s?(_|$)|(^|_)(n|num|valid)_?(frames|samples|tokens)|(frame|sample|token)_count"
)
_OTHER_LENGTH = re.compile(r"(^|_)(cache|cu|hop|max|min|past|penalty|scale)(_|$)")
_SIZE = re.compile(
    r"(im|img|image|orig|original|target|input|frame|ori)_?(sizes?|shapes?|hw|wh|info)"
    r"|^(sizes?|shapes?|hw|wh|resolution)$"
)
_SIDE = re.compile(r"(^|_)(height|width)$")
_FACTOR = re.compile(r"(^|_)(scales?|factors?|ratios?|speed|temperature)(_|$)")
_RATE = re.compile(r"^(sr|fs)$|sampl(e|ing)_?rate")
_TIME = re.compile(r"^t$|(^|_)time_?(steps?)?$")
_POSITION = re.compile(r"(^|_)pos(itions?)?(_ids?)?$")

_USUAL_RATE = 16_000
_USUAL_SIZE = (480, 640)
# A diffusion model's steps, and the share of them that each set is at.
_STEPS, _PROGRESS = 1000, (0.981, 0.501, 0.021)
# How much shorter each set's lengths are than the one's before, and its last row's than its first.
_SHORTER = 0.1
# Sizes and factors are at most a box's four numbers for each sample.
_FEW = 4

Character = Literal["noise", "loud", "quiet"]

# Root mean squares, beside the noise's 1. A quiet signal's squares are below FP16's range.
_LOUD, _QUIET = 6.0, 1e-3
# A normalized picture is never much louder than noise.
_BRIGHT = 2.0
_DARK = 0.01
# In cycles a sample: at 16 kHz, 125 Hz and 500 Hz. Both fall on a bin of the usual transforms.
_PITCHES = (1 / 128, 1 / 32)
# The noise under a chord, without which most bins of a spectrum would hold only rounding errors.
_HISS = 0.1
# Each sample of a batch starts this much further into the chord.
_STAGGER = 11


# The first set is the one that is timed.
_CHARACTERS: tuple[Character, ...] = ("noise", "loud", "quiet")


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


# Made-up values for the inputs that describe others: lengths, sizes, rates, times and positions.
# The graph's use of an input decides what it is. Where that tells nothing, its name does.


class Plausible:
    def __init__(self, specs: Mapping[str, TensorSpec], shapes: Mapping[str, Shape]) -> None:
        self._specs = specs
        self._shapes = shapes

    def values(self, spec: TensorSpec, index: int) -> Array | None:
        """The values in the set of this number, or None if the input is of no such kind."""
        shape, role = self._shapes[spec.name], spec.role or InputRole("")
        name = _words(spec.name)
        is_float = spec.dtype.startswith("float")
        is_single = spec.is_one_per_sample
        is_few = len(shape) <= 2 and math.prod(shape[1:] or shape) <= _FEW
        is_size = _SIZE.search(name) or (role.kind == "size" and not _FACTOR.search(name))
        is_named_length = _LENGTH.search(name) and not _OTHER_LENGTH.search(name)
        found: Array | float | Shape
        if role.kind == "length" or (is_single and is_named_length):
            found = self._lengths(spec, role if role.kind == "length" else InputRole(""), index)
            if role.kind == "index":
                found = np.minimum(found, spec.table_rows or found) - 1
        elif spec.table_rows or role.kind == "index":
            return None
        elif role.kind == "rate" or (is_single and _RATE.search(name)):
            found = role.value if role.kind == "rate" and role.value else _USUAL_RATE
        elif is_few and shape[-1:] in ((2,), (3,)) and is_size:
            found = (*self._picture_size(), 1)[: shape[-1]]
        elif is_single and (side := _SIDE.search(name)):
            found = self._picture_size()[side[2] == "width"]
        elif is_few and is_float and (role.kind == "divisor" or _FACTOR.search(name)):
            found = 1 + index / 4
        elif is_single and _TIME.search(name):
            found = _PROGRESS[index % len(_PROGRESS)] * _last_step(role, is_float)
        elif shape and not is_float and (role.kind == "angle" or _POSITION.search(name)):
            found = self._positions(shape)
        else:
            return None
        most = np.finfo(spec.dtype).max if is_float else np.iinfo(spec.dtype).max
        return np.broadcast_to(np.minimum(found, float(most)), shape)

    def _lengths(self, spec: TensorSpec, role: InputRole, index: int) -> Array:
        shape = self._shapes[spec.name]
        if role.value and not role.source:
            full = role.value
        else:
            full = (role.value or 1) * self._frames(spec, role)
        rows = np.linspace(0, 1, math.prod(shape)).reshape(shape)
        # Unless the graph is known to count the frames itself, it may take the longest for them.
        lengths = full * (1 - _SHORTER * (rows + (index % 3 if role.value else 0)))
        is_share = full <= 1 and spec.dtype.startswith("float")
        return np.asarray(lengths if is_share else np.floor(lengths + 1e-3).clip(1, None))

    def _frames(self, spec: TensorSpec, role: InputRole) -> int:
        """The length of the sequences that a length belongs to."""
        others = [each for each in self._specs.values() if each.dims and each is not spec]
        others = [each for each in others if not each.is_one_per_sample] or others
        if not others:
            return 1

        def kinship(other: TensorSpec) -> tuple[bool, int, int]:
            shared = len(set(_words(other.name).split("_")) & set(_words(spec.name).split("_")))
            return other.name == role.source, shared, math.prod(self._shapes[other.name])

        source = max(others, key=kinship)
        shape = self._shapes[source.name]
        if source.name == role.source and role.axis is not None:
            return shape[role.axis]
        rows = self._shapes[spec.name][:1] or (1,)
        batch = shape.index(rows[0]) if rows[0] in shape[:2] and len(shape) > 1 else None
        axes = [axis for axis in range(len(shape)) if axis != batch]
        opened = [axis for axis in axes if not isinstance(source.dims[axis], int)]
        return max(shape[axis] for axis in opened or axes)

    def _picture_size(self) -> Shape:
        for name, spec in self._specs.items():
            shape, (axis, _) = self._shapes[name], picture_channels(spec, {}) or (None, 0)
            if axis:
                return shape[-2:] if axis == -3 else shape[-3:-1]
        return _USUAL_SIZE

    def _positions(self, shape: Shape) -> Array:
        """The last ones of the sequence, of which a mask may cover more than is new."""
        masks = (each for name, each in self._shapes.items() if "mask" in name.lower() and each)
        end = max([shape[-1], *(each[-1] for each in masks)])
        return np.arange(end - shape[-1], end)


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()


def _last_step(role: InputRole, is_float: bool) -> float:
    """A float runs to 1, unless the graph takes its sine as it is, or scales it down."""
    if role.kind == "raw" and role.value:
        return role.value
    is_step = role.kind == "angle" and (role.value or 1) <= 1
    return _STEPS if is_step or not is_float else 1


# Made-up values for pictures, sound and features: noise, a loud chord, and a quiet hiss. Noise
# alone is too kind. Its energy is spread over every frequency and cancels in every sum, so it
# neither overflows nor underflows where ordinary data does.


def signal(
    shape: Shape, character: Character, random: np.random.Generator, is_picture: bool = False
) -> Array:
    """Values about zero."""
    noise = np.asarray(random.standard_normal(shape, dtype=np.float32))
    if character in ("noise", "quiet"):
        return noise * _QUIET if character == "quiet" else noise
    return np.asarray((_chord(shape) + _HISS * noise) * (_BRIGHT if is_picture else _LOUD))


def with_peaks(values: Array, random: np.random.Generator) -> Array:
    """Give each map or row a clear maximum and minimum. Among near-ties, rounding would decide."""
    maps = values.reshape(-1, math.prod(values.shape[-2 if values.ndim > 3 else -1 :]))
    count, size = maps.shape
    places, top = random.integers(0, size, count), np.abs(maps).max()
    maps[np.arange(count), places] = top * random.uniform(1.5, 2.5, count)
    maps[np.arange(count), places - size // 2] = -top * random.uniform(1.5, 2.5, count)
    return maps.reshape(values.shape)


def pixels(
    shape: Shape, character: Character, random: np.random.Generator, top: int = 255
) -> Array:
    """Whole numbers from 0 to `top`. The loud ones are bright, and the quiet ones dark."""
    if character in ("noise", "quiet"):
        most = int(top * _DARK) if character == "quiet" else top
        return np.asarray(random.integers(0, most + 1, shape))
    shares = 0.6 + signal(shape, character, random) / (4 * _LOUD)
    return np.asarray(np.rint(top * shares.clip(0, 1)))


def _chord(shape: Shape) -> Array:
    """Plane waves, so that it is smooth along every axis, whichever one is time."""
    first, *others = np.indices(shape, sparse=True)
    steps = sum(others, first * _STAGGER if others and shape[0] < max(shape) else first)
    period = np.arange(round(1 / min(_PITCHES)), dtype=np.float32)
    waves = np.cos(2 * np.pi * np.outer(period, _PITCHES)).sum(axis=1, dtype=np.float32)
    return np.asarray(waves[steps % len(waves)])
