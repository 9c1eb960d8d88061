"""The calibration/validation split of a user's input sets."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from tacticopt.core.saved_sets import Sets
from tacticopt.core.tensors import Arrays


def calibration_sets(sets: Sets) -> Iterator[Arrays]:
    """Yield the first half of the sets, without the samples that are also in the second half."""
    half = first_held_out(sets)
    if not (names := _varying_inputs(sets)):
        return
    held_out = {sample for arrays in islice(sets, half, None) for sample in _samples(arrays, names)}
    for arrays in islice(sets, half):
        samples = _samples(arrays, names)
        if own := [row for row, sample in enumerate(samples) if sample not in held_out]:
            # The gaps are filled with the other rows, since the model may fix its batch size.
            rows = np.resize(own, len(samples))
            stacks = (name for name in names if arrays[name].shape[:1] == rows.shape)
            yield arrays | {name: arrays[name][rows] for name in stacks}


def first_held_out(sets: Sets) -> int:
    return len(sets) // 2


def _varying_inputs(sets: Sets) -> list[str]:
    """Return the inputs that vary between sets. A constant input, like a table, has no samples."""
    remaining = iter(sets)
    first = next(remaining, {})
    fixed = set(first)
    for other in remaining:
        if not (fixed := {name for name in fixed if np.array_equal(first[name], other[name])}):
            break
    return [name for name in first if name not in fixed]


def _samples(arrays: Arrays, names: Sequence[str]) -> list[int]:
    """A hash for each row of the batch."""
    batch = max((arrays[name] for name in names), key=np.size).shape[:1]
    stacks = [np.atleast_1d(arrays[name]) for name in names if arrays[name].shape[:1] == batch]
    return [hash(tuple(row.tobytes() for row in rows)) for rows in zip(*stacks, strict=True)]
