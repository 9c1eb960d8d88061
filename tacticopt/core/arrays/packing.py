"""On the host: choosing each text's place in the packed rows, and blanking padded positions."""

from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from tacticopt.core.arrays.padding import shown
from tacticopt.core.errors import InputError
from tacticopt.core.records.packing import SPANS, TEXTS
from tacticopt.core.records.tensors import Array, Arrays, DeviceView, TokenMask, format_shape

_Given = TypeVar("_Given", bound=Array | DeviceView)


def text_lengths(values: Array, mask: TokenMask) -> list[int]:
    """A row that is not some tokens and then padding counts whole, and so keeps its answer."""
    tokens = shown(values, mask.fill)
    if not tokens.size:
        return [0] * len(tokens)
    counts = tokens.sum(axis=1, dtype=np.int32).tolist()
    ends, width = tokens.argmin(axis=1).tolist(), tokens.shape[1]
    return [count if count == end > 0 else width for count, end in zip(counts, ends, strict=True)]


def places(lengths: Sequence[int], width: int) -> Arrays:
    """The packed engine's own inputs. The longest text goes first, to where it fits best."""
    count = len(lengths)
    texts, spans = np.zeros(count * width, np.int32), [0] * (3 * count)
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
        texts[start : start + length] = text + 1
        spans[3 * text : 3 * text + 3] = row, width - room, length
    return {
        TEXTS: texts[: rows * width].reshape(rows, width),
        SPANS: np.array(spans, np.int32).reshape(count, 3),
    }


def for_engine(inputs: Arrays, mask: TokenMask | None) -> Arrays:
    """A call's inputs, with their places if the engine packs by a mask and they have none yet."""
    return (
        inputs if mask is None or TEXTS in inputs else with_places(inputs, mask, inputs[mask.name])
    )


def with_places(
    inputs: Mapping[str, _Given], mask: TokenMask, values: Array
) -> dict[str, _Given | Array]:
    """The packed engine's inputs. `values` are the mask's, on the host."""
    whole: dict[str, _Given | Array] = {**inputs}
    for name in mask.inputs:
        if (given := inputs[name]).shape[:2] != values.shape:
            whole[name] = _broadcast(name, given, values)
    return whole | places(text_lengths(values, mask), values.shape[1])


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
