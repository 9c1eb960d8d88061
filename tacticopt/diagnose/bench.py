"""`bench`: times engines, races them, diagnoses slowdowns, and exports every sample."""

import csv
import io
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean

from tacticopt.backends.host import others_cpu_seconds
from tacticopt.backends.timers import loaded_timer
from tacticopt.core.errors import BackendError
from tacticopt.core.files import write_atomically
from tacticopt.core.records.request import Objective, Target
from tacticopt.core.records.timing import Estimate, Overheads, Race, Verdict
from tacticopt.core.records.traffic import calls_per_sample
from tacticopt.diagnose.findings import Finding
from tacticopt.diagnose.subjects import Subject
from tacticopt.diagnose.symptoms import Observation, diagnose, unknown_telemetry
from tacticopt.measure.race import RacePlan, run_race
from tacticopt.measure.sampling import Series, record_series, screen
from tacticopt.measure.statistics import Summary, estimate, speedup, summarize, verdict

# A single engine is watched this long without --duration, since a race's medians hide stalls.
_GLANCE_S = 1.0
_QUICK_MS = 30.0

# `lane` is the engine's label in the race (A, B, ...). `phase` is `watch` for the time series, or
# `race`. `load` numbers the race's fresh loads of the engine.
_COLUMNS = ("lane", "engine", "phase", "load", "at_s", "device_ms", "host_ms", "wall_ms")


@dataclass(frozen=True)
class BenchPlan:
    objective: Objective = "median"
    duration_s: float | None = None
    interval_ms: float | None = None
    seed: int = 0


@dataclass(frozen=True)
class Timed:
    label: str
    cuda_graph: bool
    shapes: dict[str, tuple[int, ...]]
    # The objective's statistic, with its confidence interval over fresh loads.
    latency_ms: Estimate
    # Summarizes the --duration run if there was one, and otherwise the race's samples.
    summary: Summary
    throughput_per_s: float
    overheads: Overheads
    # The latency with a CUDA graph, for an engine that was timed without one.
    graph_ms: float | None
    # Against the first engine.
    speedup: Estimate | None
    verdict: Verdict | None
    findings: tuple[Finding, ...]
    # The options that ask for `shapes`, which keep the model's layout.
    timed_at: str = ""
    # The number of calls in the traffic that was raced. Only the other figures are at `shapes`.
    calls: int = 0


@dataclass(frozen=True)
class Bench:
    target: Target
    plan: BenchPlan
    flush_l2: bool
    engines: tuple[Timed, ...]
    race: Race
    unknown: tuple[str, ...]
    series: dict[str, Series] = field(default_factory=dict)


def race_subjects(subjects: Sequence[Subject], plan: BenchPlan) -> Race:
    """Race the engines. Lanes are named by position, since an engine may race against itself."""
    runtime, replay = subjects[0].runtime, subjects[0].replay
    loaders = {
        lane_name(index): partial(
            loaded_timer, s.runtime, s.plan, s.replay or s.workload, plan.objective
        )
        for index, s in enumerate(subjects)
    }
    race_plan = RacePlan(
        objective=plan.objective,
        side_by_side=runtime.idles_quietly,
        interval_ms=plan.interval_ms,
        measured_against=lane_name(0),
        seed=plan.seed,
        calls_per_sample=calls_per_sample(len(replay.calls) if replay else 0, plan.objective),
    )
    try:
        return run_race(loaders, race_plan, runtime.conditions)
    except BackendError:
        if len(subjects) == 1 or not race_plan.side_by_side:
            raise
        # Most likely they do not fit in memory together.
        return run_race(loaders, replace(race_plan, side_by_side=False), runtime.conditions)


def lane_name(index: int) -> str:
    """The label of the engine at this position in a race: A, B, C and so on."""
    return chr(ord("A") + index) if index < 26 else str(index + 1)


