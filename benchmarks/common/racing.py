"""What the benchmarks of whole searches share: running one, and racing its winner afterwards."""

import itertools
import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.common.results import WINNER
from tacticopt.backends.choice import BackendChoice
from tacticopt.backends.matching import exported_plan, stored_plan
from tacticopt.backends.preparation import prepare_and_build
from tacticopt.backends.protocol import EngineFiles
from tacticopt.backends.timers import loaded_timer
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.knobs import Settings, format_settings
from tacticopt.core.records.profiles import PROFILES, WIDE
from tacticopt.core.records.recipe import NO_RECIPE, Recipe
from tacticopt.core.records.record import EXPERT, Record
from tacticopt.core.records.timing import Estimate
from tacticopt.gpu.lock import holding_device
from tacticopt.measure.race import Loader, RacePlan, run_race
from tacticopt.measure.statistics import estimate, speedup, verdict
from tacticopt.report.summary import format_latency, format_ratio
from tacticopt.rewrites.registry import REWRITES
from tacticopt.store.entry import Entry
from tacticopt.store.store import Slot

_NEAR = 1.03


def device_turn(device_id: str) -> AbstractContextManager[None]:
    return holding_device(device_id, nullcontext)


class Rivals:
    """The engines that an entry's winner is measured against."""

    def __init__(self, entry: Entry, scratch: Path) -> None:
        self._entry, self._scratch = entry, scratch
        record = self._record = entry.record
        choice = BackendChoice(record.target.backend)
        self.runtime = choice.runtime()
        self._builder = choice.builder(self.runtime)
        self.plans = {WINNER: stored_plan(entry.folder, record)}
        for name, baseline in record.outcome.baselines.items():
            folder = Slot(entry.folder.parent).candidates / f"trial-{baseline.trial:04}"
            self.plans[name] = self._plan(folder, baseline.settings)

    def complete(self, expert_builds: int) -> None:
        record, settings = self._record, self._record.outcome.settings
        if self._builder.offer(record.model, record.request).builds_vary:
            for number in range(2, expert_builds + 1):
                self._build(f"{EXPERT} {number}", record.outcome.baselines[EXPERT].settings)
        if settings.get(PROFILES, WIDE) != WIDE:
            # At its best: RTX compiles kernels for each shape before it is timed.
            wide = {**settings, PROFILES: WIDE, "specialization": "eager"}
            self._build("one wide profile", wide, record.winner.recipe)

    def _build(self, name: str, settings: Settings, recipe: Recipe = NO_RECIPE) -> None:
        record, folder = self._record, self._scratch / name
        folder.mkdir()
        source = BuildInput(
            Path(record.model_path), record.model, record.request, (), self._scratch
        )
        with device_turn(self.runtime.device_id):
            prepare_and_build(self._builder, source.for_engine(), settings, folder, recipe=recipe)
            self.plans[name] = self._plan(folder, settings)
            with closing(self.runtime.open(self.plans[name])) as session:
                for arrays, _ in self._entry.workload():
                    session.prepare(arrays)
                session.save_cache()

    def _plan(self, folder: Path, settings: Settings) -> EngineFiles:
        runtime = self.runtime
        cache = folder / runtime.cache_file if runtime.cache_file else None
        plain = exported_plan(folder, self._record)
        return replace(plain, cache=cache, settings=settings)


