"""Dividing a user's inputs into those that calibrate and those that judge."""

from collections.abc import Sequence

import numpy as np

from tacticopt.core.tensors import Arrays


def calibration_sets(sets: Sequence[Arrays]) -> list[Arrays]:
    """The first half, less every sample that the second half has too."""
    half = first_held_out(sets)
    # What every set shares, such as a table, is no sample.
    first = sets[0] if sets else {}
    names = [n for n in first if any(not np.array_equal(first[n], other[n]) for other in sets)]
    if not names:
        return []
    held_out = {sample for arrays in sets[half:] for sample in _samples(arrays, names)}
    kept = []
    for arrays in sets[:half]:
        samples = _samples(arrays, names)
        if own := [row for row, sample in enumerate(samples) if sample not in held_out]:
            # The gaps are filled with the others, since the model may fix its batch.
            rows = np.resize(own, len(samples))
            stacks = (name for name in names if arrays[name].shape[:1] == rows.shape)
            kept.append(arrays | {name: arrays[name][rows] for name in stacks})
    return kept


def first_held_out(sets: Sequence[Arrays]) -> int:
    return len(sets) // 2


def _samples(arrays: Arrays, names: Sequence[str]) -> list[int]:
    """A hash for each row of the batch."""
    batch = max((arrays[name] for name in names), key=np.size).shape[:1]
    stacks = [np.atleast_1d(arrays[name]) for name in names if arrays[name].shape[:1] == batch]
    return [hash(tuple(row.tobytes() for row in rows)) for rows in zip(*stacks, strict=True)]
