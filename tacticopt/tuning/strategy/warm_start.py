"""Warm start: the settings, recipe and caches that a search reuses, and replaying a past winner."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tacticopt.backends.protocol import EngineFiles
from tacticopt.core.records.knobs import PRECISION, Settings
from tacticopt.core.records.recipe import NO_RECIPE, Recipe, quantized_type
from tacticopt.core.records.record import REFIT, REPLAY, Record, Trial
from tacticopt.store.entry import Key
from tacticopt.tuning.strategy.proposal import Proposal
from tacticopt.tuning.strategy.space import Space


@dataclass(frozen=True)
class WarmStart:
    # An earlier winner's settings, to be tried first.
    settings: Settings = field(default_factory=dict)
    # Build only those settings, on that winner's timing cache if any, and stop if they pass.
    replays: bool = False
    cache: Path | None = None
    # The user's timing cache, on which one candidate is built.
    given: Path | None = None
    # The earlier winner's recipe, if the graph is the same.
    recipe: Recipe = NO_RECIPE
    # The earlier winner's engine, if it can take new weights. A replay then tries that first.
    refittable: EngineFiles | None = None
    # A replay keeps it, since another method may change the graph, and the nodes that harm.
    calibration_method: str | None = None

    def with_trade_off(self, key: Key, records: Iterable[Record]) -> "WarmStart":
        """Begin with an 8-bit engine that passes, if a search at another tolerance found one."""
        tolerance = key.request.tolerance
        passing = [
            trial
            for record in records
            if (record.model.sha256, record.target) == (key.model.sha256, key.target)
            and record.request != key.request == replace(record.request, tolerance=tolerance)
            for trial in record.trials
            if trial.screening_ms and trial.error <= tolerance and not trial.excess
        ]
        best = min(passing, key=lambda trial: min(trial.screening_ms.values()), default=None)
        if self.settings or not (best and quantized_type(best.settings.get(PRECISION))):
            return self
        return replace(self, settings=best.settings, recipe=best.recipe)

    def proposal(self, space: Space, origin: str, keeps_tactics: bool = False) -> Proposal:
        """Propose the earlier winner, adapted to the settings that this search allows."""
        settings, precision = space.nearest(self.settings), space.accuracy_knob.name
        recipe = self.recipe if settings[precision] == self.settings.get(precision) else NO_RECIPE
        # Tactics hold for one GPU and one TensorRT, which only a replay is sure to have.
        if not (keeps_tactics and recipe.tactics):
            recipe = recipe.for_accuracy
        recipe = recipe if space.has_forms else replace(recipe, forms={})
        return Proposal(settings, origin, recipe=recipe)


@dataclass(frozen=True)
class Replay:
    """Goes before all other stages, has its rounds to itself, and may end the search."""

    space: Space
    warm_start: WarmStart

    def next_round(self, trials: Sequence[Trial], has_engine: bool) -> list[Proposal] | None:
        """An empty round once the earlier winner has passed, and None if a search is needed."""
        origins = {trial.origin for trial in trials}
        if not (self.warm_start.replays and origins <= {REFIT, REPLAY}):
            return None
        if has_engine:
            return []
        if self.warm_start.refittable and REFIT not in origins:
            refit = self._earlier_winner(REFIT, "nothing: the earlier winner is refitted")
            return [replace(refit, refits=self.warm_start.refittable)]
        if REPLAY not in origins:
            replay = self._earlier_winner(REPLAY, "the earlier winner again")
            return [replace(replay, cache=self.warm_start.cache)]
        return None

    def _earlier_winner(self, origin: str, purpose: str) -> Proposal:
        proposal = self.warm_start.proposal(self.space, origin, keeps_tactics=True)
        return replace(proposal, purpose=purpose)
