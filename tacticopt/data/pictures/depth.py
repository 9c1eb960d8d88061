"""Pictures of more than 8 bits: which value is white, for all of a dataset's pictures at once.

A file's type does not say, since cameras put 10, 12 or 14 bits into 16, and floats have no range.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array

FULL_16_BITS = 65535
_WHITES = (1, *(2**bits - 1 for bits in (*range(8, 31, 2), 31, 32)))
# Filters push floats a little beyond black and white.
_OVERSHOOT = 0.25
# The share of a picture that stuck pixels may have.
_STUCK = 0.02
_CURE = (
    "Save the pictures with 8 bits, scaled as they were for training, or give the model's own "
    "arrays as --inputs."
)


class Levels(NamedTuple):
    """The values in one picture."""

    name: str
    dtype: str
    low: float
    high: float
    # The highest value but for stuck pixels.
    bright: float
    # Whether it was scaled from 8 bits to 16, which shows its white however dark it is.
    is_widened: bool
    has_gaps: bool

    @classmethod
    def of(cls, name: str, pixels: Array) -> "Levels":
        values = pixels[np.isfinite(pixels)] if pixels.dtype.kind == "f" else pixels
        low, high = float(values.min()), float(values.max())
        bright = high
        if high == FULL_16_BITS and (stuck := values == high).mean() < _STUCK:
            bright = float(values[~stuck].max())
        is_widened = 0 < high <= FULL_16_BITS and high % 257 == 0 and not (values % 257).any()
        has_gaps = values.size < pixels.size
        return cls(name, pixels.dtype.name, low, high, bright, is_widened, has_gaps)


def white_of(pictures: Sequence[Levels]) -> int:
    """The least usual white that holds all of these pictures, which are of one type."""
    darkest = min(pictures, key=lambda each: each.low)
    brightest = max(pictures, key=lambda each: each.high)
    low, high = darkest.low, brightest.high
    if high <= FULL_16_BITS and all(
        each.is_widened or each.low == each.high == 0 for each in pictures
    ):
        return FULL_16_BITS
    slack = 1 + _OVERSHOOT * brightest.dtype.startswith("float")
    white = next((each for each in _WHITES if high <= slack * each), None)
    if white is None or -low > _OVERSHOOT * max(high, 0) or 0 < high < white / 4:
        raise InputError(
            f"The {brightest.dtype} pictures have values from {low:g} ({darkest.name}) to {high:g} "
            f"({brightest.name}), which does not show what is black and what is white.",
            _CURE,
        )
    black = [each for each in pictures if 0 < each.bright < white / 15 and not each.is_widened]
    if len(black) > 0.75 * len(pictures):
        raise InputError(
            f"{brightest.name} has values up to {high:g}, and with such a white {len(black)} of "
            f"{len(pictures)} pictures would be nearly black, such as {black[0].name}.",
            f"Move away those of another depth. Or: {_CURE}",
        )
    return white


def in_eight_bits(pixels: Array, white: int) -> Array:
    """A pixel that is NaN gets the picture's mean."""
    scaled = np.clip(pixels.astype(np.float32), 0, white) * (255 / white)
    if (gaps := np.isnan(scaled)).any():
        scaled[gaps] = scaled[~gaps].mean()
    return np.asarray(np.rint(scaled), np.uint8)
