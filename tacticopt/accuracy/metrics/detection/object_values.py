"""What a detector gives for each object besides its box: masks, keypoints or an angle."""

import math
from collections.abc import Iterator

import numpy as np

from tacticopt.accuracy.metrics.channels import ChannelEnergies
from tacticopt.accuracy.metrics.protocol import Measured
from tacticopt.core.records.tensors import Array

# Keypoints' confidences must be told from their coordinates in a picture with few people too.
_FEWEST_OBJECTS = 4


class ObjectValues:
    """Relative L2 over all objects together, or for integers the mismatch rate."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._noise = self._energy = 0.0
        self._channels: ChannelEnergies | None = None

    def add(self, reference: Array, candidate: Array) -> None:
        """Both sides have the same objects along their first axis."""
        if reference.dtype.kind != "f":
            self._noise += int(np.count_nonzero(reference != candidate))
            self._energy += reference.size
        elif reference.size:
            expected = np.atleast_1d(reference).astype(np.float64)
            noise, energy = np.square(candidate - expected), np.square(expected)
            self._noise += float(noise.sum())
            self._energy += float(energy.sum())
            self._channels = self._channels or ChannelEnergies((1, *expected.shape[1:]))
            self._channels.add(noise, energy)

    def errors(self) -> Iterator[Measured]:
        ratio = self._noise / (self._energy or 1)
        if not self._channels:
            yield ratio, f"the mismatch rate of {self._what}"
            return
        yield math.sqrt(ratio), f"L2 of {self._what}"
        for error, where in self._channels.faint_errors(_FEWEST_OBJECTS):
            yield error, f"L2 of {self._what}, in {where}"
