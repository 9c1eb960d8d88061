"""What a search may take over from earlier work."""

from dataclasses import dataclass, field
from pathlib import Path

from tacticopt.core.knobs import Settings
from tacticopt.core.origins import REPLAY
from tacticopt.core.recipe import NO_RECIPE, Recipe
from tacticopt.tuning.proposal import Proposal
from tacticopt.tuning.space import Space


@dataclass(frozen=True)
class WarmStart:
    # An earlier winner's, to be tried first.
    settings: Settings = field(default_factory=dict)
    # Build just those, on that winner's timing cache if it has one, and stop if they pass.
    replays: bool = False
    cache: Path | None = None
    # The user's timing cache, on which one candidate is built.
    given: Path | None = None
    # The winner's too, if it is of the same graph.
    recipe: Recipe = NO_RECIPE

    def proposal(self, space: Space, origin: str) -> Proposal:
        """The earlier winner, as far as this search allows it."""
        settings, family = space.nearest(self.settings), space.accuracy_knob.name
        recipe = self.recipe if settings[family] == self.settings.get(family) else NO_RECIPE
        # Tactics hold for one GPU and one TensorRT, which only a replay is sure to have.
        if origin != REPLAY or not recipe.tactics:
            recipe = recipe.for_accuracy
        return Proposal(settings, origin, self.cache if origin == REPLAY else None, recipe)
