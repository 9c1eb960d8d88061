"""Change-point detection on a latency series, and tests for drift, bimodality and stalls.

Each test is strict, because a false finding sends someone looking for a fault that is not there.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from typing import Literal

import numpy as np

from tacticopt.core.records.tensors import Array
from tacticopt.measure.sampling import Series

Figure = Literal["median", "mean"]

_WINDOWS = 36
_FEWEST_WINDOWS = 8
_FEWEST_PER_WINDOW = 3
_SHORTEST_LEVEL = 3
_MOST_STEPS = 3
# Another process's bursts leave the median alone and show only in the mean, which is noisier.
_SMALLEST_CHANGE: dict[Figure, float] = {"median": 1.05, "mean": 1.15}
_FIGURES: dict[Figure, Callable[[Array], float]] = {
    "median": lambda samples: float(np.median(samples)),
    "mean": lambda samples: float(np.mean(samples)),
}
# The share of the windows' variance that the levels may leave unexplained.
_UNEXPLAINED = 0.25
# About five standard errors of the difference of two medians.
_NOISE_MARGIN = 9.0
_ROUND_TRIP_CHANGE = 1.25
_HEAD = 5
_HEAD_CHANGE = 1.25
_RAREST_MODE = 0.15
_MODE_GAP = 1.15
_STALL_FACTOR = 2.0
_STALL_MS = 0.1
_WAKING_MS = 0.05


@dataclass(frozen=True)
class Change:
    kind: Literal["step", "drift"]
    figure: Figure
    start_s: float
    before_ms: float
    after_ms: float
    # The change shows only in the host's wall time, and not in the device time.
    is_round_trip: bool = False


@dataclass(frozen=True)
class Modes:
    fast_ms: float
    slow_ms: float
    slow_share: float
    # When the slow mode first showed.
    start_s: float


@dataclass(frozen=True)
class Stalls:
    """Launches that took far longer than usual."""

    count: int
    # The share of the total wall time that these stalls cost.
    share: float
    longest_ms: float

    def __add__(self, other: "Stalls") -> "Stalls":
        longest_ms = max(self.longest_ms, other.longest_ms)
        return Stalls(self.count + other.count, self.share + other.share, longest_ms)


def find_changes(series: Series) -> list[Change]:
    """Change points and drift: lasting changes of the latency level, in order of time."""
    if changes := _level_changes(series):
        return changes
    # Try wall time too: a short engine's device time hides its wait for a GPU time slice.
    return [
        replace(change, is_round_trip=True)
        for change in _level_changes(replace(series, device_ms=series.wall_ms))
        if abs(math.log(change.after_ms / change.before_ms)) >= math.log(_ROUND_TRIP_CHANGE)
    ]


def find_modes(series: Series) -> Modes | None:
    """Detect bimodal latency: two well separated levels that launches keep switching between."""
    logs = np.log(series.device_ms)
    if len(logs) < 10 / _RAREST_MODE:
        return None
    # The extremes are left out of the choice of the split, or a few stalls would decide it.
    ordered = np.sort(logs)[len(logs) // 50 : -(len(logs) // 50)]
    split = _best_split(ordered)
    is_slow = logs >= ordered[split]
    if not _RAREST_MODE <= is_slow.mean() <= 1 - _RAREST_MODE:
        return None
    fast, slow = (np.percentile(side, (10, 50, 90)) for side in (logs[~is_slow], logs[is_slow]))
    gap = slow[1] - fast[1]
    # Between two real modes lies a wide stretch with hardly any samples.
    if gap < math.log(_MODE_GAP) or slow[0] - fast[2] < gap / 2:
        return None
    if np.count_nonzero(np.diff(is_slow)) < 6:
        return None
    start_s = float(series.at_s[is_slow.argmax()])
    return Modes(math.exp(fast[1]), math.exp(slow[1]), float(is_slow.mean()), start_s)


def find_stalls(series: Series, changes: Sequence[Change] = ()) -> tuple[Stalls, Stalls]:
    """Stalls in which the host was late with the launch, and stalls in which the host waited.

    After a change point, stalls are judged against the new level.
    """
    edges = np.searchsorted(series.at_s, [change.start_s for change in changes])

    def medians(column: Array) -> Array:
        parts = [part for part in np.split(column, edges) if len(part)]
        return np.concatenate([np.full(len(part), np.median(part)) for part in parts])

    device_ms, host_ms, wall_ms = map(medians, series.columns[1:])
    # If another process keeps the GPU busy, every launch waits and the median itself is a stall.
    usual_ms = np.minimum(wall_ms, device_ms + host_ms + _WAKING_MS)
    lost_ms = series.wall_ms - usual_ms
    is_stall = lost_ms > np.maximum((_STALL_FACTOR - 1) * usual_ms, _STALL_MS)
    host_was_late = series.host_ms - host_ms > lost_ms / 2

    def stalls(chosen: Array) -> Stalls:
        share = float(lost_ms[chosen].sum() / series.wall_ms.sum())
        return Stalls(int(chosen.sum()), share, float(lost_ms[chosen].max(initial=0.0)))

    return stalls(is_stall & host_was_late), stalls(is_stall & ~host_was_late)


def _level_changes(series: Series) -> list[Change]:
    count = min(_WINDOWS, len(series.at_s) // _FEWEST_PER_WINDOW)
    # Windows are equal in time, not in samples, since a slow period has few samples.
    starts = np.linspace(series.at_s[0], series.at_s[-1], count, endpoint=False)
    edges = np.unique([*np.searchsorted(series.at_s, starts), len(series.at_s)])
    if len(edges) <= _FEWEST_WINDOWS:
        return []
    changes: list[Change] = []
    for figure, measure in _FIGURES.items():
        raw = np.log([measure(series.device_ms[start:end]) for start, end in pairwise(edges)])
        # A median filter of width 3, so that one bad window does not count as a level.
        levels = np.median(
            np.lib.stride_tricks.sliding_window_view(np.pad(raw, 1, "reflect"), 3), 1
        )
        changes = _steps(series, edges, levels, figure) or _drift(series, edges, levels, figure)
        if changes:
            break
    first_change_s = changes[0].start_s if changes and changes[0].kind == "step" else math.inf
    is_drifting = bool(changes) and changes[0].kind == "drift"
    return changes if is_drifting else _early_step(series.between(0, first_change_s)) + changes


def _steps(series: Series, edges: Array, levels: Array, figure: Figure) -> list[Change]:
    bounds = _segment(levels)
    changes = []
    onset = 0
    for start, split, end in zip(bounds, bounds[1:], bounds[2:], strict=False):
        before, after = float(np.median(levels[start:split])), float(np.median(levels[split:end]))
        fewest = min(edges[split] - edges[start], edges[end] - edges[split])
        if abs(after - before) < _smallest_change(series, figure, fewest):
            continue
        # A slope can be cut into levels too, but only a step makes most of its change at once.
        if (levels[split + 1] - levels[split - 2]) / (after - before) < 0.7:
            return []
        # The ranges of two close steps overlap, so each begins no earlier than the last onset.
        first, last = max(edges[split - 2], onset), edges[split + 2]
        before_ms, after_ms = math.exp(before), math.exp(after)
        onset = first + _onset(series.device_ms[first:last], figure, before_ms, after_ms)
        changes.append(Change("step", figure, float(series.at_s[onset]), before_ms, after_ms))
    return changes


def _onset(samples: Array, figure: Figure, before_ms: float, after_ms: float) -> int:
    """Where a step between two known levels falls: the peak of the CUSUM about their midpoint."""
    towards_before = ((before_ms + after_ms) / 2 - samples) * np.sign(after_ms - before_ms)
    # A median counts only the side that a sample is on, however far out it lies.
    evidence = np.sign(towards_before) if figure == "median" else towards_before
    return int(np.cumsum(evidence)[:-1].argmax()) + 1


def _smallest_change(series: Series, figure: Figure, samples: int) -> float:
    """The smallest log ratio to report: large enough to matter, and above the sampling noise."""
    jitter = float(np.median(np.abs(np.diff(np.log(series.device_ms)))))
    return max(math.log(_SMALLEST_CHANGE[figure]), _NOISE_MARGIN * jitter / math.sqrt(samples))


def _segment(levels: Array) -> list[int]:
    """Piecewise-constant least-squares fit: the bounds of the fewest segments that fit, or []."""
    sums, squares = (np.concatenate([[0.0], np.cumsum(v)]).tolist() for v in (levels, levels**2))

    def residue(bounds: tuple[int, ...]) -> float:
        return float(
            sum(
                squares[end] - squares[start] - (sums[end] - sums[start]) ** 2 / (end - start)
                for start, end in pairwise(bounds)
            )
        )

    size = len(levels)
    # Allow fewer steps for few windows, which would overfit the noise.
    for steps in range(1, min(_MOST_STEPS, size // _FEWEST_WINDOWS) + 1):
        cuts = ((0, *splits, size) for splits in combinations(range(1, size), steps))
        allowed = (
            b for b in cuts if all(end - start >= _SHORTEST_LEVEL for start, end in pairwise(b))
        )
        best = min(allowed, key=residue)
        if residue(best) <= _UNEXPLAINED * residue((0, size)):
            return list(best)
    return []


def _drift(series: Series, edges: Array, levels: Array, figure: Figure) -> list[Change]:
    fifth = max(2, len(levels) // 5)
    before, after = float(np.median(levels[:fifth])), float(np.median(levels[-fifth:]))
    fewest = min(edges[fifth], edges[-1] - edges[-1 - fifth])
    if abs(after - before) < _smallest_change(series, figure, fewest):
        return []
    trend = np.corrcoef(np.arange(len(levels)), levels)[0, 1]
    if abs(trend) < 0.75:
        return []
    progress = (levels - before) / (after - before)
    # The drift starts at the last unmoved window before the halfway mark.
    unmoved = np.flatnonzero(progress[: int((progress > 0.5).argmax())] < 0.05)
    start_s = float(series.at_s[edges[unmoved[-1] if len(unmoved) else 0]])
    return [Change("drift", figure, start_s, math.exp(before), math.exp(after))]


def _early_step(series: Series) -> list[Change]:
    """Detect a fast start that is too short to fill a window. A slow start is only warm-up."""
    samples = series.device_ms
    if len(samples) < 4 * _HEAD:
        return []
    before, after = float(np.median(samples[:_HEAD])), float(np.median(samples[_HEAD:]))
    is_quick = samples < math.sqrt(before * after)
    onset = int(np.cumsum(np.where(is_quick, 1, -1)).argmax()) + 1
    if after < _HEAD_CHANGE * before or onset < _HEAD or is_quick[onset:].mean() > 0.02:
        return []
    return [Change("step", "median", float(series.at_s[onset]), before, after)]


def _best_split(values: Array) -> int:
    """The least-squares change point: the split whose two means explain the most variance."""
    sizes = np.arange(1, len(values))
    deviations = np.cumsum(values - values.mean())[:-1]
    return int((deviations**2 / (sizes * (len(values) - sizes))).argmax()) + 1
