"""The race: an interleaved benchmark of engines in shuffled rounds, over several fresh loads.

Telemetry tells which rounds were disturbed by clocks, throttling or other processes.

A lane is one engine's place in the race, and holds that engine's samples.
"""

import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace

from tacticopt.core.records.request import Objective
from tacticopt.core.records.timing import Conditions, Lane, Race
from tacticopt.core.text import counted
from tacticopt.measure.sampling import TAIL_SAMPLES, Timer, launches_within, warm_up
from tacticopt.measure.statistics import estimate, figure, speedup, verdict

# Loads an engine afresh for as long as the context lasts.
Loader = Callable[[], AbstractContextManager[Timer]]
# Keeps other searches from launching for as long as the context lasts.
DeviceTurn = Callable[[], AbstractContextManager[object]]

LOADS = 8
# The fewest loads that give a useful confidence interval. They run even when time has run out.
FEWEST_LOADS = 3
_ROUNDS = 6
_SLOW_ROUNDS = 3
# Above this latency, cache pollution by the previous engine is negligible.
_SLOW_MS = 10.0
_SETTLING_LAUNCHES = 2
# The most launches in a turn. More would not help: the variance between loads dominates.
_LONGEST_TURN = 12

POWER_CAP = "power cap"
_CLOCK_STEP = 0.02


@dataclass(frozen=True)
class RacePlan:
    objective: Objective = "median"
    # Device time for each engine in each load.
    sampling_ms: float = 36.0
    # False loads one engine at a time, for engines that do not fit together or spin when idle.
    side_by_side: bool = True
    # Launch once in so many milliseconds, as an application with a frame rate does.
    interval_ms: float | None = None
    # The race ends early once every lane has a verdict against this lane (default: the leader).
    measured_against: str | None = None
    # The time limit: no load starts that would end after it.
    seconds: float = math.inf
    seed: int = 0
    # Engines that race side by side are loaded in so many threads, before any is timed.
    loading_threads: int = 1
    # A timer's sample may be the time of several calls. The result has the time of one.
    calls_per_sample: int = 1


def run_race(
    loaders: Mapping[str, Loader],
    plan: RacePlan,
    watch: Callable[[], Conditions] = Conditions,
    clock: Callable[[], float] = time.monotonic,
    device_turn: DeviceTurn | None = None,
) -> Race:
    """Race eight loads of each engine, and eight more if a verdict is still inconclusive.

    `device_turn` is taken for the launches of each load, unless the caller holds the device.
    """
    track = _Track(loaders, plan, watch, clock, device_turn)
    started = clock()
    for load in range(1, 2 * LOADS + 1):
        track.run_load()
        elapsed = clock() - started
        if load >= FEWEST_LOADS and elapsed * (load + 1) / load > plan.seconds:
            break
        if load == LOADS and _is_decided(track.result(), plan.measured_against):
            break
    return track.result()


def leader(race: Race, among: Sequence[str] | None = None) -> str:
    """The lane with the lowest estimate. Only a verdict says whether its lead is significant."""
    return min(among or race.lanes, key=lambda name: estimate(race.lanes[name].figures).value)


def sampling_seconds(latency_ms: float, plan: RacePlan) -> float:
    """About how long one load of one engine is launched for, warm-up included."""
    fewest = TAIL_SAMPLES if plan.objective == "p99" else _SLOW_ROUNDS
    latency_ms *= plan.calls_per_sample
    usual_ms = min(plan.sampling_ms, _ROUNDS * _LONGEST_TURN * latency_ms)
    return (2 * usual_ms + (fewest + 3) * latency_ms) / 1000


def _is_decided(race: Race, measured_against: str | None) -> bool:
    best = race.lanes[measured_against or leader(race)].figures
    return all(
        verdict(speedup(lane.figures, best)) != "inconclusive" for lane in race.lanes.values()
    )


