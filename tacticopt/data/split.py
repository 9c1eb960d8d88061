"""The split of a dataset into calibration, selection and held-out parts, and its copied samples."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tacticopt.core.arrays.saved_sets import ScaledPixels, Sets
from tacticopt.core.records.tensors import Array, Arrays

# Ranges settle long before these many, and calibration runs on the host.
_MOST_CALIBRATION_SETS = 256
_CALIBRATION_SAMPLES = 512


@dataclass(frozen=True)
class Split:
    """Indexes of batches. The last batch never calibrates."""

    calibration: Sequence[int] = ()
    # Every candidate is judged on these, and only the winner on the held-out ones.
    selection: Sequence[int] = ()
    held_out: Sequence[int] = ()
    is_interleaved: bool = False

    @classmethod
    def interleaved(cls, count: int) -> "Split":
        """Deal batches out in turn, since they may be sorted by class."""
        calibration = range(0, count - 1, 2 * math.ceil(count / (2 * _MOST_CALIBRATION_SETS) or 1))
        rest = [index for index in range(count) if index not in calibration]
        return cls(calibration, rest[::2], rest[1::2], is_interleaved=True)

    def without_calibration(self) -> "Split":
        every = sorted((*self.calibration, *self.selection, *self.held_out))
        if self.is_interleaved:
            return Split((), every[::2], every[1::2])
        # Stratified parts take the classes in turn, so every second batch would miss some of them.
        lacking = max(0, math.ceil(len(every) / 2) - len(self.selection))
        first, second = self.calibration[:lacking], self.calibration[lacking:]
        return Split((), [*first, *self.selection], [*second, *self.held_out])

    def without_holding_out(self) -> "Split":
        return Split(self.calibration, sorted((*self.selection, *self.held_out)))


def stratified_parts(classes: Array, batch: int) -> list[Array]:
    """Split shuffled samples three ways. Returns the indexes of the samples of each part.

    Calibration takes the classes in turn, and at most half of any. The other parts, and each of
    their batches, have the classes in their true proportions. Parts end with a batch if they can.
    """
    _, kinds, counts = np.unique(classes, return_inverse=True, return_counts=True)
    by_class = np.argsort(kinds, kind="stable")
    ranks = np.empty(len(kinds), dtype=int)
    ranks[by_class] = np.arange(len(kinds)) - np.repeat(np.cumsum(counts) - counts, counts)
    (eligible,) = np.nonzero(ranks < counts[kinds] // 2)
    wanted = max(len(counts), min(len(kinds) // 4, _CALIBRATION_SAMPLES))
    calibration = eligible[np.argsort(ranks[eligible], kind="stable")]
    calibration = calibration[: batch * math.ceil(wanted / batch)]
    taken = np.bincount(kinds[calibration], minlength=len(counts))
    rest = np.setdiff1d(np.arange(len(kinds)), calibration)
    places = (ranks[rest] - taken[kinds[rest]] + 0.5) / (counts - taken)[kinds[rest]]
    rest = rest[np.argsort(places, kind="stable")]
    half = batch * round(len(rest) / 2 / batch) if len(rest) >= 2 * batch else (len(rest) + 1) // 2
    return [calibration, rest[:half], rest[half:]]


def calibration_sets(sets: Sets, indexes: Sequence[int]) -> Iterator[Arrays]:
    """Yield the sets at `indexes`, without the samples that are also in another set."""
    if not (names := _varying_inputs(sets)):
        return
    others = (arrays for index, arrays in enumerate(sets) if index not in indexes)
    validating = {sample for arrays in others for sample in _samples(arrays, names)}
    for index, arrays in enumerate(sets):
        if index not in indexes:
            continue
        samples = _samples(arrays, names)
        if own := [row for row, sample in enumerate(samples) if sample not in validating]:
            # The gaps are filled with the other rows, since the model may fix its batch size.
            rows = np.resize(own, len(samples))
            stacks = (name for name in names if arrays[name].shape[:1] == rows.shape)
            yield arrays | {name: arrays[name][rows] for name in stacks}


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


def row_hashes(inputs: Mapping[str, Array | ScaledPixels], rows: int) -> list[int]:
    """A hash of each sample's inputs. An input without a row for each belongs to them all."""
    arrays = [each.pixels if isinstance(each, ScaledPixels) else each for each in inputs.values()]
    stacks = [each for each in arrays if rows and each.shape[:1] == (rows,)]
    shared = hash(tuple(each.tobytes() for each in arrays if not rows or each.shape[:1] != (rows,)))
    return [hash((shared, *(each[row].tobytes() for each in stacks))) for row in range(rows or 1)]


def find_copies(batches: Iterable[tuple[Sequence[int], int]]) -> list[tuple[int, ...]]:
    """For each batch, the rows that were seen before. A batch is its hashes and its filler rows."""
    seen: set[int] = set()
    copies = []
    for hashes, repeated in batches:
        own = []
        for row in range(repeated, len(hashes)):
            if hashes[row] in seen:
                own.append(row)
            seen.add(hashes[row])
        copies.append(tuple(own))
    return copies
