"""Padding a call's arrays up to their bucket, and cropping the results."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

import numpy as np

from tacticopt.core.records.buckets import UNPADDED, Buckets, Margins, Placement, grown
from tacticopt.core.records.tensors import Array, Arrays, DeviceView, Shape

_REMEMBERED_SHAPES = 4096


class Padder:
    def __init__(self, buckets: Buckets | None) -> None:
        self._buckets = buckets or Buckets()
        self._masks = [pair for each in self._buckets.paddings for pair in each.masks.items()]
        self.fills = self._buckets.fills
        self._placements: dict[tuple[Shape, ...], Placement] = {}

    def place(self, inputs: Mapping[str, Array | DeviceView]) -> Placement:
        buckets = self._buckets
        if not buckets.paddings:
            return UNPADDED
        shapes = tuple([inputs[name].shape for name in buckets.largest])
        if (placement := self._placements.get(shapes)) is None:
            if len(self._placements) >= _REMEMBERED_SHAPES:
                self._placements.clear()
            placement = buckets.place(dict(zip(buckets.largest, shapes, strict=True)))
            self._placements[shapes] = placement
        is_hidden = placement.inputs and hides_a_whole_row(inputs, self._masks, self.fills)
        return UNPADDED if is_hidden else placement


def hides_a_whole_row(
    inputs: Mapping[str, Array | DeviceView],
    masks: Iterable[tuple[str, int]],
    fills: Mapping[str, int],
) -> bool:
    """Attention then spreads over all positions, and would take in the padding too.

    A mask on the device is not read, since that would make the host wait.
    """
    for name, axis in masks:
        mask, fill = inputs[name], fills.get(name, 0)
        # A score that is lowered almost as far as the padding's does not outweigh it.
        bound = fill // 2 if fill < 0 else fill
        if not (isinstance(mask, DeviceView) or shown(mask, bound).any(axis).all()):
            return True
    return False


def shown(mask: Array, fill: int) -> Array:
    """The positions that a mask does not hide, if `fill` is the value of its padding."""
    visible: Array = mask > fill if fill < 0 else mask != fill
    return visible


def padded(inputs: Arrays, placement: Placement, fills: Mapping[str, int]) -> Arrays:
    whole = dict(inputs)
    for name, margins in placement.inputs.items():
        whole[name] = np.empty(grown(inputs[name].shape, margins), inputs[name].dtype)
        pad_into(whole[name], inputs[name], margins, fills.get(name, 0))
    return whole


def cropped(outputs: Arrays, placement: Placement) -> Arrays:
    parts = {name: inside(outputs[name], margins) for name, margins in placement.outputs.items()}
    return outputs | {name: part.copy() for name, part in parts.items()}


def pad_into(whole: Array, array: Array, margins: Margins, fill: int) -> None:
    for axis, before, after in margins:
        leading = (slice(None),) * axis
        if before:
            whole[(*leading, slice(before))] = fill
        if after:
            whole[(*leading, slice(-after, None))] = fill
    whole[_window(margins)] = array


def inside(whole: Array, margins: Margins) -> Array:
    """A view without the margins."""
    return whole[_window(margins)] if margins else whole


@lru_cache(_REMEMBERED_SHAPES)
def _window(margins: Margins) -> tuple[slice, ...]:
    window = [slice(None)] * (margins[-1][0] + 1)
    for axis, before, after in margins:
        window[axis] = slice(before, -after or None)
    return tuple(window)
