"""Finding a plan: measure service times, shortlist by simulation, then decide by real runs."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from tacticopt.core.records.progress import Progress
from tacticopt.core.records.record import now
from tacticopt.core.records.serving import Goal, LoadRun, ServerConfig, ServingPlan, format_rate
from tacticopt.core.text import format_duration
from tacticopt.serving.load_generator import (
    FEWEST_REQUESTS,
    LONGEST_IDLE_S,
    Responses,
    judge,
    poisson_arrivals,
)
from tacticopt.serving.service_times import measure_service_times
from tacticopt.serving.simulation import (
    IDLE_LOAD,
    MOST_LOAD,
    Limit,
    QueueSimulation,
    fastest,
    handicap,
    quickest,
)
from tacticopt.serving.testbed import Choices, Testbed

DEFAULT_BUDGET_S = 45.0

# The budget's shares for the service times, for one trial run, and for one confirmation.
_MEASURING, _TRIAL, _CONFIRMATION = 0.2, 0.035, 0.12
_AMPLE_REQUESTS = 1000
_MOST_REQUESTS = 200_000
# A trial run of fewer requests may pass by luck. To overrule the simulation, its p99 must be within
# this share of the limit.
_TELLING_REQUESTS, _BEYOND_LUCK = 2000, 0.5
# The requests of a finalist's simulation, for each second of the budget.
_SIMULATED_PER_S = 800
_TRIALS_EACH = 4
_RATE_USED = 0.96
_CLOSE_ENOUGH = 1.08
# The shares of a rate at which it is confirmed, each if those before it failed.
_RETREATS = (1.0, 0.92, 0.8, 0.6, 0.35, 0.1)
# A run in which this share of all requests is late already is given up.
_HOPELESS = 0.03
# A short confirmation that is in doubt goes on for so many times as long, if the budget or so
# many seconds hold that.
_EXTENSION, _EXTENSION_S = 4, 10.0
_PLAINEST = ServerConfig()


@dataclass(frozen=True)
class Planned:
    """A plan, or else the lowest p99 that was seen."""

    plan: ServingPlan | None
    best_p99_ms: float


class Planner:
    def __init__(
        self,
        testbed: Testbed,
        choices: Choices,
        goal: Goal,
        budget_s: float,
        progress: Progress,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._testbed = testbed
        self._goal = goal
        self._budget_s = budget_s
        self._progress = progress
        self._clock = clock
        self._started = clock()
        self._random = np.random.default_rng(1)
        self._runs: list[LoadRun] = []
        self._notices: list[str] = []
        self._failed_confirmations = 0
        progress.stage("Measuring service times")
        self._samples = measure_service_times(
            testbed, choices, goal, _MEASURING * budget_s, clock, self._notices.append
        )
        self._simulation = QueueSimulation(self._samples)
        self._simulated = min(int(_SIMULATED_PER_S * budget_s), _MOST_REQUESTS)
        self._alone_ms = 1000 * float(np.median(self._samples.alone_s))
        self._limit = (
            Limit(goal.p99_ms, self._alone_ms, self._confirming_requests) if goal.p99_ms else None
        )

    def plan(self) -> Planned:
        goal, limit = self._goal, self._limit
        if limit and self._alone_ms > limit.p99_ms:
            return Planned(None, 1000 * float(np.quantile(self._samples.alone_s, 0.99)))
        if goal.rate_per_s:
            run = self._lowest_p99(goal.rate_per_s)
        else:
            assert limit, "a goal has a limit or a rate"
            run = self._highest_rate(limit)
        if run is None:
            return Planned(None, min(each.p99_ms for each in self._runs))
        if self._failed_confirmations > 2:
            self._notices.append(
                f"{self._failed_confirmations} confirmations failed where the service times "
                "promised room. If something else was using this machine, plan again."
            )
        plan = ServingPlan(
            now(),
            goal,
            run.config.max_batch,
            run.config.contexts,
            run.config.queue_delay_ms,
            run.rate_per_s,
            run.p99_ms,
            gpus=round((goal.rate_per_s or run.rate_per_s) / run.rate_per_s),
            shapes={},
            memory_bytes=self._testbed.footprint.of(run.config),
            seconds=0.0,
            service_times=tuple(self._samples.under_backlog(*cell) for cell in self._samples.cells),
            runs=tuple(self._runs),
            curve=self._simulation.longer(self._simulated // 2).curve(run.config),
            unplanned_curve=self._simulation.curve(_PLAINEST),
            notices=tuple(self._notices),
        )
        return Planned(replace(plan, seconds=self._clock() - self._started), run.p99_ms)

    def _highest_rate(self, limit: Limit) -> LoadRun | None:
        rates = self._shortlist(limit)
        self._warm(rates)
        tried = {config: self._bisect(config, rate, limit) for config, rate in rates.items()}
        found = {config: rate for config, rate in tried.items() if rate}
        if found:
            config = max(found, key=lambda each: found[each] / handicap(each))
            # Near capacity the p99 is steep in the rate, so a margin in time alone is none.
            is_at_most = found[config] >= MOST_LOAD * self._simulation.capacity(config)
            rate = found[config] * (1.0 if is_at_most else _RATE_USED)
        else:
            config = next(iter(rates))
            failed = (run.rate_per_s for run in self._runs if run.config == config)
            rate = min([rates[config], *failed])
        for share in _RETREATS:
            if (run := self._confirm(config, share * rate)).passed:
                return run
        return run if (run := self._confirm(_PLAINEST, self._idle_rate)).passed else None

    def _lowest_p99(self, total_rate: float) -> LoadRun | None:
        if self._limit:
            most = max(self._shortlist(self._limit).values())
        else:
            most = MOST_LOAD * max(map(self._simulation.capacity, self._simulation.configs(())))
        fewest = self._fewest_devices(total_rate, most)
        for share in _RETREATS:
            # A small count is tried again before it grows, since one stall can fail a run.
            rate = total_rate / round(fewest / share)
            configs = quickest(self._simulation, rate, self._alone_ms)
            self._warm(configs)
            trials = [self._try(c, rate) for c in configs if configs[1:] and self._has_time(rate)]
            best = min(
                trials, key=lambda r: (not r.kept_up, r.p99_ms * handicap(r.config)), default=None
            )
            if (run := self._confirm(best.config if best else configs[0], rate)).passed:
                return run
            if rate <= self._idle_rate and share < _RETREATS[1]:
                break
        return None

    def _fewest_devices(self, total_rate: float, most: float) -> int:
        """The simulation leaves a margin, so a real run decides where one device fewer may do."""
        devices = math.ceil(total_rate / most)
        if devices > 1 and self._limit:
            rate = total_rate / (devices - 1)
            configs = quickest(self._simulation, rate, self._alone_ms)[:1]
            if configs and self._has_time(rate) and self._is_telling(rate):
                self._warm(configs)
                run = self._try(configs[0], rate)
                return devices - (run.kept_up and run.p99_ms <= self._limit.aim_ms)
        return devices

    def _shortlist(self, limit: Limit) -> dict[ServerConfig, float]:
        """A stall among the service times may rule out everything, which only a real run may."""
        return (
            fastest(self._simulation, limit, self._simulated)
            or fastest(self._simulation.without_noise(), limit, self._simulated)
            or {_PLAINEST: self._idle_rate}
        )

    def _bisect(self, config: ServerConfig, rate: float, limit: Limit) -> float:
        """The highest rate that a trial run carried with a margin, or 0."""
        ceiling = MOST_LOAD * self._simulation.capacity(config)
        low, high, simulated = 0.0, math.inf, rate
        for trial in range(1, _TRIALS_EACH + 1):
            if not self._has_time(rate):
                break
            run = self._try(config, rate)
            is_telling = self._is_telling(rate) or run.p99_ms <= _BEYOND_LUCK * limit.p99_ms
            if run.kept_up and run.p99_ms <= limit.aim_ms and (is_telling or rate <= simulated):
                low = rate
            else:
                high = rate
            if _CLOSE_ENOUGH * low >= min(high, ceiling) or (low == simulated and not is_telling):
                break
            rate = math.sqrt(low * min(high, ceiling)) if low else rate * 0.85**trial
        return low

    def _warm(self, configs: Iterable[ServerConfig]) -> None:
        contexts, sizes = zip(*((each.contexts, each.max_batch) for each in configs), strict=True)
        self._testbed.warm(max(contexts), range(1, max(sizes) + 1))

    def _try(self, config: ServerConfig, rate: float) -> LoadRun:
        self._progress.stage(f"Trying {format_rate(rate)} requests/s with {config}")
        requests = _requests(rate, _TRIAL * self._budget_s)
        responses = self._serve(config, rate, requests)
        self._runs.append(judge(config, rate, requests, responses, self._goal.p99_ms))
        return self._runs[-1]

    def _confirm(self, config: ServerConfig, rate: float) -> LoadRun:
        """A run on new arrivals, after the choice, so that the figures owe nothing to selection."""
        requests = self._confirming_requests(rate)
        if self._left_s < 0:
            requests = _requests(rate, _TRIAL * self._budget_s)
        about = format_duration(self._seconds(rate, requests))
        self._progress.stage(f"Confirming {format_rate(rate)} requests/s with {config} ({about})")
        limit_ms, responses = self._goal.p99_ms, self._serve(config, rate, requests)
        run, more = judge(config, rate, requests, responses, limit_ms), _EXTENSION * requests
        # One stall fails a short run whose p99 is within the limit. The late requests still count.
        is_in_doubt = limit_ms and run.kept_up and not run.passed and run.p99_ms <= limit_ms
        if is_in_doubt and self._seconds(rate, more) < max(self._left_s, _EXTENSION_S):
            responses = responses.followed_by(self._serve(config, rate, more))
            run = judge(config, rate, requests + more, responses, limit_ms)
        self._runs.append(run)
        self._failed_confirmations += not run.passed
        return run

    def _serve(self, config: ServerConfig, rate: float, requests: int) -> Responses:
        limit_ms = self._goal.p99_ms
        # Without a limit, only a queue that holds a good part of the whole run is hopeless.
        late_s = limit_ms / 1000 if limit_ms else requests / rate / 4
        arrivals = poisson_arrivals(rate, requests, self._random)
        return self._testbed.serve(config, arrivals, late_s, int(_HOPELESS * requests))

    def _confirming_requests(self, rate: float) -> int:
        return _requests(rate, _CONFIRMATION * self._budget_s)

    def _is_telling(self, rate: float) -> bool:
        return _requests(rate, _TRIAL * self._budget_s) >= _TELLING_REQUESTS

    def _has_time(self, rate: float) -> bool:
        """Whether the budget holds a trial run, and after it a confirmation and its repeat."""
        requests = _requests(rate, _TRIAL * self._budget_s) + 2 * self._confirming_requests(rate)
        return self._seconds(rate, requests) < self._left_s

    def _seconds(self, rate: float, requests: int) -> float:
        """About how long a run takes, given that it skips idle spells."""
        return requests * min(1 / rate, self._samples.usual_s + 2 * LONGEST_IDLE_S)

    @property
    def _left_s(self) -> float:
        return self._started + self._budget_s - self._clock()

    @property
    def _idle_rate(self) -> float:
        return IDLE_LOAD * self._simulation.capacity(_PLAINEST)


def _requests(rate: float, seconds: float) -> int:
    """The requests in so many seconds, but never too few to support a p99."""
    fewest = _AMPLE_REQUESTS if 2 * rate * seconds > _AMPLE_REQUESTS else FEWEST_REQUESTS
    return max(fewest, int(float(f"{min(rate * seconds, _MOST_REQUESTS):.2g}")))
