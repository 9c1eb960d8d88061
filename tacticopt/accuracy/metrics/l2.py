"""`--gate l2`, the default: relative L2 error, or for integers the mismatch rate."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tacticopt.accuracy.metrics.elementwise import Elementwise
from tacticopt.accuracy.metrics.protocol import Measured, worst
from tacticopt.core.record import OutputError
from tacticopt.core.tensors import Array, Shape, TensorSpec

# The error of fewer elements than this is too noisy, so such batches are pooled.
_SMALL = 64
_SCALE_GAP = 10.0
_MOST_CHANNELS = 2048
_FEWEST_PER_CHANNEL = 16
# The smallest scale that a channel's error is divided by: tiny values' last digits do not matter.
_FAINT = 1e-3


class RelativeL2(Elementwise):
    kind = "l2"

    def __init__(self, outputs: Sequence[TensorSpec], tolerance: float) -> None:
        super().__init__(outputs, tolerance)
        self._ratios = {name: _WorstRatio() for name in self.names}
        self._channels: dict[str, _ChannelEnergies] = {}

    def add(self, name: str, reference: Array, candidate: Array) -> None:
        if reference.dtype.kind != "f":
            self._ratios[name].add(float(np.sum(reference != candidate)), 0.0, reference.size)
            return
        noise, energy = np.square(candidate - reference), np.square(reference)
        self._ratios[name].add(float(noise.sum()), float(energy.sum()), reference.size)
        self._channels.setdefault(name, _ChannelEnergies(reference.shape)).add(noise, energy)

    def error(self, name: str) -> OutputError:
        ratio = self._ratios[name].worst()
        if name not in self._channels:
            return OutputError(name, "mismatch", ratio)
        measured = [(math.sqrt(ratio), ""), *self._channels[name].faint_errors()]
        return OutputError(name, self.kind, *worst(measured))


def relative_l2(reference: Array, candidate: Array) -> float:
    noise, energy = (float(np.square(each).sum()) for each in (candidate - reference, reference))
    return math.sqrt(_ratio(noise, energy, reference.size))


def _ratio(noise: float, energy: float, size: float) -> float:
    """Squared error over the reference's energy, or over the element count if that is zero."""
    return noise / (energy or size or 1)


class _WorstRatio:
    """The largest ratio of noise to energy: of any large batch, or of the small ones pooled."""

    def __init__(self) -> None:
        self._largest = 0.0
        self._pooled = np.zeros(3)

    def add(self, noise: float, energy: float, size: int) -> None:
        if size < _SMALL:
            self._pooled += (noise, energy, size)
        else:
            self._largest = float(np.maximum(self._largest, _ratio(noise, energy, size)))

    def worst(self) -> float:
        # NumPy's maximum, since Python's would drop the NaN of an overflow.
        return float(np.maximum(self._largest, _ratio(*self._pooled.tolist())))


class _ChannelEnergies:
    """Per-channel error, so that large channels (boxes) cannot mask small ones (class scores)."""

    def __init__(self, shape: Shape) -> None:
        self._rank, self._elements = len(shape), 0
        # For each axis whose size has not changed between batches: noise and energy by channel.
        self._sums = {
            axis: np.zeros((2, size))
            for axis, size in enumerate(shape)
            if 2 <= size <= _MOST_CHANNELS
        }

    def add(self, noise: Array, energy: Array) -> None:
        self._elements += noise.size
        for axis, sums in list(self._sums.items()):
            if noise.ndim == self._rank and noise.shape[axis] == sums.shape[1]:
                others = tuple(other for other in range(self._rank) if other != axis)
                sums += (noise.sum(axis=others), energy.sum(axis=others))
            else:
                del self._sums[axis]

    def faint_errors(self) -> Iterator[Measured]:
        for axis, sums in self._sums.items():
            channels = sums.shape[1]
            if (per_channel := self._elements // channels) < _FEWEST_PER_CHANNEL:
                continue
            noise, energy = sums / per_channel
            floor = _FAINT * min(1.0, math.sqrt(energy.max()))
            for group in _faint_groups(np.sqrt(energy)):
                scale = max(math.sqrt(energy[group].mean()), floor)
                where = f"{len(group)} of the {channels} channels on axis {axis}"
                yield math.sqrt(noise[group].mean()) / scale, where


def _faint_groups(scales: Array) -> Iterator[Array]:
    """Yield the channels below each tenfold gap in scale, if they are at least an eighth of all."""
    order = np.argsort(-scales)
    order = order[scales[order] > 0]
    for gap in np.flatnonzero(scales[order[:-1]] >= _SCALE_GAP * scales[order[1:]]):
        if 8 * (len(order) - gap - 1) >= len(scales):
            yield order[gap + 1 :]