def search(name: str, model: Path, store: Path, options: Sequence[object]) -> tuple[Entry, float]:
    """The entry, and the share of the command's time outside builds and timed launches."""
    words = ["search", model, *options, "--store", store, "--name", name, "--force", "--json"]
    started = time.perf_counter()
    answer = subprocess.check_output([sys.executable, "-m", "tacticopt", *map(str, words)])
    seconds = time.perf_counter() - started
    entry = Entry.read(Path(json.loads(answer)["entry"]))
    record, effort = entry.record, entry.record.effort
    share = 1 - (effort.building_s + effort.timing_s) / seconds
    recipe = record.winner.recipe.in_short()
    print(f"\n{name} on {record.target}: {len(record.trials)} trials in {seconds:.0f} s")
    print(f"  {effort.building_s:.0f} s building, {effort.timing_s:.0f} s timing, {share:.0%} else")
    print(f"  {', '.join([format_settings(record.outcome.settings), *recipe])}; {record.accuracy}")
    if record.task:
        print(f"  {record.task}")
    print(f"  within 3% of the winner after {builds_until_near(record)} builds")
    for trial in (each for each in record.trials if each.predicted_error is not None):
        errors = f"error {trial.error:.2g}, predicted {trial.predicted_error:.2g}"
        print(f"  trial {trial.number}: {errors}")
    for knob, gain in gains_of_rewrites(record).items():
        print(f"  {knob} gains {gain:.3f}x")
    return entry, share


def gains_of_rewrites(record: Record) -> dict[str, float]:
    """By screening times, from the fastest pair of trials that differ in that rewrite alone."""
    timed = [(min(t.screening_ms.values()), t) for t in record.trials if t.screening_ms]
    pairs = sorted(itertools.permutations(timed, 2), key=lambda pair: min(ms for ms, _ in pair))
    knobs = {rewrite.knob for rewrite in REWRITES}
    found: dict[str, float] = {}
    for (off_ms, off), (on_ms, on) in pairs:
        changed = [name for name, value in on.settings.items() if value != off.settings[name]]
        is_pair = len(changed) == 1 and on.recipe == off.recipe
        if is_pair and changed[0] in knobs and on.settings[changed[0]]:
            found.setdefault(changed[0], off_ms / on_ms)
    return found


def builds_until_near(record: Record) -> int:
    """By screening times, with the baselines counted."""
    limit = _NEAR * min(record.winner.screening_ms.values())
    times = (
        min(trial.screening_ms.values()) if trial.status == "passed" else math.inf
        for trial in sorted(record.trials, key=lambda trial: trial.number)
    )
    return next(count for count, ms in enumerate(times, 1) if ms <= limit)


def race(
    entry: Entry,
    expert_builds: int,
    others: Mapping[str, Loader] | None = None,
    seconds: float = math.inf,
) -> tuple[dict[str, Estimate], dict[str, Estimate]]:
    """The latencies, and the winner's speed-ups. Where builds vary, the expert is the median."""
    with tempfile.TemporaryDirectory() as scratch:
        rivals, workload = Rivals(entry, Path(scratch)), entry.workload()
        rivals.complete(expert_builds)
        runtime = rivals.runtime
        loaders = {
            name: partial(loaded_timer, runtime, plan, workload, "median")
            for name, plan in rivals.plans.items()
        }
        plan = RacePlan(
            side_by_side=runtime.idles_quietly,
            measured_against=WINNER,
            seconds=seconds,
            loading_threads=runtime.loading_threads,
        )
        turn = partial(device_turn, runtime.device_id)
        raced = run_race({**loaders, **(others or {})}, plan, runtime.conditions, device_turn=turn)
    print(f"  raced {raced.loads} loads, with {raced.timing_s:.1f} s of launches")
    figures = {name: lane.figures for name, lane in raced.lanes.items()}
    ours = figures.pop(WINNER)
    print(f"  {WINNER:<17}{format_latency(estimate(ours))}")
    experts = [figures.pop(name) for name in list(figures) if EXPERT in name]
    if experts:
        experts.sort(key=lambda own: estimate(own).value)
        # Of an even number, the faster of the two in the middle.
        figures[EXPERT] = experts[(len(experts) - 1) // 2]
    ratios = {name: speedup(own, ours) for name, own in figures.items()}
    for name, ratio in ratios.items():
        latency = format_latency(estimate(figures[name]))
        print(f"  {name:<17}{latency}; the winner is {format_ratio(ratio)}, {verdict(ratio)}")
    return {name: estimate(own) for name, own in {WINNER: ours, **figures}.items()}, ratios
