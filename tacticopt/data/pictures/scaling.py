"""The scaling of `--preprocess` alone: from a pixel's bytes to the model's values."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array, TensorSpec
from tacticopt.core.user_code import Function
from tacticopt.data.pictures.preprocessing import built_in_scaling, open_preprocessor

# Large enough for any usual crop.
_PROBE_SIZE = (1024, 1024)
_GREYS = (0, 255, 64, 150)
_COLOUR = (200, 110, 20)
# In steps of a pixel.
_ROUNDING = 0.25


class Scaling(NamedTuple):
    factors: Array
    terms: Array
    # Whether the model's first channel is blue.
    is_bgr: bool = False


def scaling_of(
    given: str | Function,
    specs: Sequence[TensorSpec],
    folder: Path,
    name: str,
    channel_axis: int | None,
    channels: int,
) -> Scaling:
    """The scaling for the input `name`. A function's is measured, on pictures of one colour."""
    if not callable(given) and ":" not in str(given):
        return Scaling(*built_in_scaling(str(given).strip(), channels))
    preprocessor = open_preprocessor(given, specs, folder)
    colours = [*((grey,) * 3 for grey in _GREYS), _COLOUR]
    made = (preprocessor.prepare(Image.new("RGB", _PROBE_SIZE, each), {}) for each in colours)
    *greys, colour = (_centre(np.asarray(each.inputs[name]), channel_axis) for each in made)
    terms, factors = greys[0], (greys[1] - greys[0]) / 255
    if len(terms) == channels and np.isfinite(factors).all() and factors.all():
        found = (np.array(greys) - terms) / factors
        is_rgb, is_bgr = (
            channels == 3 and np.abs((colour - terms) / factors - order).max() < _ROUNDING
            for order in (_COLOUR, _COLOUR[::-1])
        )
        is_linear = np.abs(found - np.array(_GREYS)[:, None]).max() < _ROUNDING
        if is_linear and (channels == 1 or is_rgb or is_bgr):
            return Scaling(factors.astype(np.float32), terms.astype(np.float32), bool(is_bgr))
    raise InputError(
        f"{preprocessor.name} does more to the pixels of {name!r} than scale and shift each of "
        f"{channels} channels by constants, so the engine cannot do it.",
        "Use --input-type fp16 instead.",
    )


def _centre(array: Array, channel_axis: int | None) -> Array:
    """The channels of the middle pixel, which is neither cropped away nor padding."""
    has_axis = channel_axis is not None and array.ndim >= -channel_axis
    pixels = np.moveaxis(array, channel_axis or -1, -1) if has_axis else array[..., None]
    return np.asarray(pixels[tuple(size // 2 for size in pixels.shape[:-1])], np.float64)
