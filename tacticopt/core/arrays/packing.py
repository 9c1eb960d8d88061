"""On the host: choosing each text's place in the packed rows, and blanking padded positions."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from tacticopt.core.arrays.padding import Padder, shown
from tacticopt.core.errors import InputError
from tacticopt.core.records.buckets import Buckets, Placement, grown
from tacticopt.core.records.packing import PACKED_ROWS, SPANS, TEXTS
from tacticopt.core.records.tensors import Array, Arrays, DeviceView, TokenMask, format_shape

_Given = TypeVar("_Given", Array, Array | DeviceView)


class Packer:
    """Makes a call's inputs those of a packed engine. It leaves any other engine's as they are."""

    def __init__(self, mask: TokenMask | None, buckets: Buckets | None = None) -> None:
        self.mask = mask
        self._rows = buckets.sizes.get(PACKED_ROWS, ()) if buckets else ()
        # The two inputs are made at their bucket's size, so that texts fill its wider rows too.
        self.padder = Padder(buckets and buckets.without(TEXTS, SPANS))

    def admit(
        self, inputs: dict[str, _Given], values: Array | None = None
    ) -> tuple[dict[str, _Given], Placement]:
        """The inputs, and where they lie in their bucket. `values` are those of a device's mask."""
        if (mask := self.mask) is None or TEXTS in inputs:
            return inputs, self.padder.place(inputs)
        values = np.asarray(inputs[mask.name]) if values is None else values
        whole = inputs.copy()
        for name in mask.inputs:
            if inputs[name].shape[:2] != values.shape:
                whole[name] = _broadcast(name, inputs[name], values)
        placement = self.padder.place(whole | {mask.name: values})
        texts, width = grown(values.shape, placement.inputs.get(mask.name, ()))
        return whole | places(
            text_lengths(values, mask, width), width, texts, self._rows
        ), placement


def text_lengths(values: Array, mask: TokenMask, width: int) -> list[int]:
    """A row that is not some tokens and then padding takes a whole `width`, to keep its answer."""
    tokens = shown(values, mask.fill)
    counts, ends = tokens.sum(axis=1, dtype=np.int32).tolist(), tokens.argmin(axis=1).tolist()
    full = tokens.shape[1]
    return [n if n == full or n == end > 0 else width for n, end in zip(counts, ends, strict=True)]


def places(
    lengths: Sequence[int], width: int, texts: int = 0, buckets: Sequence[int] = ()
) -> Arrays:
    """The packed engine's own inputs, padded to so many `texts` and to a bucket of rows.

    The longest text goes first, each to the row that it fills best.
    """
    count = len(lengths)
    numbers = np.zeros(max((count, *buckets[-1:])) * width, np.int32)
    spans = [0] * (3 * max(count, texts))
    # Each row with room left, as one number: the room, and then the row.
    rooms: list[int] = []
    rows = 0
    for text in sorted(range(count), key=lengths.__getitem__, reverse=True):
        length = lengths[text]
        if (best := bisect_left(rooms, length * count)) < len(rooms):
            room, row = divmod(rooms.pop(best), count)
        else:
            room, row, rows = width, rows, rows + 1
        if room > length:
            insort(rooms, (room - length) * count + row)
        start = (row + 1) * width - room
        numbers[start : start + length] = text + 1
        spans[3 * text : 3 * text + 3] = row, width - room, length
    rows = buckets[bisect_left(buckets, rows)] if buckets else rows
    return {
        TEXTS: numbers[: rows * width].reshape(rows, width),
        SPANS: np.array(spans, np.int32).reshape(-1, 3),
    }


def _broadcast(name: str, given: Array | DeviceView, values: Array) -> Array:
    fits = all(size in (1, whole) for size, whole in zip(given.shape, values.shape, strict=False))
    if isinstance(given, DeviceView) or not fits:
        raise InputError(
            f"Input {name!r} is {format_shape(given.shape)}, and the mask "
            f"{format_shape(values.shape)}. An engine that packs texts needs them alike.",
            "Expand it to the mask's shape, or search with --set packing=off.",
        )
    return np.broadcast_to(given, (*values.shape, *given.shape[2:]))


def with_lengths(values: Array, mask: TokenMask, lengths: Sequence[int]) -> Array:
    """A mask like this one, for texts of these lengths."""
    is_shown = shown(values, mask.fill)
    whole = np.where(is_shown, values, next(iter(values[is_shown]), not mask.fill))
    is_token = np.arange(values.shape[1]) < np.array(lengths)[:, None]
    return np.where(is_token, whole, mask.fill).astype(values.dtype)


def without_padding(inputs: Arrays, outputs: Arrays, mask: TokenMask) -> Arrays:
    """The outputs as `--ignore-padding` has them: zero wherever the mask hides the token."""
    is_padding = ~shown(inputs[mask.name], mask.fill)
    blanked = {name: outputs[name].copy() for name in mask.outputs}
    for array in blanked.values():
        array[np.broadcast_to(is_padding, array.shape[:2])] = 0
    return outputs | blanked
