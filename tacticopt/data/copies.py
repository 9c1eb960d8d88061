"""Finding the samples of a dataset that are copies of others."""

from collections.abc import Iterable, Mapping, Sequence

from tacticopt.core.arrays.saved_sets import ScaledPixels
from tacticopt.core.records.tensors import Array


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
