"""Speed-up attribution: the winner's gain over the default baseline, split into factors."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from tacticopt.core.records.knobs import CUDA_GRAPH, PRECISION, Settings
from tacticopt.core.records.origins import SURVEY
from tacticopt.core.records.record import DEFAULT, Trial
from tacticopt.tuning.strategy.space import Contender, Space

REWRITES = "rewrites"
BUILD_SETTINGS = "build_settings"
TACTICS = "tactics"
# For a search that built no engine between two changes.
PRECISION_AND_REWRITES = "precision_and_rewrites"
REWRITES_AND_SETTINGS = "rewrites_and_settings"


class Step(NamedTuple):
    # A cause can come twice, as precision does from FP32 to FP16 and later to 8 bits.
    place: int
    cause: str


def gains_of(speedups: dict[Step, float]) -> dict[str, float]:
    """Turn the winner's speed-up over each step's engine into each cause's own factor."""
    gains: dict[str, float] = {}
    afterwards = [*list(speedups.values())[1:], 1.0]
    for (step, over), rest in zip(speedups.items(), afterwards, strict=False):
        gains[step.cause] = gains.get(step.cause, 1.0) * over / rest
    return gains


def steps_to(space: Space, winner: Contender, trials: list[Trial]) -> dict[Step, Contender]:
    """Return the steps from the default baseline to the winner, one change at a time.

    Each step maps to the engine from before its change.
    """
    here = space.baseline_contenders(trials).get(DEFAULT)
    if here is None:
        return {}
    steps = []
    if here.launch != winner.launch and winner.launch in here.trial.screening_ms:
        steps.append((CUDA_GRAPH, here))
        here = Contender(here.trial, winner.launch)
    unspliced = _before_splicing(winner, trials)
    route = _Route(space, winner.launch, trials)
    path = [here]
    for each in (*route.between(here.trial, unspliced.trial), unspliced.trial):
        if path[-1] != unspliced and (stop := Contender(each, winner.launch)) not in path:
            path.append(stop)
    steps += [(route.cause(old.trial, new.trial), old) for old, new in pairwise(path)]
    if unspliced != winner:
        steps.append((TACTICS, unspliced))
    return {Step(place, cause): engine for place, (cause, engine) in enumerate(steps)}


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
