"""A dataset's batches in the types and layout of `--input-type`."""

from collections.abc import Callable, Mapping

import numpy as np

from tacticopt.core.arrays.saved_sets import ScaledPixels
from tacticopt.core.errors import InputError
from tacticopt.core.records.input_types import to_engine, unscaled
from tacticopt.core.records.request import InputType
from tacticopt.core.records.tensors import Array, Arrays
from tacticopt.data.dataset import Batch

# Resizing in floats overshoots at a few edges. More values than this beyond 0 to 255 are no pixels.
_MOST_CLIPPED = 0.02
# In steps of a pixel: further from a whole number than FP16's rounding explains.
_OFF_GRID = 0.15
_MOST_OFF_GRID = 0.5
# With fewer, a channel has at most 256 levels by chance.
_FEWEST_VALUES = 1024
_FEWEST_LEVELS = 16


class EngineInputs:
    """Converts batches, and refuses those that the engine's scaling cannot have made."""

    def __init__(self, types: Mapping[str, InputType], notify: Callable[[str], object]) -> None:
        self._types = types
        self._notify = notify
        self._seen: set[str] = set()

    def __call__(self, batch: Batch) -> Arrays:
        arrays = dict(batch.inputs)
        for name, kind in self._types.items():
            if (packed := (batch.packed or {}).get(name)) and _has_scaling(packed, kind):
                pixels = np.moveaxis(packed.pixels, -3, -1) if kind.is_transposed else packed.pixels
                arrays[name] = np.ascontiguousarray(pixels)
                continue
            if kind.is_pixels and arrays[name].size:
                self._check(name, arrays[name], kind)
            arrays[name] = to_engine(name, arrays[name], kind)
        return arrays

    def _check(self, name: str, array: Array, kind: InputType) -> None:
        pixels = unscaled(array, kind)
        if np.mean((pixels < -0.5) | (pixels > 255.5)) > _MOST_CLIPPED:
            raise InputError(
                f"Input {name!r} is not pictures with the engine's scaling: its pixels would run "
                f"from {pixels.min():.0f} to {pixels.max():.0f}, and uint8 holds 0 to 255.",
                "Give the --preprocess that made these inputs, or use --input-type fp16.",
            )
        is_first = name not in self._seen
        self._seen.add(name)
        if not is_first or np.mean(np.abs(pixels - np.rint(pixels)) > _OFF_GRID) < _MOST_OFF_GRID:
            return
        # The gate cannot see this: the engine is right on these inputs, and wrong on real pixels.
        channel = pixels[..., 0] if len(kind.factors) > 1 else pixels
        if channel.size >= _FEWEST_VALUES and _FEWEST_LEVELS <= len(np.unique(channel)) <= 256:
            raise InputError(
                f"Input {name!r} holds 8-bit pictures, but not with the scaling of --preprocess.",
                "Give the --preprocess that made these inputs. It may be a module:function.",
            )
        self._notify(
            f"Input {name!r} does not hold whole pixels under the scaling of --preprocess, so "
            "rounding it counts against the tolerance. Unless it was resized as floats, check "
            "--preprocess: an engine with the wrong scaling can pass the gate."
        )


def _has_scaling(packed: ScaledPixels, kind: InputType) -> bool:
    """Whether a picture's own bytes are what the engine takes."""
    channels = len(kind.factors)
    scaling = packed.scaling.reshape(2, -1)[:, :channels].tolist()
    return kind.is_pixels and scaling == [list(kind.factors), list(kind.terms)]