class _Track:
    """The state of a running race: each lane's samples, the telemetry and the disturbances."""

    def __init__(
        self,
        loaders: Mapping[str, Loader],
        plan: RacePlan,
        watch: Callable[[], Conditions],
        clock: Callable[[], float],
        device_turn: DeviceTurn | None,
    ) -> None:
        self._device_turn = device_turn
        self._loaders = loaders
        self._plan = plan
        self._watch = watch
        self._clock = clock
        self._random = random.Random(plan.seed)
        self._samples: dict[str, list[tuple[float, ...]]] = {name: [] for name in loaders}
        self._conditions: list[Conditions] = []
        self._repeated = 0
        self._disturbed = 0
        self._disturbances: list[int] = []
        self._timing_s = 0.0

    def run_load(self) -> None:
        # Shuffled, because the order of allocation decides where in memory an engine lands.
        names = self._shuffled(list(self._loaders))
        for group in [names] if self._plan.side_by_side else [[name] for name in names]:
            with ExitStack() as loaded:
                loaders = self._loaded_ahead(group)
                with (self._device_turn or nullcontext)():
                    timers = {name: loaded.enter_context(load()) for name, load in loaders.items()}
                    started = self._clock()
                    last_reading = self._run_rounds(timers)
                    self._timing_s += self._clock() - started
        self._conditions.append(last_reading)
        self._disturbances.append(self._repeated + self._disturbed - sum(self._disturbances))

    def result(self) -> Race:
        lanes = {
            name: Lane(tuple(loads), tuple(figure(load, self._plan.objective) for load in loads))
            for name, loads in self._samples.items()
        }
        return Race(
            lanes,
            tuple(self._conditions),
            self._repeated,
            self._disturbed,
            self._timing_s,
            tuple(self._disturbances),
            self._device_turn is not None,
        )

    def _loaded_ahead(self, names: Sequence[str]) -> dict[str, Loader]:
        if self._plan.loading_threads == 1 and not self._device_turn:
            return {name: self._loaders[name] for name in names}
        with ThreadPoolExecutor(self._plan.loading_threads) as threads:
            loads = {name: threads.submit(self._loaders[name]) for name in names}
        # Those that succeeded are entered first, so that a failure unloads them.
        ordered = sorted(names, key=lambda name: loads[name].exception() is not None)
        return {name: loads[name].result for name in ordered}

    def _run_rounds(self, timers: Mapping[str, Timer]) -> Conditions:
        latencies = {name: warm_up(timer) for name, timer in timers.items()}
        rounds = _SLOW_ROUNDS if min(latencies.values()) > _SLOW_MS else _ROUNDS
        kept: dict[str, list[float]] = {name: [] for name in timers}
        rounds_left, repeats_left = rounds, rounds // 2
        after = self._watch()
        while rounds_left:
            turns = {
                name: self._take_turn(timers[name], latencies[name], rounds)
                for name in self._shuffled(list(timers))
            }
            before, after = after, self._watch()
            if self._device_turn:
                # Other searches come and go all the time, and launch nothing out of turn.
                before = replace(before, neighbours=after.neighbours)
            if is_disturbed(before, after):
                if repeats_left:
                    repeats_left -= 1
                    self._repeated += 1
                    continue
                self._disturbed += 1
            for name, samples in turns.items():
                kept[name].extend(samples)
            rounds_left -= 1
        for name, samples in kept.items():
            calls = self._plan.calls_per_sample
            self._samples[name].append(tuple(round(sample / calls, 6) for sample in samples))
        return after

    def _take_turn(self, timer: Timer, latency_ms: float, rounds: int) -> Sequence[float]:
        plan = self._plan
        each_ms = max(latency_ms, plan.interval_ms or 0.0)
        launches = launches_within(plan.sampling_ms / rounds, each_ms, _LONGEST_TURN)
        if plan.objective == "p99":
            launches = max(launches, math.ceil(TAIL_SAMPLES / rounds))
        # The first launches of a turn find the previous engine's weights in the cache.
        settling = 0 if latency_ms > _SLOW_MS else _SETTLING_LAUNCHES
        if plan.interval_ms is None:
            return timer(settling + launches)[settling:]
        timer(max(settling, 1))
        samples: list[float] = []
        for _ in range(launches):
            time.sleep((each_ms - latency_ms) / 1000)
            samples += timer(1)
        return samples

    def _shuffled(self, names: list[str]) -> list[str]:
        return self._random.sample(names, len(names))


def is_disturbed(before: Conditions, after: Conditions) -> bool:
    """Whether the device's state changed during a round. A steady state slows all lanes alike."""
    if before.neighbours != after.neighbours or slowdowns(before) != slowdowns(after):
        return True
    # Under a power cap the clock fluctuates all the time, as it will in service.
    if all(POWER_CAP in (reading.throttle or ()) for reading in (before, after)):
        return False
    clocks = (before.clock_mhz, after.clock_mhz), (before.memory_clock_mhz, after.memory_clock_mhz)
    return any(old and new and abs(new - old) > _CLOCK_STEP * old for old, new in clocks)


def slowdowns(reading: Conditions) -> set[str]:
    return set(reading.throttle or ()) - {POWER_CAP}


def caveats(race: Race) -> list[str]:
    """Warnings that must be shown with a race's figures."""
    notes = []
    if neighbours := max((reading.neighbours or 0 for reading in race.conditions), default=0):
        others = "1 other process" if neighbours == 1 else f"{neighbours} other processes"
        notes.append(
            f"{others} held the GPU while it was timed. The engines took turns, so the ratios "
            "are fair, but the latencies may be high; nvidia-smi lists the processes."
        )
    if race.is_in_turns and any(reading.neighbours != 0 for reading in race.conditions):
        notes.append(
            "With TACTICOPT_LOCK=timing other searches may have loaded the host meanwhile, which "
            "slows plain launches more than CUDA graphs, and a process that came or went repeated "
            "no round. For figures to quote, run `tacticopt bench` on a quiet machine."
        )
    if reasons := sorted({reason for reading in race.conditions for reason in slowdowns(reading)}):
        notes.append(
            f"The GPU was throttled while it was timed ({', '.join(reasons)}). "
            "Check its cooling and power supply."
        )
    if race.disturbed_rounds:
        notes.append(
            f"The GPU's state kept changing, so {counted(race.disturbed_rounds, 'disturbed round')}"
            " had to be kept. Measure again when the machine is quiet."
        )
    return notes
