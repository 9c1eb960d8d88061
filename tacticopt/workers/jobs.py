"""The jobs that a worker process runs. Each takes and returns one JSON-serializable value.

A job of a higher package needs only the runtime, and goes by its import path.
"""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, wraps
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any, TypeVar, cast

from tacticopt.backends.preparation import (
    pack_and_build,
    prepare_and_build,
    prepare_and_inspect,
    prepare_graph,
)
from tacticopt.backends.protocol import (
    Backend,
    Built,
    CacheMerger,
    EngineFiles,
    RouteLister,
    Runtime,
    Session,
    make_ready,
)
from tacticopt.backends.repeating import Disagreement, Disagreements, Repeater, varied_sets
from tacticopt.backends.timers import loaded_timer, timer_of
from tacticopt.core.arrays.saved_sets import SavedSets, load_sets, save_sets
from tacticopt.core.errors import BackendError, LoadError
from tacticopt.core.files import sha256_file, sha256_folder
from tacticopt.core.memory import full_gpu_cure
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.knobs import Route
from tacticopt.core.records.record import BUCKETED, GRAPH, PACKED, PLAIN
from tacticopt.core.records.request import Workload, heaviest
from tacticopt.core.records.timing import Layer, Overheads, Race
from tacticopt.core.records.traffic import Call, CallTimes, Replay, calls_per_sample
from tacticopt.core.serial import from_json, to_json
from tacticopt.data.traffic import replay_of
from tacticopt.measure.race import run_race
from tacticopt.measure.sampling import launches_within, screen, warm_up
from tacticopt.workers import cutouts, replays
from tacticopt.workers.feeding import Feeder
from tacticopt.workers.job_specs import (
    AlikeJob,
    BuildJob,
    CompileJob,
    CutoutJob,
    InspectJob,
    JobSpec,
    MergeJob,
    ProfileJob,
    RaceJob,
    RepeatJob,
    RoutesJob,
    RunJob,
    TimingJob,
    TrafficJob,
)
from tacticopt.workers.turns import RuntimeInTurns, Turns

_PROFILING_MS = 100.0
# CUDA repeats a kernel's fault for as long as the process lives. TensorRT may only name CUDA.
_EARLIER_FAULT = re.compile(r"(?i)illegal.(address|memory|instruction)|launch.fail|cuda runtime")

A = TypeVar("A", bound=JobSpec)
R = TypeVar("R")


@dataclass(frozen=True)
class JobInputs:
    """The model and the files of input sets, which every job of a worker shares."""

    source: BuildInput
    inputs: Path
    timing_inputs: Path
    # Whether a worker takes the device's lock itself, and only for its launches.
    takes_turns: bool = False


@dataclass(frozen=True)
class Setup:
    backend_class: str
    backend_fields: dict[str, Any]
    job_inputs: JobInputs

    @classmethod
    def of(cls, backend: Backend, job_inputs: JobInputs) -> "Setup":
        name = f"{type(backend).__module__}:{type(backend).__name__}"
        return cls(name, to_json(backend), job_inputs)


@dataclass(frozen=True)
class JobResult:
    """A finished step of a trial: its duration, and the checksums of the files that it wrote."""

    seconds: float
    files: dict[str, str]
    built: Built = field(default_factory=Built)
    memory_bytes: int | None = None
    # Of a run's last job. Its index is the set's place in the run.
    disagreement: Disagreement | None = None
    graph_sha256: str | None = None


@dataclass(frozen=True)
class Repeats:
    calls: int
    disagreement: Disagreement | None


@dataclass(frozen=True)
class Screening:
    seconds: float
    load_s: float
    by_launch_ms: dict[str, float]
    timing_s: float


@dataclass(frozen=True)
class LayerTimes:
    seconds: float
    layers: tuple[Layer, ...]
    timing_s: float


@dataclass(frozen=True)
class Costs:
    # At each shape of the workload.
    medians_ms: tuple[float, ...]
    overheads: Overheads


