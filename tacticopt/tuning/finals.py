"""The end of a search: race the finalists, measure the winner afresh, and attribute its gain."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tacticopt.backends.protocol import EngineFiles
from tacticopt.backends.repeating import CALLS
from tacticopt.core.errors import BackendError
from tacticopt.core.records.knobs import (
    BUCKET_PROFILES,
    BUCKETS,
    CUDA_GRAPH,
    PACKING,
    PRECISION,
    Settings,
)
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.record import (
    BUCKETED,
    DEFAULT,
    PACKED,
    SURVEY,
    Baseline,
    Outcome,
    Trial,
)
from tacticopt.core.records.timing import Layer, Race
from tacticopt.core.records.traffic import EXPORTED, WINNER, Call, CallTimes, calls_per_sample
from tacticopt.core.text import counted
from tacticopt.measure.race import LOADS, RacePlan, leader, sampling_seconds
from tacticopt.measure.statistics import estimate, speedup, verdict
from tacticopt.tuning.budget import Budget, searched
from tacticopt.tuning.candidates import CandidateFiles
from tacticopt.tuning.strategy.space import Contender, Space
from tacticopt.tuning.study import Study
from tacticopt.workers.group import WorkerGroup
from tacticopt.workers.job_specs import ProfileJob, RaceJob, TimingJob, TrafficJob
from tacticopt.workers.jobs import A, Jobs, R

_FINALISTS = 4
# Screening times one load, so it can be wrong by a few percent, but not by this factor.
_IN_CONTENTION = 1.15
# The finals take at most this share of a budget, however slowly the engines load.
_LARGEST_SHARE = 0.5
# Near-ties take twice the loads, and are common.
_ALLOWANCE = 1.5
_STORING_S = 0.5
# For the winner's costs and layers, its repeated calls, and its figure.
_LATER_LOADS = 8
# Even an overspent budget gets this much time, which for a small engine is a whole race.
_SHORTEST_RACE_S = 1.0

REWRITES = "rewrites"
BUILD_SETTINGS = "build_settings"
TACTICS = "tactics"
# For a search that built no engine between two changes.
PRECISION_AND_REWRITES = "precision_and_rewrites"
REWRITES_AND_SETTINGS = "rewrites_and_settings"


class Finals:
    def __init__(
        self,
        workers: WorkerGroup,
        candidates: CandidateFiles,
        budget: Budget,
        progress: Progress,
        space: Space,
        seed: int,
        champion: int | None,
        study: Study,
    ) -> None:
        """`champion` is the trial that an earlier run of this search stored. It always races."""
        self._workers = workers
        self._candidates = candidates
        self._budget = budget
        self._progress = progress
        self._space = space
        self._champion = champion
        self._study, self._use = study, study.use
        self._seed = seed

    def worth_keeping(self, trials: list[Trial]) -> set[int]:
        """The trials whose engines the finals may need."""
        finalists = self._finalists(trials, _FINALISTS)
        steps = [
            step for each in finalists for step in steps_to(self._space, each, trials).values()
        ]
        baselines = self._space.baseline_contenders(trials).values()
        return {contender.trial.number for contender in (*finalists, *steps, *baselines)}

    def reserve_s(self, trials: list[Trial], budget_s: float | None) -> float:
        """The time to hold back from trials."""
        if not self._space.ranking(trials):
            return 0.0
        needed = _ALLOWANCE * sum(self._seconds(trials, _FINALISTS))
        needed += _STORING_S + self._repeating_s(trials)
        return min(needed, _LARGEST_SHARE * (budget_s or math.inf))

    def run(self, all_trials: list[Trial]) -> Outcome:
        space = self._space
        trials = self._candidates.on_disk(all_trials)
        baselines = space.baseline_contenders(trials)
        eligible = [each for each in baselines.values() if space.standing(each) == "eligible"]

        # Fewer finalists are better than fewer loads.
        available = self._available_s(all_trials)
        counts = range(_FINALISTS, 0, -1)
        count = next((n for n in counts if sum(self._seconds(trials, n)) <= available), 1)
        rivals = self._rivals(trials, count)
        winner, race = next(iter(rivals.values())), None
        if len(rivals) > 1:
            seconds = max(available - self._seconds(trials, count)[1], available / 4)
            title = f"Racing {counted(len(rivals), 'engine')}"
            race = self._race(title, rivals, seconds, all_trials)
            winner = rivals[leader(race)]

        while True:
            steps = steps_to(self._space, winner, trials)
            field = _by_name([winner, *baselines.values(), *steps.values()])
            seconds = self._available_s(all_trials)
            confirmation = self._race("Confirming on fresh samples", field, seconds, all_trials)
            figures = {name: lane.figures for name, lane in confirmation.lanes.items()}
            ratios = {name: speedup(figures[name], figures[winner.name]) for name in field}
            better = [each for each in eligible if verdict(ratios[each.name]) == "slower"]
            if not better:
                break
            # A baseline beat the race's winner. These samples chose the baseline, so it needs fresh
            # ones.
            winner = min(better, key=lambda each: ratios[each.name].value)
            eligible = [each for each in eligible if each != winner]

        costs = self._measured(Jobs.costs, TimingJob(self._plan_of(winner)), all_trials)
        latency, request = estimate(figures[winner.name]), space.request
        median_ms = float(np.average(costs.medians_ms, weights=request.weights))
        return Outcome(
            trial=winner.trial.number,
            lane=winner.name,
            baseline=next((name for name, each in baselines.items() if each == winner), None),
            settings=space.settings_of(winner),
            latency_ms=latency,
            median_ms=latency.value if self._space.request.objective == "median" else median_ms,
            overheads=costs.overheads,
            baselines={
                name: Baseline(
                    trial=each.trial.number,
                    settings=space.settings_of(each),
                    standing=space.standing(each),
                    latency_ms=estimate(figures[each.name]),
                    speedup=ratios[each.name],
                    verdict=verdict(ratios[each.name]),
                )
                for name, each in baselines.items()
            },
            gains=gains_of({cause: ratios[each.name].value for cause, each in steps.items()}),
            race=race,
            confirmation=confirmation,
            served_ms=costs.medians_ms if request.served else (),
            layers=self._layers([winner, *list(baselines.values())[:1]], all_trials),
            traffic=self._study.traffic,
            calls=self._call_times(winner, baselines, all_trials),
        )

    def _call_times(
        self, winner: Contender, baselines: dict[str, Contender], trials: Sequence[Trial]
    ) -> dict[str, CallTimes]:
        if not self._study.calls:
            return {}
        needs_load = winner.launch in (BUCKETED, PACKED)
        exported = self._space.unpadded(winner.trial) if needs_load else winner
        field = {WINNER: winner, EXPORTED: exported, **baselines}
        jobs = {
            n: TrafficJob(self._plan_of(c), self._study.calls)
            for n, c in _by_name(field.values()).items()
        }
        times = {name: self._measured(Jobs.call_times, job, trials) for name, job in jobs.items()}
        return {role: times[contender.name] for role, contender in field.items()}

    def _measured(self, job: Callable[[Jobs, A], R], argument: A, trials: Sequence[Trial]) -> R:
        """The engine has just raced, so a crash is bad luck, and must not cost the search."""
        with suppress(BackendError):
            return self._workers.call(job, argument, self._budget.timeout_s(trials))
        return self._workers.call(job, argument, self._budget.timeout_s(trials))

    def _layers(
        self, contenders: list[Contender], trials: Sequence[Trial]
    ) -> dict[str, tuple[Layer, ...]]:
        """Profile layers now, since the report has no GPU. A failure does not fail the search."""
        found = {}
        for name, contender in _by_name(contenders).items():
            with suppress(BackendError):
                job = ProfileJob(self._plan_of(contender))
                times = self._workers.call(Jobs.layers, job, self._budget.timeout_s(trials))
                found[name] = times.layers
                self._use.timing_s += times.timing_s
        return found

    def _rivals(self, trials: list[Trial], count: int) -> dict[str, Contender]:
        """Return the finalists and the close baselines. Others run only in the confirmation."""
        space, finalists = self._space, self._finalists(trials, count)
        limit = _IN_CONTENTION * finalists[0].screening_ms
        baselines = space.baseline_contenders(trials).values()
        near = (b for b in baselines if space.standing(b) == "eligible" and b.screening_ms <= limit)
        return _by_name([*finalists, *near])

    def _finalists(self, trials: list[Trial], count: int) -> list[Contender]:
        ranking = self._space.ranking(trials)
        if self._space.needs_packing:
            ranking = [each for each in ranking if each.launch == PACKED] or ranking
        limit = _IN_CONTENTION * ranking[0].screening_ms if ranking else 0.0
        return [
            contender
            for place, contender in enumerate(ranking)
            if (place < count and contender.screening_ms <= limit)
            or contender.trial.number == self._champion
        ]

    def _seconds(self, trials: list[Trial], count: int) -> tuple[float, float]:
        """Estimate the durations of the race and of the confirmation."""
        finalists = self._finalists(trials, count)
        baselines = self._space.baseline_contenders(trials).values()
        steps = steps_to(self._space, finalists[0], trials).values()
        return (
            LOADS * self._load_seconds(self._rivals(trials, count).values()),
            LOADS * self._load_seconds([finalists[0], *baselines, *steps]),
        )

    def _load_seconds(self, contenders: Iterable[Contender]) -> float:
        objective = self._space.request.objective
        plan = RacePlan(
            objective, calls_per_sample=calls_per_sample(len(self._study.calls), objective)
        )
        return sum(
            (each.trial.load_s or 0.0) + sampling_seconds(each.screening_ms, plan)
            for each in _by_name(contenders).values()
        )

    def _available_s(self, trials: Sequence[Trial]) -> float:
        """Return the time left for racing, less the winner's later checks and its storing."""
        slowest_load = max(trial.load_s or 0.0 for trial in trials)
        afterwards = _STORING_S + _LATER_LOADS * slowest_load + self._repeating_s(trials)
        return max(self._budget.remaining_s(trials) - afterwards, _SHORTEST_RACE_S)

    def _repeating_s(self, trials: Sequence[Trial]) -> float:
        leader_ms = self._space.ranking(list(trials))[0].screening_ms
        return min(self._budget.repeating_s, CALLS * leader_ms / 1000)

    def _race(
        self, title: str, field: dict[str, Contender], seconds: float, trials: Sequence[Trial]
    ) -> Race:
        self._progress.stage(title, self._budget.spent_s, self._budget.total_s(trials))
        plans = {name: self._plan_of(contender) for name, contender in field.items()}
        self._seed += 1
        seconds = min(seconds, self._budget.racing_s)
        timeout_s = self._budget.timeout_s(trials) + 10 * LOADS * self._load_seconds(field.values())
        try:
            race = race_on(self._workers, plans, self._study.calls, self._seed, timeout_s, seconds)
        except BackendError as error:
            raise BackendError(
                f"The final race failed twice. {error.cause}",
                "The trials are kept. Run the same command to try again, or add --force.",
            ) from error
        self._use.timing_s += race.timing_s
        return race

    def _plan_of(self, contender: Contender) -> EngineFiles:
        settings = self._space.settings_of(contender)
        return self._candidates.launched(contender.trial.number, settings, self._study.traffic)


