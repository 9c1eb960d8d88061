"""A search's trials as measurements: screening times, and repeated builds of the same settings."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tacticopt.core.records.knobs import CUDA_GRAPH, Settings, format_settings, without_unset
from tacticopt.core.records.origins import ON_A_CACHE
from tacticopt.core.records.recipe import Recipe
from tacticopt.core.records.record import DEFAULT, Record, Trial
from tacticopt.core.serial import digest
from tacticopt.report.html.runners import launch_of


@dataclass(frozen=True)
class Build:
    trial: Trial
    # The screening time, in the winner's launch mode if possible. None if never timed.
    ms: float | None
    # Its settings where they differ from the winner's, and its recipe.
    difference: str

    @property
    def error(self) -> float | None:
        accuracy = self.trial.accuracy
        return accuracy.worst.error if accuracy and accuracy.outputs else None

    @property
    def engine(self) -> int:
        """The number of the first trial that produced this same engine."""
        return self.trial.number if self.trial.same_as is None else self.trial.same_as


@dataclass(frozen=True)
class Twins:
    """Repeated builds of the same settings and recipe, which show build-to-build variance."""

    settings: Settings
    recipe: Recipe
    builds: tuple[Build, ...]

    @property
    def times(self) -> dict[int, float]:
        """Screening times by engine, since an engine that was built twice was timed once."""
        return {build.engine: build.ms for build in self.builds if build.ms}

    @property
    def spread(self) -> float:
        return max(self.times.values()) / min(self.times.values()) - 1


def builds_of(record: Record) -> list[Build]:
    launch, winner = launch_of(record.outcome.settings), record.winner.settings
    builds = []
    for trial in sorted(record.trials, key=lambda trial: trial.number):
        ms = trial.screening_ms.get(launch) or min(trial.screening_ms.values(), default=None)
        changes = {k: v for k, v in trial.settings.items() if winner.get(k) != v}
        unset = [f"{knob} unset" for knob in without_unset(winner) if knob not in trial.settings]
        parts = filter(None, [format_settings(changes), *unset, *trial.recipe.in_short()])
        builds.append(Build(trial, ms, ", ".join(parts)))
    return builds


def changes_of(record: Record) -> list[str]:
    """The winner's settings where they are not the default baseline's, and its recipe."""
    default = record.outcome.baselines.get(DEFAULT)
    if default is None:
        return []
    settings = record.outcome.settings.items()
    # Only its trial lists the knobs of 8 bits.
    listed = next((trial.settings for trial in record.trials if trial.number == default.trial), {})
    usual = {CUDA_GRAPH: False, **listed, **default.settings}
    changed = [format_settings({k: v}) for k, v in settings if usual.get(k) != v]
    return [*filter(None, changed), *record.winner.recipe.in_short()]


def twins_of(builds: Iterable[Build]) -> list[Twins]:
    """Group the timed builds that chose their own tactics by settings and recipe."""
    groups: dict[str, list[Build]] = defaultdict(list)
    for build in builds:
        trial = build.trial
        if build.ms and trial.origin not in ON_A_CACHE and trial.recipe.tactics is None:
            groups[digest([without_unset(trial.settings), trial.recipe])].append(build)
    return [Twins(g[0].trial.settings, g[0].trial.recipe, tuple(g)) for g in groups.values()]
