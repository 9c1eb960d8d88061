"""The arguments of worker jobs. Each declares its files, so a cluster can copy them both ways."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tacticopt.backends.protocol import EngineFiles
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.knobs import Settings
from tacticopt.core.records.packing import Packing
from tacticopt.core.records.recipe import NO_RECIPE, Recipe
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.core.records.traffic import Call
from tacticopt.measure.race import RacePlan


class JobSpec(ABC):
    @abstractmethod
    def reads(self, source: BuildInput) -> Iterable[Path]:
        """The files and folders that the job needs, besides the input sets and plugins."""

    def writes(self) -> Iterable[Path]:
        """The files and folders that the job writes."""
        return ()


@dataclass(frozen=True)
class InspectJob(JobSpec):
    def reads(self, source: BuildInput) -> Iterable[Path]:
        return _model_files(source)


@dataclass(frozen=True)
class RoutesJob(JobSpec):
    request: Request

    def reads(self, source: BuildInput) -> Iterable[Path]:
        return ()


@dataclass(frozen=True)
class BuildJob(JobSpec):
    settings: Settings
    folder: Path
    # A timing cache to replay.
    cache: Path | None = None
    recipe: Recipe = NO_RECIPE
    calibration: Path | None = None
    # With the model's own inputs and outputs and no builder feature, whatever the request asks for.
    as_given: bool = False
    # An engine to refit, in the place of a build.
    refits: EngineFiles | None = None
    # Whether the worker takes the device's lock, which its driver then does not hold.
    takes_lock: bool = False
    # Build the packed engine, beside the plain one that the folder has.
    packing: Packing | None = None

    def reads(self, source: BuildInput) -> Iterable[Path]:
        own = [self.folder, self.cache, self.calibration]
        return filter(
            None,
            [*_model_files(source), *own, *(_engine_files(self.refits) if self.refits else ())],
        )

    def writes(self) -> Iterable[Path]:
        return [self.folder]


@dataclass(frozen=True)
class MergeJob(JobSpec):
    caches: tuple[Path, ...]
    merged: Path

    def reads(self, source: BuildInput) -> Iterable[Path]:
        return self.caches

    def writes(self) -> Iterable[Path]:
        return [self.merged]


@dataclass(frozen=True)
class TimingJob(JobSpec):
    plan: EngineFiles

    def reads(self, source: BuildInput) -> Iterable[Path]:
        return _engine_files(self.plan)


@dataclass(frozen=True)
class TrafficJob(TimingJob):
    # With none, the engine is timed at its request's shapes.
    calls: tuple[Call, ...] = ()


@dataclass(frozen=True)
class CompileJob(TrafficJob):
    def writes(self) -> Iterable[Path]:
        return [self.plan.engine.parent]


@dataclass(frozen=True)
class ProfileJob(TimingJob):
    loads: int = 1


@dataclass(frozen=True)
class RunJob(JobSpec):
    plan: EngineFiles
    outputs: Path
    # A stored engine's folder never changes, so its runtime cache is not saved.
    is_stored: bool = False
    # The indexes of the input sets to run. None means all, or the rest of the job before.
    sets: tuple[int, ...] | None = None
    # So many are run now. With `has_more`, the engine stays loaded for a job that runs the next.
    count: int | None = None
    has_more: bool = False
    # A file of input sets, in the place of the one that all jobs share.
    inputs: Path | None = None

    def reads(self, source: BuildInput) -> Iterable[Path]:
        return filter(None, [*_engine_files(self.plan), self.inputs])

    def writes(self) -> Iterable[Path]:
        own = [self.outputs, *(() if self.has_more else [self.disagreeing])]
        return own if self.is_stored else [*own, self.plan.engine.parent]

    @property
    def disagreeing(self) -> Path:
        """Where a run's last job puts the two answers of its disagreement, if it has one."""
        return self.outputs.with_suffix(".disagreeing.npz")


@dataclass(frozen=True)
class RepeatJob(JobSpec):
    plan: EngineFiles
    # The indexes of the input sets to choose from.
    sets: tuple[int, ...]
    seconds: float
    # Where the two answers of a disagreement go.
    disagreeing: Path

    def reads(self, source: BuildInput) -> Iterable[Path]:
        return _engine_files(self.plan)

    def writes(self) -> Iterable[Path]:
        return [self.disagreeing]


@dataclass(frozen=True)
class RaceJob(JobSpec):
    plans: dict[str, EngineFiles]
    race: RacePlan
    calls: tuple[Call, ...] = ()

    def reads(self, source: BuildInput) -> Iterable[Path]:
        return [path for plan in self.plans.values() for path in _engine_files(plan)]


@dataclass(frozen=True)
class CutoutJob(JobSpec):
    source: BuildInput
    recipe: Recipe
    # The engine to build.
    plan: EngineFiles
    # Of an engine that has most of the same layers.
    cache: Path | None

    def reads(self, source: BuildInput) -> Iterable[Path]:
        return filter(None, [self.source.path, self.plan.engine.parent, self.cache])

    def writes(self) -> Iterable[Path]:
        return [self.plan.engine.parent]


@dataclass(frozen=True)
class AlikeJob(JobSpec):
    """Engines that should all give the first one's outputs."""

    plans: dict[str, EngineFiles]
    inputs: tuple[TensorSpec, ...]

    def reads(self, source: BuildInput) -> Iterable[Path]:
        return [path for plan in self.plans.values() for path in _engine_files(plan)]


def _model_files(source: BuildInput) -> list[Path]:
    return [source.path, *(source.path.parent / name for name in source.model.weight_files)]


def _engine_files(plan: EngineFiles) -> Iterator[Path]:
    yield plan.engine.parent
    yield from (path for path in plan.engine.parent.iterdir() if path.suffix != ".npz")
    yield from map(Path, plan.plugins)
