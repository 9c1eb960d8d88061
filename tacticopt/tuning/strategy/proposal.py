"""`Proposal`, a candidate to build, and `History`, from which the stages derive proposals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tacticopt.backends.protocol import EngineFiles, Survey
from tacticopt.core.records.knobs import Settings, Value, format_settings
from tacticopt.core.records.recipe import NO_RECIPE, Recipe
from tacticopt.core.records.record import ON_A_CACHE, STEADIED, Trial, wanders
from tacticopt.tuning.strategy.space import Contender, Space

# Screening cannot tell engines apart that are closer than this.
SAME_SPEED = 1.01


@dataclass(frozen=True)
class Proposal:
    settings: Settings
    origin: str
    cache: Path | None = None
    recipe: Recipe = NO_RECIPE
    # An earlier trial whose timing cache saves most of this build's time.
    builds_on: int | None = None
    predicted_error: float | None = None
    # An engine to refit, in the place of a build.
    refits: EngineFiles | None = None
    # The leader, for one of its last builds.
    finishes: Trial | None = None
    # What is built, in words, where the settings do not say it.
    purpose: str = field(default="", compare=False)

    def repeats(self, other: "Proposal | Trial") -> bool:
        return (self.settings, self.recipe) == (other.settings, other.recipe)

    def describe(self, space: Space) -> str:
        if self.origin in space.baselines:
            return f"the {self.origin} baseline"
        changes = {name: v for name, v in self.settings.items() if v != space.start[name]}
        settings = format_settings(changes) or "the starting settings"
        return self.purpose or ", ".join([settings, *self.recipe.in_short()])


# What a stage proposes when no build is to begin before the pending ones have ended.
WAIT = Proposal({}, "")


@dataclass(frozen=True)
class Notes:
    """What a trial tells the stages, and is too large for the record."""

    survey: Survey = field(default_factory=dict)
    layers_ms: dict[str, float] = field(default_factory=dict)
    # Those that a trace suggests, the cheapest first.
    repairs: tuple[Recipe, ...] = ()


@dataclass(frozen=True)
class History:
    """All the state that the stages read, so a resumed search continues where it stopped."""

    space: Space
    trials: Sequence[Trial]
    notes: Mapping[int, Notes]
    # About how many more builds the limits allow.
    builds_left: float
    # Proposals that will be built together with the next one.
    pending: Sequence[Proposal] = ()
    # These are no candidates, and so not among `trials`.
    traces: Sequence[Trial] = ()

    @cached_property
    def ranking(self) -> list[Contender]:
        return self.space.ranking(list(self.trials))

    @property
    def best_settings(self) -> Settings:
        return self.ranking[0].trial.settings if self.ranking else self.space.start

    def precision_of(self, settings: Settings) -> Value:
        """The accuracy knob's value, which on a GPU is the precision."""
        return settings[self.space.accuracy_knob.name]

    def at_precision(self, precision: Value) -> list[Trial]:
        return [trial for trial in self.telling if self.precision_of(trial.settings) == precision]

    @cached_property
    def telling(self) -> list[Trial]:
        """The trials less those that wandered and were built again, which say nothing more."""
        return [t for t in self.trials if not (wanders(t.accuracy) and self._is_replaced(t))]

    def steadied(self, trial: Trial) -> Proposal:
        """The trial again, with the settings that may keep its answers from wandering."""
        settings = trial.settings | self.space.offer.steadying
        return Proposal(settings, STEADIED, recipe=trial.recipe.for_accuracy)

    def _is_replaced(self, trial: Trial) -> bool:
        twin = self.steadied(trial)
        others: list[Proposal | Trial] = [*self.trials, *self.pending]
        return twin.settings != trial.settings and any(map(twin.repeats, others))

    def screening_ms(self, trial: Trial) -> float:
        return self.space.contender(trial).screening_ms

    def leader_in(self, precision: Value) -> Trial | None:
        trials = (each.trial for each in self.ranking)
        return next((t for t in trials if self.precision_of(t.settings) == precision), None)

    def is_repaired_in_vain(self, trial: Trial) -> bool:
        """Whether its precision has been accurate in the same forms with no repair."""
        recipe, own = trial.recipe, self.at_precision(self.precision_of(trial.settings))
        return recipe.repair != NO_RECIPE and any(
            t.is_accurate and (t.recipe.repair, t.recipe.forms) == (NO_RECIPE, recipe.forms)
            for t in own
        )

    def recipe_for(self, settings: Settings) -> Recipe:
        """Return the cheapest recipe that has made the settings' precision accurate."""
        return self._recipes.get(self.precision_of(settings), NO_RECIPE)

    def proposal(self, settings: Settings, origin: str) -> Proposal:
        return Proposal(settings, origin, recipe=self.recipe_for(settings))

    @cached_property
    def comparable(self) -> list[Trial]:
        """The trials with their precision's current recipe, which differ only in settings."""
        return [trial for trial in self.trials if trial.recipe == self.recipe_for(trial.settings)]

    @cached_property
    def waiting(self) -> list[Proposal]:
        """The pending proposals, except those that replay another build's timing cache."""
        return [each for each in self.pending if each.origin not in ON_A_CACHE]

    @property
    def is_graph_settled(self) -> bool:
        """False while a pending build, which may take the lead, has other graph rewrites."""
        best = self.space.bundle_of(self.best_settings)
        return all(self.space.bundle_of(each.settings) == best for each in self.waiting)

    @cached_property
    def tried(self) -> list[Settings]:
        """Settings that need no further build, not even once the recipe has become cheaper."""
        proven = [(self.precision_of(t.settings), t.recipe) for t in self.trials if t.is_accurate]
        earlier = (
            trial
            for trial in self.trials
            if trial.recipe.tactics is None
            and trial.recipe != self.recipe_for(trial.settings)
            and (self.precision_of(trial.settings), trial.recipe) in proven
        )
        built = [trial.settings for trial in (*self.comparable, *earlier)]
        return built + [each.settings for each in self.waiting]

    def tried_in(self, precision: Value) -> list[Settings]:
        """Return the tried settings of one precision that the request allows."""
        return [s for s in self.tried if self.precision_of(s) == precision and self.space.allows(s)]

    @cached_property
    def _recipes(self) -> dict[Value, Recipe]:
        def cost(trial: Trial) -> tuple[bool, bool, bool, int, float]:
            """A smaller repair is better, unless it is slower, as when it splits a fused kernel."""
            size = len(trial.recipe.fp32_nodes) + len(trial.recipe.barriers)
            leader = self.leader_in(self.precision_of(trial.settings)) or trial
            ms = self.screening_ms(trial)
            is_behind = ms > SAME_SPEED * self.screening_ms(leader)
            return trial.status != "passed", self.is_repaired_in_vain(trial), is_behind, size, ms

        accurate = sorted((trial for trial in self.trials if trial.is_accurate), key=cost)
        return {self.precision_of(t.settings): t.recipe.for_accuracy for t in reversed(accurate)}
