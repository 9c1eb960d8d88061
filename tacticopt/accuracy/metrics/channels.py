"""Errors by channel, so that large channels (boxes) cannot mask small ones (class scores)."""

import math
from collections.abc import Iterator

import numpy as np

from tacticopt.accuracy.metrics.protocol import Measured
from tacticopt.core.records.tensors import Array, Shape

_SCALE_GAP = 10.0
_MOST_CHANNELS = 2048
_FEWEST_PER_CHANNEL = 16
# The smallest scale that a channel's error is divided by: tiny values' last digits do not matter.
_FAINT = 1e-3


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