class Jobs:
    def __init__(self, setup: Setup) -> None:
        module, _, name = setup.backend_class.partition(":")
        backend: Backend = from_json(getattr(import_module(module), name), setup.backend_fields)
        self._job_inputs = setup.job_inputs
        self._objective = setup.job_inputs.source.request.objective
        self._bare_runtime = runtime = backend.runtime()
        self._builder = backend.builder(runtime)
        device_id = runtime.device_id if setup.job_inputs.takes_turns else None
        self.turns = Turns(device_id, time.monotonic)
        self._runtime = cast(Runtime, RuntimeInTurns(runtime, self.turns))
        self._now = self.turns.now
        # The engine of a run that has more jobs to come.
        self._feeder: Feeder | None = None

    @cached_property
    def _sets(self) -> SavedSets:
        return SavedSets(self._job_inputs.inputs)

    @cached_property
    def _workload(self) -> Workload:
        return self._job_inputs.source.request.workload(load_sets(self._job_inputs.timing_inputs))

    def _work(self, calls: Sequence[Call]) -> Workload | Replay:
        return self._replay(calls) if calls else self._workload

    def _replay(self, calls: Sequence[Call]) -> Replay:
        source = self._job_inputs.source
        return replay_of(
            calls, source.interface.inputs, self._workload, self._sets, source.model.mask
        )

    def inspect(self, job: InspectJob) -> tuple[str, ...]:
        return tuple(prepare_and_inspect(self._builder, self._job_inputs.source))

    def routes(self, job: RoutesJob) -> tuple[Route, ...]:
        assert isinstance(self._builder, RouteLister)
        return self._builder.routes(job.request)

    def build(self, job: BuildJob) -> JobResult:
        with Turns(self._runtime.device_id if job.takes_lock else None, time.monotonic).taken():
            return self._build(job)

    def _build(self, job: BuildJob) -> JobResult:
        started = self._now()
        cache = job.cache.read_bytes() if job.cache else b""
        source = replace(self._job_inputs.source, calibration=job.calibration)
        source = source.for_reference() if job.as_given else source.for_engine()
        parts = self._builder, source, job.settings, job.folder, cache, job.recipe
        if job.packing:
            built = pack_and_build(*parts, job.packing)
        else:
            built = prepare_and_build(*parts, job.refits)
        seconds = self._now() - started
        # This only finds the file that the build has written.
        graph = prepare_graph(self._builder, source, job.settings, job.recipe)
        checksum = source.model.file_sha256 if graph == source.path else sha256_file(graph)
        checksum = built.folded_sha256 or checksum
        return JobResult(seconds, sha256_folder(job.folder), built, graph_sha256=checksum)

    def merge(self, job: MergeJob) -> int:
        assert isinstance(self._builder, CacheMerger)
        caches = [path.read_bytes() for path in job.caches]
        return job.merged.write_bytes(self._builder.merge_caches(caches))

    def run(self, job: RunJob) -> JobResult:
        """Save the engine's outputs for the driver to judge."""
        started, compiled = self._now(), Built()
        feeder, self._feeder = self._feeder, None
        assert feeder is None or feeder.plan == job.plan
        sets = SavedSets(job.inputs) if job.inputs else self._sets
        sets = sets if job.sets is None else sets.select(job.sets)
        if feeder and job.sets is not None:
            feeder.begin(sets)
        if feeder:
            self.turns.take()
        else:
            # A cache that the build has not written holds kernels, which this first load compiles.
            compiles = job.plan.cache is not None and not job.plan.cache.exists()
            feeder = Feeder(self._first_load(job.plan), job.plan, sets)
            compiled = Built(self._now() - started if compiles else 0.0)
        with ExitStack() as stack:
            session = stack.enter_context(closing(feeder)).session
            save_sets(job.outputs, feeder.outputs(job.count))
            if job.has_more:
                self._feeder = feeder
                stack.pop_all()
                return JobResult(self._now() - started, {}, compiled)
            if not job.is_stored:
                # So that the kernels for the timed shapes are in the cache.
                for arrays, _ in self._workload:
                    session.prepare(arrays)
                self.turns.give_back()
                session.save_cache()
            memory_bytes = session.memory_bytes()
        cache = None if job.is_stored else job.plan.cache
        files = {cache.name: sha256_file(cache)} if cache and cache.exists() else {}
        disagreement = _saved(feeder.disagreements, job.disagreeing)
        return JobResult(self._now() - started, files, compiled, memory_bytes, disagreement)

    def _first_load(self, plan: EngineFiles) -> Session:
        try:
            return self._runtime.open(plan)
        except BackendError as error:
            # These say more about the GPU's other users, or an earlier kernel, than the engine.
            if full_gpu_cure(error.cause) or _EARLIER_FAULT.search(error.cause):
                raise
            raise LoadError(error.cause, error.cure) from error

    def repeat(self, job: RepeatJob) -> Repeats:
        sizes = [sum(self._sets.bytes_needed(index).values()) for index in job.sets]
        chosen = (job.sets[place] for place in varied_sets(sizes))
        repeater = Repeater(self._runtime, job.plan, {index: self._sets[index] for index in chosen})
        repeater.run(job.seconds, self._now)
        return Repeats(repeater.calls, _saved(repeater.disagreements, job.disagreeing))

    def compile(self, job: CompileJob) -> JobResult:
        """Put the kernels for the calls' shapes, or for the plan's buckets, into its cache."""
        started, cache = self._now(), job.plan.cache
        with closing(self._runtime.open(job.plan)) as session:
            make_ready(session)
            session.replay([arrays for arrays, _ in self._replay(job.calls).calls], plainly=True)
            self.turns.give_back()
            session.save_cache()
        files = {cache.name: sha256_file(cache)} if cache and cache.exists() else {}
        return JobResult(self._now() - started, files)

    def screen(self, job: TrafficJob) -> Screening:
        """With buckets or packing, only that way of launching is timed."""
        started, work, objective = self._now(), self._work(job.calls), self._objective
        times = {}
        with closing(self._runtime.open(job.plan)) as session:
            make_ready(session)
            is_graph = min(session.prepare(arrays) for arrays, _ in self._workload)
            loaded = self._now()
            own = PACKED if job.plan.packed_by else BUCKETED if job.plan.buckets else None
            for launch in (own,) if own else (PLAIN, GRAPH)[: 1 + is_graph]:
                timer = timer_of(session, work, objective, plainly=launch == PLAIN)
                times[launch] = screen(timer, objective) / calls_per_sample(
                    len(job.calls), objective
                )
            timing_s = self._now() - loaded
        seconds = self._now() - started
        return Screening(seconds, seconds - timing_s, times, timing_s)

    def steady_times(self, job: TrafficJob) -> tuple[float, ...]:
        """On resized timing inputs alone, which is all that a stored entry is sure to have."""
        specs = self._job_inputs.source.interface.inputs
        with closing(self._runtime.open(job.plan)) as session:
            return replays.steady_times(
                session, replay_of(job.calls, specs, self._workload, ()).calls
            )

    def call_times(self, job: TrafficJob) -> CallTimes:
        with closing(self._runtime.open(job.plan)) as session:
            return replays.call_times(session, self._replay(job.calls).calls, self._now)

    def graphs_error(self, job: TrafficJob) -> float:
        calls = [arrays for arrays, _ in self._replay(job.calls).calls]
        return replays.graphs_error(self._runtime, job.plan, calls)

    def layers(self, job: ProfileJob) -> LayerTimes:
        """Each layer's median over the loads, weighted over the workload."""
        started, timing_s = self._now(), 0.0
        loads: list[dict[str, float]] = [defaultdict(float) for _ in range(job.loads)]
        found: dict[str, Layer] = {}
        for times in loads:
            for arrays, weight in self._workload:
                with closing(self._runtime.open(job.plan)) as session:
                    session.prepare(arrays)
                    loaded = self._now()
                    launches = launches_within(_PROFILING_MS, warm_up(session.time), most=100)
                    for layer in session.layers(max(3, launches)):
                        times[layer.name] += weight * layer.ms
                        found[layer.name] = layer
                    timing_s += self._now() - loaded
        layers = (replace(each, ms=median(t[name] for t in loads)) for name, each in found.items())
        return LayerTimes(self._now() - started, tuple(layers), timing_s)

    def race(self, job: RaceJob) -> Race:
        runtime, work = self._bare_runtime, self._work(job.calls)
        loaders = {
            name: partial(loaded_timer, runtime, plan, work, self._objective)
            for name, plan in job.plans.items()
        }
        plan = replace(job.race, loading_threads=runtime.loading_threads)
        plan = replace(plan, calls_per_sample=calls_per_sample(len(job.calls), self._objective))
        turn = self.turns.taken if self._job_inputs.takes_turns else None
        return run_race(loaders, plan, runtime.conditions, self._now, turn)

    def build_cutout(self, job: CutoutJob) -> bool:
        cutouts.build(self._builder, self._bare_runtime, job)
        return True

    def time_cutout(self, job: AlikeJob) -> dict[str, float]:
        inputs, load = cutouts.noise_for(job.inputs), self._bare_runtime.open
        with ExitStack() as loaded:
            sessions = {n: loaded.enter_context(closing(load(p))) for n, p in job.plans.items()}
            with self.turns.taken():
                return cutouts.time_alike(sessions, inputs)

    def costs(self, job: TimingJob) -> Costs:
        with closing(self._runtime.open(job.plan)) as session:
            medians = [screen(timer_of(session, [part], "median")) for part in self._workload]
            session.prepare(heaviest(self._workload))
            return Costs(tuple(medians), session.overheads())


def _saved(disagreements: Disagreements, path: Path) -> Disagreement | None:
    save_sets(path, disagreements.answers)
    return disagreements.widest


def runtime_job(function: Callable[[Runtime, A], R]) -> Callable[[Jobs, A], R]:
    """Let a module's function be submitted to a worker as a method of `Jobs` is."""

    @wraps(function)
    def job(jobs: Jobs, argument: A) -> R:
        return function(jobs._runtime, argument)

    job.__name__ = f"{function.__module__}:{function.__name__}"
    return job


def find_job(name: str) -> Callable[[Jobs, Any], Any]:
    module, _, function = name.rpartition(":")
    job: Callable[[Jobs, Any], Any] = getattr(import_module(module) if module else Jobs, function)
    return job
