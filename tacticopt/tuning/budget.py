"""The limits of a search, and the clock that runs against them."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from tacticopt.core.errors import InputError
from tacticopt.core.records.record import REFIT, Record, Trial
from tacticopt.core.text import counted, format_duration

_DEFAULT_BUILDS = 12
_DEFAULT_RANGE_S = (20.0, 2 * 3600.0)
# With no finished trial to go by, a build on a small board may rightly take this long.
_FIRST_TIMEOUT_S = 3600.0
_SHORTEST_TIMEOUT_S = 60.0
_SHORTEST_REPEATING_S, _REPEATING_SHARE = 2.0, 0.04
_SHORTEST_RACING_S, _RACING_SHARE = 30.0, 0.15
_TIMEOUT_FACTOR = 6


@dataclass(frozen=True)
class Limits:
    """Totals over every run of one search, unless they `are_additional` to the earlier runs."""

    budget_s: float | None = None
    trials: int | None = None
    trial_timeout_s: float | None = None
    are_additional: bool = False
    # A hard limit on this run's time, whatever the other limits allow.
    ceiling_s: float | None = None
    # Go on even if the search had tried everything, since this release has more to try.
    reopens: bool = False

    def __post_init__(self) -> None:
        if self.trials is not None and self.trials < 1:
            raise InputError(f"A search cannot have {self.trials} trials.", "Give 1 or more.")

    def exceed(self, record: Record) -> bool:
        """Whether these limits leave room beyond the search that made the record."""
        effort = record.effort
        if self.are_additional:
            return self.reopens or effort.stopped_by != "exhausted"
        if (self.budget_s is None and self.trials is None) or effort.stopped_by == "exhausted":
            return False
        used_s = effort.budget_s if effort.stopped_by == "budget" else effort.spent_s
        has_time = self.budget_s is None or self.budget_s > (used_s or 0.0)
        return has_time and (self.trials is None or self.trials > len(searched(record.trials)))


@dataclass
class TimeUse:
    """Time spent in builds and in timed launches, which any tuner would have to spend."""

    building_s: float = 0.0
    timing_s: float = 0.0
    forms_s: float = 0.0


class Budget:
    def __init__(self, limits: Limits, clock: Callable[[], float] = time.monotonic) -> None:
        self.limits = limits
        self._clock = clock
        self._origin = clock()
        self._earlier_s = 0.0
        self.trial_limit = limits.trials

    @property
    def spent_s(self) -> float:
        return self._clock() - self._origin

    @property
    def repeating_s(self) -> float:
        """The most time for the calls which show that a winner's answers repeat."""
        return max(_SHORTEST_REPEATING_S, _REPEATING_SHARE * self.spent_s)

    @property
    def racing_s(self) -> float:
        """The most time for one race. Without a budget, slow loads would outlast the builds."""
        if self.limits.budget_s is not None:
            return math.inf
        return max(_SHORTEST_RACING_S, _RACING_SHARE * self.spent_s)

    def carry_over(self, seconds: float, trials: int) -> None:
        self._origin -= seconds
        self._earlier_s = seconds
        if self.limits.are_additional and self.trial_limit:
            self.trial_limit += trials

    @contextmanager
    def paused(self) -> Iterator[None]:
        spent_s = self.spent_s
        try:
            yield
        finally:
            self._origin = self._clock() - spent_s

    def preparing(self) -> AbstractContextManager[None]:
        """The default budget is for builds, so the reference and calibration do not use it up."""
        limits = self.limits
        is_default = (limits.budget_s, limits.trials, limits.ceiling_s) == (None, None, None)
        return self.paused() if is_default else nullcontext()

    def total_s(self, trials: Sequence[Trial]) -> float | None:
        limits, own_s = self.limits, self._own_s(trials)
        totals = [] if limits.ceiling_s is None else [self._earlier_s + limits.ceiling_s]
        if own_s is not None:
            totals.append(own_s + (self._earlier_s if limits.are_additional else 0.0))
        return min(totals, default=None)

    def _own_s(self, trials: Sequence[Trial]) -> float | None:
        """Return the time limit. With no limits given, it allows a dozen builds like the first."""
        if self.limits.budget_s is not None or self.limits.trials is not None:
            return self.limits.budget_s
        first = next((trial.seconds for trial in _built(trials)), None)
        shortest, longest = _DEFAULT_RANGE_S
        return None if first is None else min(longest, max(shortest, _DEFAULT_BUILDS * first))

    def remaining_s(self, trials: Sequence[Trial]) -> float:
        return (self.total_s(trials) or math.inf) - self.spent_s

    def trials_left(self, trials: Sequence[Trial]) -> float:
        return (self.trial_limit or math.inf) - len(searched(trials))

    def forecast(self, trials: Sequence[Trial]) -> str | None:
        """How long the search will take, once a finished build gives the means to tell."""
        if not (trial_s := expected_trial_s(trials)):
            return None
        left, seconds = max(0, self.trials_left(trials)), max(0, self.remaining_s(trials))
        if not left:
            return None
        if left * trial_s < seconds:
            more = f"{format_duration(left * trial_s)} for {counted(int(left), 'more trial')}"
            return f"The search will take about {more}, and a final race."
        return f"The search will take up to {format_duration(seconds)} more. --budget changes that."

    def timeout_s(self, trials: Sequence[Trial]) -> float:
        """How long a step may take before it counts as hung."""
        slowest = max((trial.seconds for trial in _built(trials)), default=None)
        if self.limits.trial_timeout_s or slowest is None:
            return self.limits.trial_timeout_s or _FIRST_TIMEOUT_S
        return max(_SHORTEST_TIMEOUT_S, _TIMEOUT_FACTOR * slowest)


def searched(trials: Sequence[Trial]) -> list[Trial]:
    """The candidates, without the leader's last builds."""
    return [trial for trial in trials if trial.finishes is None]


def expected_trial_s(trials: Sequence[Trial]) -> float:
    whole = [trial.seconds for trial in _built(searched(trials)) if trial.same_as is None]
    return max(whole[-3:], default=0.0)


def _built(trials: Sequence[Trial]) -> list[Trial]:
    """The trials that show how long a build takes. A refit is far quicker than any."""
    return [trial for trial in trials if trial.status != "failed" and trial.origin != REFIT]
