"""Made-up values for the inputs that describe others: lengths, sizes, rates, times and positions.

The graph's use of an input decides what it is. Where that tells nothing, its name does.
"""

import math
import re
from collections.abc import Mapping

import numpy as np

from tacticopt.core.records.interface import picture_channels
from tacticopt.core.records.tensors import Array, InputRole, Shape, TensorSpec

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
