"""What a worker process does. Each job takes one value and returns one, both fit for JSON."""

import time
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from tacticopt.backends.protocol import Backend, CacheMerger, Plan, Source
from tacticopt.backends.timers import loaded_timer, timer_of
from tacticopt.core.arrays import load_sets, save_sets
from tacticopt.core.files import sha256_folder
from tacticopt.core.knobs import CUDA_GRAPH, Settings
from tacticopt.core.serial import from_json, to_json
from tacticopt.core.tensors import Arrays
from tacticopt.core.timing import Overheads, Race
from tacticopt.measure.race import RacePlan, run_race
from tacticopt.measure.sampling import screen
from tacticopt.tuning.space import GRAPH, PLAIN


@dataclass(frozen=True)
class Materials:
    source: Source
    inputs: Path
    timing_inputs: Path


@dataclass(frozen=True)
class Setup:
    backend_class: str
    backend_fields: dict[str, Any]
    materials: Materials

    @classmethod
    def of(cls, backend: Backend, materials: Materials) -> "Setup":
        name = f"{type(backend).__module__}:{type(backend).__name__}"
        return cls(name, to_json(backend), materials)


@dataclass(frozen=True)
class BuildJob:
    settings: Settings
    folder: Path
    # A timing cache to replay.
    cache: Path | None = None


@dataclass(frozen=True)
class MergeJob:
    caches: tuple[Path, ...]
    merged: Path


@dataclass(frozen=True)
class RunJob:
    plan: Plan
    outputs: Path
    # A stored engine's folder never changes, so its cache is not saved.
    is_stored: bool = False


@dataclass(frozen=True)
class RaceJob:
    plans: dict[str, Plan]
    race: RacePlan


@dataclass(frozen=True)
class Step:
    """A finished step of a trial: how long it took, and the checksums of its files since."""

    seconds: float
    files: dict[str, str]


@dataclass(frozen=True)
class Screening:
    seconds: float
    load_s: float
    by_launch_ms: dict[str, float]


@dataclass(frozen=True)
class Costs:
    median_ms: float
    overheads: Overheads


class Jobs:
    def __init__(self, setup: Setup) -> None:
        module, _, name = setup.backend_class.partition(":")
        backend: Backend = from_json(getattr(import_module(module), name), setup.backend_fields)
        self._materials = setup.materials
        self._objective = setup.materials.source.request.objective
        self._runtime = backend.runtime()
        self._builder = backend.builder(self._runtime)

    @cached_property
    def _timing_inputs(self) -> Arrays:
        return load_sets(self._materials.timing_inputs)[0]

    def inspect(self, source: Source) -> tuple[str, ...]:
        return tuple(self._builder.inspect(source))

    def build(self, job: BuildJob) -> Step:
        started = time.monotonic()
        cache = job.cache.read_bytes() if job.cache else b""
        self._builder.build(self._materials.source, job.settings, job.folder, cache)
        return Step(time.monotonic() - started, sha256_folder(job.folder))

    def merge(self, job: MergeJob) -> int:
        assert isinstance(self._builder, CacheMerger)
        caches = [path.read_bytes() for path in job.caches]
        return job.merged.write_bytes(self._builder.merge_caches(caches))

    def run(self, job: RunJob) -> Step:
        """Save the engine's outputs for the driver to judge."""
        started = time.monotonic()
        outputs = []
        with closing(self._runtime.open(job.plan)) as session:
            for arrays in load_sets(self._materials.inputs):
                if job.plan.settings.get(CUDA_GRAPH):
                    # The second call with the same shapes is the one that goes through the graph.
                    session.run(arrays)
                outputs.append(session.run(arrays))
            if not job.is_stored:
                # The optimum shape last, so that its kernels are in the cache.
                session.prepare(self._timing_inputs)
                session.save_cache()
        save_sets(job.outputs, outputs)
        return Step(time.monotonic() - started, sha256_folder(job.plan.engine.parent))

    def screen(self, plan: Plan) -> Screening:
        started = time.monotonic()
        times, load_s = {}, 0.0
        for launch in (PLAIN, GRAPH) if plan.settings.get(CUDA_GRAPH) else (PLAIN,):
            variant = replace(plan, settings={**plan.settings, CUDA_GRAPH: launch == GRAPH})
            loading = time.monotonic()
            with closing(self._runtime.open(variant)) as session:
                is_graph = session.prepare(self._timing_inputs)
                loaded = time.monotonic()
                if is_graph == (launch == GRAPH):
                    times[launch] = screen(timer_of(session, self._objective), self._objective)
                screened = time.monotonic()
            load_s = time.monotonic() - loading - (screened - loaded)
        return Screening(time.monotonic() - started, load_s, times)

    def race(self, job: RaceJob) -> Race:
        loaders = {
            name: partial(loaded_timer, self._runtime, plan, self._timing_inputs, self._objective)
            for name, plan in job.plans.items()
        }
        return run_race(loaders, job.race, self._runtime.conditions, time.monotonic)

    def costs(self, plan: Plan) -> Costs:
        with closing(self._runtime.open(plan)) as session:
            session.prepare(self._timing_inputs)
            return Costs(screen(session.time), session.overheads())
