"""A candidate that is yet to be built, and what the stages that propose them go by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tacticopt.backends.protocol import Survey
from tacticopt.core.knobs import Settings, Value
from tacticopt.core.recipe import NO_RECIPE, Recipe
from tacticopt.core.record import Trial
from tacticopt.tuning.space import Contender, Space


@dataclass(frozen=True)
class Proposal:
    settings: Settings
    origin: str
    cache: Path | None = None
    recipe: Recipe = NO_RECIPE
    # An earlier trial whose timing cache spares this one most of its build.
    builds_on: int | None = None

    def repeats(self, other: "Proposal | Trial") -> bool:
        return (self.settings, self.recipe) == (other.settings, other.recipe)


@dataclass(frozen=True)
class Notes:
    """What a trial with tactics in its recipe found out, which is too much for the record."""

    survey: Survey = field(default_factory=dict)
    layers_ms: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class History:
    """The stages keep no state, so a resumed search goes on just where it was."""

    space: Space
    trials: Sequence[Trial]
    notes: Mapping[int, Notes]
    # About how many more the limits allow.
    builds_left: float

    @cached_property
    def ranking(self) -> list[Contender]:
        return self.space.ranking(list(self.trials))

    @property
    def best_settings(self) -> Settings:
        return self.ranking[0].trial.settings if self.ranking else self.space.start

    def family_of(self, settings: Settings) -> Value:
        """Their value of the knob that decides accuracy."""
        return settings[self.space.accuracy_knob.name]

    def of_family(self, family: Value) -> list[Trial]:
        return [trial for trial in self.trials if self.family_of(trial.settings) == family]

    def screening_ms(self, trial: Trial) -> float:
        return self.space.contender(trial).screening_ms

    def recipe_for(self, settings: Settings) -> Recipe:
        """What has made their precision accurate at the least cost."""
        return self._recipes.get(self.family_of(settings), NO_RECIPE)

    def proposal(self, settings: Settings, origin: str) -> Proposal:
        return Proposal(settings, origin, recipe=self.recipe_for(settings))

    @cached_property
    def comparable(self) -> list[Trial]:
        """The trials that differ from a new one in nothing but their settings."""
        return [trial for trial in self.trials if trial.recipe == self.recipe_for(trial.settings)]

    @cached_property
    def _recipes(self) -> dict[Value, Recipe]:
        accurate = [trial for trial in self.trials if trial.is_accurate]
        # One that is within the limits first, and of those that keep nodes in FP32 the smallest.
        accurate.sort(
            key=lambda t: (t.status != "passed", len(t.recipe.fp32_nodes), self.screening_ms(t))
        )
        return {self.family_of(t.settings): t.recipe.for_accuracy for t in reversed(accurate)}
