"""A candidate that is yet to be built, and what the stages that propose them go by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tacticopt.backends.protocol import Survey
from tacticopt.core.knobs import Settings, Value
from tacticopt.core.origins import ON_A_CACHE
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
    # Proposals that will be built together with the next one.
    pending: Sequence[Proposal] = ()

    @cached_property
    def ranking(self) -> list[Contender]:
        return self.space.ranking(list(self.trials))

    @property
    def best_settings(self) -> Settings:
        return self.ranking[0].trial.settings if self.ranking else self.space.start

    def family_of(self, settings: Settings) -> Value:
        """The value of the knob that decides accuracy, which on a GPU is the precision."""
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
    def waiting(self) -> list[Proposal]:
        """The pending proposals that will give an engine of their own settings."""
        return [each for each in self.pending if each.origin not in ON_A_CACHE]

    @property
    def is_graph_settled(self) -> bool:
        """False while a pending build has other rewrites than the leader, which it may replace."""
        best = self.space.bundle_of(self.best_settings)
        return all(self.space.bundle_of(each.settings) == best for each in self.waiting)

    @cached_property
    def tried(self) -> list[Settings]:
        """Settings that need no further build."""
        return [each.settings for each in self.comparable] + [p.settings for p in self.waiting]

    def tried_in(self, family: Value) -> list[Settings]:
        """Those of one precision that the request allows."""
        return [s for s in self.tried if self.family_of(s) == family and self.space.allows(s)]

    @cached_property
    def _recipes(self) -> dict[Value, Recipe]:
        accurate = [trial for trial in self.trials if trial.is_accurate]
        # One that is within the limits first, and of those that keep nodes in FP32 the smallest.
        accurate.sort(
            key=lambda t: (t.status != "passed", len(t.recipe.fp32_nodes), self.screening_ms(t))
        )
        return {self.family_of(t.settings): t.recipe.for_accuracy for t in reversed(accurate)}
