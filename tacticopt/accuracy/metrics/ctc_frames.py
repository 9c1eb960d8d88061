"""The frames of a CTC recognizer: their layout, their blank, and their greedy decoding."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tacticopt.core.arrays.samples import CLASS, Samples
from tacticopt.core.records.tensors import Array

_FEWEST_FRAMES = 12
# A character lasts a few frames. A segment of a map or of a recording lasts longer.
_LONGEST_MEAN_RUN = 3.5


class FrameLayout(NamedTuple):
    # Otherwise the classes come last, or the output holds ids.
    has_time_last: bool = False
    has_time_first: bool = False

    def lines(self, output: Array) -> Array:
        """Scores as [lines, frames, classes], or ids as [lines, frames]."""
        array = with_batch_axis(output)
        if self.has_time_last:
            return array.swapaxes(1, 2)
        return array.swapaxes(0, 1) if self.has_time_first else array


def frame_rank(output: Array) -> int:
    return 3 if output.dtype.kind == "f" else 2


def with_batch_axis(output: Array) -> Array:
    """Drop the further axes of one, such as a line's pooled height, and add a missing batch."""
    while output.ndim > frame_rank(output) and 1 in output.shape[1:]:
        output = output.squeeze(output.shape.index(1, 1))
    return output[None] if output.ndim < frame_rank(output) else output


def best_ids(lines: Array) -> Array:
    return np.asarray(lines.argmax(axis=-1)) if lines.dtype.kind == "f" else lines.astype(int)


def run_starts(ids: Array) -> Array:
    starts = np.ones(ids.shape, dtype=bool)
    starts[:, 1:] = ids[:, 1:] != ids[:, :-1]
    return starts


def blank_votes(ids: Array) -> Counter[int]:
    """The blank has the most frames, and the most runs of them."""
    kinds, counts = np.unique(np.append(ids, ids[run_starts(ids)]), return_counts=True)
    return Counter(dict(zip(kinds.tolist(), counts.tolist(), strict=True)))


def blank_of(batches: Iterable[Array]) -> int:
    return sum(map(blank_votes, batches), Counter[int]()).most_common(1)[0][0]


def has_short_runs(ids: Array, blank: int) -> bool:
    is_spoken = ids != blank
    return bool(is_spoken.sum() <= _LONGEST_MEAN_RUN * (is_spoken & run_starts(ids)).sum())


def decode(ids: Array, blank: int) -> list[list[int]]:
    """Each line's characters: repeats merged, and blanks dropped."""
    are_kept = run_starts(ids) & (ids != blank)
    return [line[is_kept].tolist() for line, is_kept in zip(ids, are_kept, strict=True)]


def known_lines(samples: Samples) -> int:
    """The number of a batch's lines where names or labels tell it, or else 0."""
    labels = (samples.labels or {}).get(CLASS, np.zeros(0))
    return len(samples.names) or (len(labels) if labels.ndim > 1 else 0)


def label_lines(samples: Samples, lines: int) -> Array | None:
    """The labels as a row of ids for each line, if they are such."""
    labels = (samples.labels or {}).get(CLASS)
    if labels is None or labels.dtype.kind not in "fiu" or np.any(labels != np.rint(labels)):
        return None
    labels = labels[None] if labels.ndim == 1 and lines == 1 else labels
    is_sequence = labels.ndim == 2 and len(labels) == lines and labels.shape[1] > 1
    return labels.astype(int) if is_sequence else None


def likely_layouts(output: Array, count: int = 0) -> list[FrameLayout]:
    """The ways to read an output, the likelier first. `count` is its number of lines, if known."""
    array = with_batch_axis(output)
    if count in array.shape[:2] and array.shape[0] != array.shape[1]:
        has_time_first = count != len(array)
    else:
        has_time_first = _is_time_first(best_ids(array))
    layouts = [FrameLayout(has_time_first=has_time_first)]
    if array.dtype.kind != "f":
        return layouts
    # The blank's mean score stands out, as no frame's does.
    with np.errstate(all="ignore"):
        by_class, by_frame = (array.mean(axis=(0, axis), dtype=np.float32).max() for axis in (1, 2))
    layouts.insert(int(not by_frame > by_class), FrameLayout(has_time_last=True))
    return layouts


def _is_time_first(ids: Array) -> bool:
    """In time a character is mostly followed by itself or the blank, and across lines by chance.

    Where that says little, a line has more frames than a batch has lines.
    """
    blank = blank_of([ids])

    def clashes(rows: Array) -> tuple[int, int]:
        is_spoken = rows[:, :-1] != blank
        is_other = (rows[:, 1:] != blank) & (rows[:, 1:] != rows[:, :-1])
        return int((is_spoken & is_other).sum()), int(is_spoken.sum())

    is_first_longer = ids.shape[0] > ids.shape[1]
    along_longer = ids.T if is_first_longer else ids
    (longer, of_longer), (shorter, of_shorter) = clashes(along_longer), clashes(along_longer.T)
    expected = longer * of_shorter / max(of_longer, 1)
    is_shorter = shorter < min(0.7 * expected, expected - 4 * math.sqrt(expected))
    # Copies of one line never clash either.
    is_plausible = min(ids.shape) >= _FEWEST_FRAMES and has_short_runs(along_longer.T, blank)
    return bool(is_first_longer != (is_shorter and is_plausible))
