"""Made-up values for pictures, sound and features: noise, a loud chord, and a quiet hiss.

Noise alone is too kind. Its energy is spread over every frequency and cancels in every sum, so it
neither overflows nor underflows where ordinary data does.
"""

import math
from typing import Literal

import numpy as np

from tacticopt.core.records.tensors import Array, Shape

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
