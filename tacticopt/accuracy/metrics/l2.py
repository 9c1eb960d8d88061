"""`--gate l2` and `abs`: relative L2 error (for integers the mismatch rate) and absolute error.

L2 is also taken by channel, so that large channels (boxes) cannot mask small ones (class scores).
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tacticopt.accuracy.metrics.base import Elementwise, Measured, worst
from tacticopt.accuracy.metrics.vectors import are_probabilities, as_rows
from tacticopt.core.records.record import OutputError
from tacticopt.core.records.tensors import Array, Shape, TensorSpec

# The error of fewer elements than this is too noisy, so such batches are pooled.
_SMALL = 64
# One sample may have this many times the tolerance, relative to its own size or, if that is
# larger, to this share of the batch's typical size.
_ONE_SAMPLE = 10
_OF_TYPICAL = 0.3
_FEWEST_PER_SAMPLE = 8
# A map of probabilities that stays below these is empty.
_EMPTY_MEAN, _EMPTY_PEAK = 5e-3, 2e-2
# The smallest side of a map, by the tensor's rank. The fewer axes, the likelier something else.
_SMALLEST_SIDES = {2: 32, 3: 14}
_SMALLEST_SIDE = 7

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
        self._channels: dict[str, ChannelEnergies] = {}
        # The worst of the errors that one part of a batch has by itself.
        self._parts: dict[str, Measured] = dict.fromkeys(self.names, (0.0, ""))

    def add(self, name: str, reference: Array, candidate: Array) -> None:
        if reference.dtype.kind != "f":
            differs = reference != candidate
            self._ratios[name].add(float(np.sum(differs)), 0.0, reference.size)
            if (share := float(_by_sample(differs).max(initial=0))) > 0.5:
                self._note(name, share / _ONE_SAMPLE, "a tenth of the worst sample's")
            return
        if (is_empty := _empty_masks(reference)).any():
            largest = np.abs(candidate - reference).max(where=is_empty, initial=0)
            self._note(name, float(largest), "absolute, in a mask that is empty")
            reference, candidate = (np.where(is_empty, 0, side) for side in (reference, candidate))
        noise, energy = np.square(candidate - reference), np.square(reference)
        if (energies := _by_sample(energy)).any():
            ratios = _by_sample(noise) / np.maximum(energies, _OF_TYPICAL**2 * energies.mean())
            self._note(name, math.sqrt(ratios.max()) / _ONE_SAMPLE, "a tenth of the worst sample's")
        self._ratios[name].add(float(noise.sum()), float(energy.sum()), reference.size)
        self._channels.setdefault(name, ChannelEnergies(reference.shape)).add(noise, energy)

    def error(self, name: str) -> OutputError:
        ratio = self._ratios[name].worst()
        if name not in self._channels:
            return OutputError(name, "mismatch", *worst([(ratio, ""), self._parts[name]]))
        measured = [(math.sqrt(ratio), ""), self._parts[name], *self._channels[name].faint_errors()]
        return OutputError(name, self.kind, *worst(measured))

    def _note(self, name: str, error: float, detail: str) -> None:
        self._parts[name] = worst([self._parts[name], (error, detail)])


def _by_sample(values: Array) -> Array:
    """Each sample's mean. There are none where samples are too small to judge by themselves."""
    if values.ndim < 2 or math.prod(values.shape[1:]) < _FEWEST_PER_SAMPLE:
        return np.zeros(0)
    return np.asarray(values.mean(axis=tuple(range(1, values.ndim))))


def _empty_masks(reference: Array) -> Array:
    """Where a sigmoid mask's plane holds nothing, so that a relative error would mean nothing."""
    smallest = _SMALLEST_SIDES.get(reference.ndim, _SMALLEST_SIDE)
    axes = [
        at for at in range(reference.ndim > 2, reference.ndim) if reference.shape[at] >= smallest
    ]
    if len(axes) < 2 or not (
        reference.size and reference.min() >= 0 and are_probabilities(reference)
    ):
        return np.zeros((), dtype=bool)
    plane = tuple(axes[-2:])
    # Attention weights and heat maps are tiny too, but add up to 1.
    sums = (reference.sum(axis=over) for over in (plane[:1], plane[1:], plane))
    if any(np.allclose(each, 1, atol=1e-2) for each in sums):
        return np.zeros((), dtype=bool)
    means, peaks = reference.mean(plane, keepdims=True), reference.max(plane, keepdims=True)
    return np.asarray((means < _EMPTY_MEAN) & (peaks < _EMPTY_PEAK))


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


class ChannelEnergies:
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

    def faint_errors(self, fewest_per_channel: int = _FEWEST_PER_CHANNEL) -> Iterator[Measured]:
        for axis, sums in self._sums.items():
            channels = sums.shape[1]
            if (per_channel := self._elements // channels) < fewest_per_channel:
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


class AbsoluteError(Elementwise):
    kind = "abs"

    def __init__(self, outputs: Sequence[TensorSpec], tolerance: float) -> None:
        super().__init__(outputs, tolerance)
        self._largest = dict.fromkeys(self.names, 0.0)

    def add(self, name: str, reference: Array, candidate: Array) -> None:
        differences = np.abs(as_rows(candidate) - as_rows(reference))
        self._largest[name] = float(differences.max(initial=self._largest[name]))

    def error(self, name: str) -> OutputError:
        return OutputError(name, self.kind, self._largest[name])