def race_on(
    workers: WorkerGroup,
    plans: dict[str, EngineFiles],
    calls: tuple[Call, ...],
    seed: int,
    timeout_s: float,
    seconds: float = math.inf,
) -> Race:
    """A race for the objective of the workers' request, in a search or a nightly rebuild."""
    objective = workers.job_inputs.source.request.objective
    plan = RacePlan(objective, side_by_side=workers.facts.idles_quietly, seconds=seconds, seed=seed)
    try:
        return workers.call(Jobs.race, RaceJob(plans, plan, calls), timeout_s)
    except BackendError:
        # Most likely the engines do not fit in memory together.
        return workers.call(
            Jobs.race, RaceJob(plans, replace(plan, side_by_side=False), calls), timeout_s
        )


def _by_name(contenders: Iterable[Contender]) -> dict[str, Contender]:
    return {contender.name: contender for contender in contenders}


class Cause(NamedTuple):
    # A cause can come twice, as precision does from FP32 to FP16 and later to 8 bits.
    place: int
    cause: str


def gains_of(speedups: dict[Cause, float]) -> dict[str, float]:
    """Turn the winner's speed-up over each step's engine into each cause's own factor."""
    gains: dict[str, float] = {}
    afterwards = [*list(speedups.values())[1:], 1.0]
    for (step, over), rest in zip(speedups.items(), afterwards, strict=False):
        gains[step.cause] = gains.get(step.cause, 1.0) * over / rest
    return gains