def bench(subjects: Sequence[Subject], plan: BenchPlan) -> Bench:
    if plan.interval_ms:
        # A frame rate is about one shape.
        subjects = [replace(subject, replay=None) for subject in subjects]
    watch_s = plan.duration_s or (_GLANCE_S if len(subjects) == 1 else None)
    # Watched first, while the device is as an application would find it.
    observations = [_observe(subject, watch_s, plan.interval_ms) for subject in subjects]
    race = race_subjects(subjects, plan)
    first = race.lanes[lane_name(0)].figures
    engines = []
    for index, (subject, seen) in enumerate(zip(subjects, observations, strict=True)):
        lane = race.lanes[lane_name(index)]
        pooled = [sample for load in lane.samples for sample in load]
        summary = summarize(seen.series.device_ms if seen.series and plan.duration_s else pooled)
        ratio = speedup(first, lane.figures) if index else None
        # The other observations use one shape, so the time of a mix would give a false finding.
        paced_ms = summary.median_ms if plan.interval_ms and len(subject.workload) == 1 else None
        engines.append(
            Timed(
                label=subject.label,
                cuda_graph=seen.is_graph,
                shapes={name: array.shape for name, array in subject.inputs.items()},
                latency_ms=estimate(lane.figures),
                summary=summary,
                throughput_per_s=1000 / seen.queued_ms,
                overheads=seen.overheads,
                graph_ms=seen.graph_ms,
                speedup=ratio,
                verdict=verdict(ratio) if ratio else None,
                findings=tuple(diagnose(replace(seen, paced_ms=paced_ms), race)),
                timed_at=subject.timed_at,
                calls=len(subject.replay.calls) if subject.replay else 0,
            )
        )
    runtime = subjects[0].runtime
    return Bench(
        runtime.target,
        plan,
        subjects[0].plan.flush_l2,
        tuple(engines),
        race,
        unknown=() if runtime.target.backend == "cpu" else unknown_telemetry(race.conditions[-1]),
        series={lane_name(i): seen.series for i, seen in enumerate(observations) if seen.series},
    )


def _observe(subject: Subject, watch_s: float | None, interval_ms: float | None) -> Observation:
    runtime = subject.runtime
    is_gpu = runtime.target.backend != "cpu"
    series = busy_cores = graph_ms = None
    with subject.loaded() as (session, is_graph):
        if watch_s:
            started, others_before = time.perf_counter(), others_cpu_seconds()
            series = record_series(session.trace, watch_s, interval_ms, runtime.conditions)
            others_after = others_cpu_seconds()
            if others_before is not None and others_after is not None:
                busy_cores = max(0.0, others_after - others_before) / (
                    time.perf_counter() - started
                )
        steady_ms = screen(session.time, sampling_ms=_QUICK_MS)
        queued_ms = fmean(session.time_queued(max(3, min(200, round(_QUICK_MS / steady_ms)))))
        overheads = session.overheads()
    if is_gpu and not is_graph:
        with subject.loaded(cuda_graph=True) as (session, can_capture):
            graph_ms = screen(session.time, sampling_ms=_QUICK_MS) if can_capture else None
    return Observation(
        is_gpu, is_graph, steady_ms, queued_ms, overheads, graph_ms, series, busy_cores, interval_ms
    )


def export_samples(result: Bench, path: Path) -> None:
    """Write one row per launch: as JSON if the suffix is .json, and otherwise as CSV."""
    text = io.StringIO()
    if path.suffix.lower() == ".json":
        json.dump([dict(zip(_COLUMNS, row, strict=True)) for row in _rows(result)], text)
    else:
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(_COLUMNS)
        writer.writerows(_rows(result))
    write_atomically(path, text.getvalue().encode())


def _rows(result: Bench) -> Iterator[tuple[object, ...]]:
    for index, engine in enumerate(result.engines):
        lane = lane_name(index)
        if series := result.series.get(lane):
            for row in zip(*(column.round(6).tolist() for column in series.columns), strict=True):
                yield lane, engine.label, "watch", None, *row
        for load, samples in enumerate(result.race.lanes[lane].samples):
            for sample in samples:
                yield lane, engine.label, "race", load, None, sample, None, None
