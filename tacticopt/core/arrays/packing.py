"""On the host: choosing each text's place in the packed rows, and blanking padded positions."""

from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence
from contextlib import suppress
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
        if any(inputs[name].shape[:2] != values.shape for name in mask.inputs):
            whole[mask.name] = values = _for_each_token(inputs, mask, values)
        placement = self.padder.place(whole | {mask.name: values})
        texts, width = grown(values.shape, placement.inputs.get(mask.name, ()))
        return whole | places(
            text_lengths(values, mask, width), width, texts, self._rows
        ), placement


def text_lengths(values: Array, mask: TokenMask, width: int) -> list[int]:
    """A row that is not plainly some tokens and then padding takes a whole `width`.

    So it keeps its answer, whatever the model makes of such a mask.
    """
    seen = shown(values, mask.fill)
    tokens = seen if mask.showing is None else values == mask.showing
    counts, ends = seen.sum(axis=1, dtype=np.int32).tolist(), tokens.argmin(axis=1).tolist()
    are_full = np.asarray(tokens.all(axis=1)).tolist()
    rows = zip(counts, ends, are_full, strict=True)
    return [count if is_full or count == end > 0 else width for count, end, is_full in rows]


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


def _for_each_token(
    inputs: Mapping[str, Array | DeviceView], mask: TokenMask, values: Array
) -> Array:
    """The mask, where it or another input is left to be broadcast."""
    shapes = {name: inputs[name].shape[:2] for name in mask.inputs}
    with suppress(ValueError):
        whole = np.broadcast_shapes(*shapes.values())
        if any(shape == whole for name, shape in shapes.items() if name != mask.name):
            return np.broadcast_to(values, whole)
    given = ", ".join(f"{name!r} is {format_shape(shape)}" for name, shape in shapes.items())
    raise InputError(
        f"The mask does not fit the tokens: {given}.",
        "Give them one shape, or if the model takes these, search with --set packing=off.",
    )


def with_lengths(values: Array, mask: TokenMask, lengths: Sequence[int]) -> Array:
    """A mask like this one, for texts of these lengths."""
    is_shown = shown(values, mask.fill)
    tokens = np.where(is_shown, values, next(iter(values[is_shown]), not mask.fill))
    whole = tokens if mask.showing is None else mask.showing
    is_token = np.arange(values.shape[1]) < np.array(lengths)[:, None]
    return np.where(is_token, whole, mask.fill).astype(values.dtype)


def without_padding(inputs: Arrays, outputs: Arrays, mask: TokenMask) -> Arrays:
    """The outputs as `--ignore-padding` has them: zero wherever the mask hides the token."""
    is_padding = ~shown(inputs[mask.name], mask.fill)
    blanked = {name: outputs[name].copy() for name in mask.outputs}
    for array in blanked.values():
        array[np.broadcast_to(is_padding, array.shape[:2])] = 0
    return outputs | blanked