def steps_to(space: Space, winner: Contender, trials: list[Trial]) -> dict[Cause, Contender]:
    """Return the steps from the default baseline to the winner, one change at a time.

    Each step maps to the engine from before its change.
    """
    here = space.baseline_contenders(trials).get(DEFAULT)
    if here is None:
        return {}
    steps, last_steps = [], []
    if plain := next((t for t in trials if t.number == winner.trial.finishes), None):
        is_packed = winner.launch == PACKED
        winner = space.unpacked(plain)
        last_steps.append((PACKING if is_packed else BUCKET_PROFILES, winner))
    elif winner.launch == PACKED:
        winner = space.unpacked(winner.trial)
        last_steps.append((PACKING, winner))
    if here.launch != winner.launch and winner.launch in here.trial.screening_ms:
        steps.append((BUCKETS if winner.launch == BUCKETED else CUDA_GRAPH, here))
        here = Contender(here.trial, winner.launch)
    unspliced = _before_splicing(winner, searched(trials))
    route = _Route(space, winner.launch, searched(trials))
    path = [here]
    for each in (*route.between(here.trial, unspliced.trial), unspliced.trial):
        if path[-1] != unspliced and (stop := Contender(each, winner.launch)) not in path:
            path.append(stop)
    steps += [(route.cause(old.trial, new.trial), old) for old, new in pairwise(path)]
    if unspliced != winner:
        steps.append((TACTICS, unspliced))
    return {
        Cause(place, cause): engine for place, (cause, engine) in enumerate([*steps, *last_steps])
    }


