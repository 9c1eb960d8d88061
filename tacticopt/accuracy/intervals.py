"""95% intervals for the difference between two scores on the same samples."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tacticopt.core.records.tensors import Array
from tacticopt.measure.statistics import CONFIDENCE, t_critical

# Samples are dealt into this many groups, so a metric's memory does not grow with the dataset.
GROUPS = 20
_Z = 1.959964


class Scores(NamedTuple):
    reference: float | None
    candidate: float | None
    difference: float
    low: float
    high: float


def wilson(count: float, total: float) -> tuple[float, float]:
    """Wilson's score interval for a share, which stays wide when nothing was counted."""
    centre = (count + _Z**2 / 2) / (total + _Z**2)
    reach = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4) / (total + _Z**2)
    return max(0.0, centre - reach), min(1.0, centre + reach)


def chance_of_at_least(count: float, total: int, share: float) -> float:
    """The binomial tail. A part of an event is not counted."""
    if share >= 1 or count < 1:
        return 1.0
    if share <= 0:
        return 0.0

    def chance(events: int) -> float:
        ways = math.lgamma(total + 1) - math.lgamma(events + 1) - math.lgamma(total - events + 1)
        return math.exp(ways + events * math.log(share) + (total - events) * math.log1p(-share))

    return sum(map(chance, range(min(int(count), total), total + 1)))


def paired_shares(gained: float, lost: float, total: float) -> tuple[float, float]:
    """The interval of gains less losses, from their Wilson intervals (Newcombe's MOVER)."""
    up, down = gained / total, lost / total
    (up_low, up_high), (down_low, down_high) = wilson(gained, total), wilson(lost, total)
    # No sample is both gained and lost, so the two shares are negatively correlated.
    tie = math.sqrt(up * down / ((1 - up) * (1 - down))) if up and down else 0.0

    def reach(first: float, second: float) -> float:
        return math.sqrt(first**2 + second**2 + 2 * tie * first * second)

    return (
        up - down - reach(up - up_low, down_high - down),
        up - down + reach(up_high - up, down - down_low),
    )


def jackknife_reach(without: Callable[[int], float], samples: int) -> float:
    """Half an interval's width by the delete-a-group jackknife. `without` omits one group."""
    groups = min(GROUPS, samples)
    if groups < 2:
        return math.inf
    values = np.array([without(group) for group in range(groups)])
    reach = t_critical(groups - 1) * math.sqrt((groups - 1) * float(values.var()))
    return reach if math.isfinite(reach) else math.inf


def share_scores(
    reference: float, candidate: float, without: Callable[[int], float], samples: int
) -> Scores:
    """Scores from 0 to 1, with the jackknife's interval of their difference.

    The interval also allows for a kind of sample that is too rare to have turned up.
    """
    unseen = 1 - (1 - CONFIDENCE) ** (1 / max(samples, 1))
    reach, difference = math.hypot(jackknife_reach(without, samples), unseen), candidate - reference
    low, high = max(difference - reach, -reference), min(difference + reach, 1 - reference)
    return Scores(reference, candidate, difference, low, high)


def groups_of(first: int, count: int) -> Array:
    """The groups of `count` samples, of which the first is the dataset's number `first`."""
    return (first + np.arange(count)) % GROUPS


class Tally:
    """Paired outcomes of decisions: a sample has one, or one for each of its tokens or objects."""

    def __init__(self) -> None:
        self._samples = 0
        # By group: the decisions, those that the reference has right, and those lost and gained.
        self._sums = np.zeros((GROUPS, 4))
        self._is_clustered = False

    @property
    def decisions(self) -> int:
        return int(self._sums[:, 0].sum())

    def add(self, decisions: Array, right: Array, lost: Array, gained: Array) -> None:
        """Each array has a count for each sample."""
        counts = np.stack([decisions, right, lost, gained], axis=1).astype(np.float64)
        np.add.at(self._sums, groups_of(self._samples, len(counts)), counts)
        self._samples += len(counts)
        self._is_clustered |= bool(decisions.max(initial=0) > 1)

    def add_changes(self, decisions: Array, changed: Array) -> None:
        """With no labels, the reference is right by definition."""
        self.add(decisions, decisions, changed, np.zeros_like(changed))

    def scores(self) -> Scores:
        total, right, lost, gained = self._sums.sum(axis=0).tolist()
        if not total:
            return Scores(1.0, 1.0, 0.0, -1.0, 0.0)
        # Inserted characters may outnumber those that were to be read.
        candidate, reference = max(0.0, right + gained - lost) / total, max(0.0, right) / total
        difference, gained = (gained - lost) / total, min(gained, total)
        low, high = paired_shares(gained, min(lost, total - gained), total)
        if self._is_clustered:
            # The decisions of one sample tend to fail together.
            rest = self._sums.sum(axis=0) - self._sums
            differences = (rest[:, 3] - rest[:, 2]) / np.maximum(rest[:, 0], 1)
            reach = jackknife_reach(lambda group: differences[group], self._samples)
            low, high = min(low, difference - reach), max(high, difference + reach)
        low, high = max(low, -reference), min(high, 1 - reference)
        return Scores(reference, candidate, difference, min(low, difference), max(high, difference))
