"""Warm start: the settings, recipe and timing caches that a search reuses from earlier work."""

from dataclasses import dataclass, field
from pathlib import Path

from tacticopt.core.knobs import Settings
from tacticopt.core.origins import REPLAY
from tacticopt.core.recipe import NO_RECIPE, Recipe
from tacticopt.tuning.proposal import Proposal
from tacticopt.tuning.space import Space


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

    def proposal(self, space: Space, origin: str) -> Proposal:
        """Propose the earlier winner, adapted to the settings that this search allows."""
        settings, family = space.nearest(self.settings), space.accuracy_knob.name
        recipe = self.recipe if settings[family] == self.settings.get(family) else NO_RECIPE
        # Tactics hold for one GPU and one TensorRT, which only a replay is sure to have.
        if origin != REPLAY or not recipe.tactics:
            recipe = recipe.for_accuracy
        return Proposal(settings, origin, self.cache if origin == REPLAY else None, recipe)
