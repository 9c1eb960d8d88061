"""The frames of a CTC recognizer: recognizing them, their layout and blank, and decoding them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tacticopt.accuracy.metrics.vectors import are_distributions
from tacticopt.accuracy.preview import Preview, is_named
from tacticopt.core.arrays.saved_sets import CLASS, Samples
from tacticopt.core.records.tensors import Array, Arrays

_FEWEST_FRAMES = 12
# A character lasts a few frames. A segment of a map or of a recording lasts longer.
_LONGEST_MEAN_RUN = 3.5

# The digits and the blank.
FEWEST_CLASSES = 11
_FEWEST_LETTERS = 4
# The share of frames that are blank. Dense print has a third, and a detector's anchors have more.
_FEWEST_BLANKS, _MOST_BLANKS = 0.25, 0.99
# The share of characters that a blank parts from the next. Padding parts none.
_FEWEST_GAPS = 0.2
# A character leads the next class by this many nats, and by this share of its scores' deviation.
_LEAD, _LEAD_OF_DEVIATION = 1.5, 0.5
_MOST_TAGS = 256
_MOST_FRAMES = 256
_OTHER_NAMES = r"emb|feat|hidden|attn|attention|entit|slot|seg|mask|(?<![a-z])(ner|tags?)(?![a-z])"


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


# Recognizing a CTC recognizer's output by its values. Token tags, class maps, a detector's scores
# and hidden states may have one commonest class too. Decoding them would discard their places, so
# every sign of text must be there.


def may_be_frames(output: Array) -> bool:
    array = with_batch_axis(output)
    return output.dtype.kind in "fiu" and array.ndim == frame_rank(output) and output.ndim > 0


def text_outputs(names: Iterable[str], preview: Preview) -> list[str]:
    """Those of the outputs that are surely a recognizer's."""
    return [name for name in names if _is_text(name, preview)]


def holds_text(name: str, reference: Iterable[Arrays], characters: int = 1) -> bool:
    """Whether the output reads at least so many characters in these sets."""
    for outputs in reference:
        if (output := outputs[name]).size:
            ids = best_ids(likely_layouts(output)[0].lines(output))
            if (characters := characters - sum(map(len, decode(ids, blank_of([ids]))))) <= 0:
                return True
    return False


def _is_text(name: str, preview: Preview) -> bool:
    batches, samples = preview.batches(name), preview.samples[0]
    first, count = batches[0], known_lines(samples)
    is_beside_boxes = any(each.shape == (*first.shape[:2], 4) for each in preview.sets[0].values())
    if is_named(name, _OTHER_NAMES) or is_beside_boxes:
        return False
    if not (layout := text_layout(batches, count)):
        return False
    lines = layout.lines(first)
    labels = (samples.labels or {}).get(CLASS)
    if labels is not None and labels.size == math.prod(lines.shape[:2]):
        return False
    if first.ndim >= frame_rank(first):
        return True
    # Without a batch axis, frames look like the samples of a classifier with one common class.
    line = np.concatenate([best_ids(layout.lines(each))[0] for each in batches])
    has_vocabulary = lines.ndim == 3 and lines.shape[2] > _MOST_TAGS
    return samples.rows != lines.shape[1] and (has_vocabulary or _has_rhythm(line))


def text_layout(batches: Sequence[Array], count: int = 0) -> FrameLayout | None:
    """The layout in which these batches of one output read as text, if there is one."""
    if not all(may_be_frames(each) and each.size for each in batches):
        return None
    layouts = likely_layouts(batches[0], count)
    return next((way for way in layouts if _reads_as_text(list(map(way.lines, batches)))), None)


def _has_rhythm(line: Array) -> bool:
    """Whether one line's ids depend on their neighbours, as a batch's shuffled answers do not."""
    is_spoken = line != blank_of([line[None]])
    after, before = line[1:][is_spoken[:-1]], line[:-1][is_spoken[:-1]]
    shares = np.unique(line[is_spoken], return_counts=True)[1] / len(line)
    by_chance = len(before) * (shares.sum() - np.square(shares).sum() / shares.sum())
    clashes = np.count_nonzero(is_spoken[1:][is_spoken[:-1]] & (after != before))
    repeats, repeats_by_chance = np.count_nonzero(after == before), len(before) * shares.max()
    is_sparser = clashes < by_chance - 2 * np.sqrt(by_chance)
    return bool(is_sparser or repeats > repeats_by_chance + 3 * np.sqrt(repeats_by_chance) + 1)


def _reads_as_text(batches: Sequence[Array]) -> bool:
    ids = list(map(best_ids, batches))
    blank, first = blank_of(ids), batches[0]
    has_scores = first.dtype.kind == "f"
    classes = first.shape[-1] if has_scores else max(int(each.max()) for each in ids) + 1
    blanks = sum(np.count_nonzero(each == blank) for each in ids) / sum(each.size for each in ids)
    if classes < FEWEST_CLASSES or not _FEWEST_BLANKS <= blanks <= _MOST_BLANKS:
        return False
    letters = Counter(c for each in ids for line in decode(each, blank) for c in line)
    gaps = sum(_inner_gaps(each, blank) for each in ids)
    return (
        len(letters) >= _FEWEST_LETTERS
        and gaps >= _FEWEST_GAPS * letters.total()
        and 2 * sum(has_short_runs(each, blank) for each in ids) > len(ids)
        and not (classes <= _MOST_TAGS and _are_spans(ids, blank))
        and (not has_scores or _are_decided(batches, [each != blank for each in ids]))
    )


def _inner_gaps(ids: Array, blank: int) -> int:
    is_spoken = ids != blank
    return int(run_starts(is_spoken)[is_spoken].sum() - is_spoken.any(axis=1).sum())


def _are_spans(batches: Sequence[Array], blank: int) -> bool:
    """Whether many runs only ever continue one other class, as the tag I-PER continues B-PER."""
    before: dict[int, Counter[int]] = defaultdict(Counter)
    for ids in batches:
        previous = np.pad(ids, ((0, 0), (1, 0)), constant_values=blank)[:, :-1]
        begins = run_starts(ids) & (ids != blank)
        for own, other in zip(ids[begins].tolist(), previous[begins].tolist(), strict=True):
            before[own][other] += 1
    continuing = 0
    for own, counts in before.items():
        other, count = counts.most_common(1)[0]
        # A tag is numbered next to the one that it continues, or else is seen often enough.
        is_shown = count >= 3 or abs(own - other) == 1
        continuing += count * (other != blank and is_shown and count >= 0.9 * counts.total())
    return continuing >= 0.15 * sum(counts.total() for counts in before.values())


def _are_decided(batches: Sequence[Array], are_spoken: Sequence[Array]) -> bool:
    """Whether the characters' scores are class scores with a clear winner, and not features."""
    if len({lines.shape[-1] for lines in batches}) > 1:
        return False
    pairs = zip(batches, are_spoken, strict=True)
    scores = np.concatenate([lines[at] for lines, at in pairs])[:_MOST_FRAMES].astype(np.float32)
    if scores.min() >= 0 and are_distributions(scores):
        scores = np.log(np.maximum(scores, 1e-9))
    second, best = np.partition(scores, -2)[:, -2:].T
    # The peaks of a spectrum or of rectified features differ in height.
    if scores.min() >= 0 and np.quantile(best, 0.9) > 2 * np.quantile(best, 0.1):
        return False
    with np.errstate(all="ignore"):
        deviations = np.maximum(scores, best[:, None] - 50).std(axis=1)
        leads = best - second >= np.maximum(_LEAD, _LEAD_OF_DEVIATION * deviations)
    return bool(leads.mean() > 0.5)
