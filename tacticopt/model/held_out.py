"""Dividing a user's inputs into those that calibrate and those that judge."""

from collections.abc import Sequence

import numpy as np

from tacticopt.core.tensors import Arrays


def calibration_sets(sets: Sequence[Arrays]) -> list[Arrays]:
    """The first half, less every sample that the second half has too."""
    half = first_held_out(sets)
    held_out = {sample for arrays in sets[half:] for sample in _samples(arrays)}
    kept = []
    for arrays in sets[:half]:
        samples = _samples(arrays)
        if own := [row for row, sample in enumerate(samples) if sample not in held_out]:
            # The gaps are filled with the others, since the model may fix its batch.
            rows = np.resize(own, len(samples))
            kept.append({n: a[rows] if a.shape[:1] == rows.shape else a for n, a in arrays.items()})
    return kept


def first_held_out(sets: Sequence[Arrays]) -> int:
    return len(sets) // 2


def _samples(arrays: Arrays) -> list[int]:
    """A hash for each row of the batch."""
    batch = max(arrays.values(), key=np.size).shape[:1]
    stacks = [np.atleast_1d(array) for array in arrays.values() if array.shape[:1] == batch]
    return [hash(tuple(row.tobytes() for row in rows)) for rows in zip(*stacks, strict=True)]