class _Route:
    """Finds the engines that lie between two others, among those that a search has built."""

    def __init__(self, space: Space, launch: str, trials: list[Trial]) -> None:
        self._rewrites = [knob.name for knob in space.bundled if knob.is_structural]
        timed = (t for t in trials if launch in t.screening_ms and t.same_as is None)
        self._trials = [trial for trial in timed if not _is_steered(trial)]

    def between(self, start: Trial, end: Trial) -> Iterator[Trial]:
        pair = self._pair_for_rewrites(end) if self._on(end) else None
        is_early = pair is not None and _precision(pair[0]) != _precision(end)
        if _precision(start) != _precision(end) and not is_early:
            yield from self._first_in_precision(end, set())
        if pair is None:
            return
        yield from pair
        if is_early:
            yield from self._first_in_precision(end, self._on(pair[1]))
        if (others := self._on(pair[1])) != self._on(end):
            yield from [t for t in self._trials if self._on(t) == others and self._alike(t, end)][
                :1
            ]

    def cause(self, old: Trial, new: Trial) -> str:
        is_rewritten = self._on(old) != self._on(new)
        if _precision(old) != _precision(new):
            return PRECISION_AND_REWRITES if is_rewritten else PRECISION
        if is_rewritten:
            return REWRITES if self._alike(old, new) else REWRITES_AND_SETTINGS
        return BUILD_SETTINGS

    def _pair_for_rewrites(self, end: Trial) -> tuple[Trial, Trial] | None:
        """Two engines that differ in their rewrites alone, of which the first has none."""
        plain = [trial for trial in self._trials if not self._on(trial)]
        rewritten = sorted(
            filter(self._on, self._trials),
            key=lambda t: (_precision(t) != _precision(end), len(self._on(t) ^ self._on(end))),
        )
        return next(((a, b) for b in rewritten for a in plain if self._alike(a, b)), None)

    def _first_in_precision(self, end: Trial, rewrites: set[str]) -> list[Trial]:
        """The first engine that computes as `end` does, with these rewrites if there is one."""
        same = [
            trial
            for trial in self._trials
            if _precision(trial) == _precision(end)
            and trial.recipe.for_accuracy == end.recipe.for_accuracy
        ]
        return ([trial for trial in same if self._on(trial) == rewrites] or same)[:1]

    def _on(self, trial: Trial) -> set[str]:
        return {name for name in self._rewrites if trial.settings.get(name)}

    def _alike(self, one: Trial, other: Trial) -> bool:
        is_recipe_same = one.recipe.for_accuracy == other.recipe.for_accuracy
        return is_recipe_same and self._rest(one) == self._rest(other)

    def _rest(self, trial: Trial) -> Settings:
        return {k: v for k, v in trial.settings.items() if k not in self._rewrites}


def _precision(trial: Trial) -> object:
    return trial.settings.get(PRECISION)


def _before_splicing(winner: Contender, trials: list[Trial]) -> Contender:
    """The fastest engine of the winner's settings in which TensorRT chose the tactics."""
    own = winner.trial
    alike = (
        Contender(trial, winner.launch)
        for trial in trials
        if trial.settings == own.settings
        and trial.recipe.for_accuracy == own.recipe.for_accuracy
        and not _is_steered(trial)
        and winner.launch in trial.screening_ms
        and trial.same_as is None
    )
    fastest = min(alike, key=lambda each: each.screening_ms, default=winner)
    return fastest if _is_steered(own) else winner


def _is_steered(trial: Trial) -> bool:
    return bool(trial.recipe.tactics) and trial.origin != SURVEY
