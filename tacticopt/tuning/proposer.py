"""What to build next: the stages of a search, in the order of what each is likely to gain."""

from collections.abc import Iterator, Sequence
from itertools import islice

from tacticopt.core.knobs import Knob, Settings, Value
from tacticopt.core.origins import GIVEN_CACHE, INHERITED, ON_A_CACHE, OPENING, OPTUNA, REPEAT
from tacticopt.core.recipe import NO_RECIPE
from tacticopt.core.record import Trial
from tacticopt.tuning.analysis import Analysis
from tacticopt.tuning.constraints import may_save_enough
from tacticopt.tuning.proposal import History, Proposal
from tacticopt.tuning.space import Space
from tacticopt.tuning.stages.build_routes import promising_routes, screen_routes
from tacticopt.tuning.stages.precision_fallback import repairs
from tacticopt.tuning.stages.precisions import live_families
from tacticopt.tuning.stages.sampling import combine_gains, explore
from tacticopt.tuning.stages.tactics import BUILDS_FOR_A_SPLICE, splicing
from tacticopt.tuning.warm_start import WarmStart


class Proposer:
    def __init__(self, space: Space, analysis: Analysis, seed: int, warm_start: WarmStart) -> None:
        self._space = space
        self._analysis = analysis
        self._warm_start = warm_start
        self._seed = seed
        self._family = space.accuracy_knob.name

    def propose(
        self, history: History, on_disk: Sequence[Trial], pending: Sequence[Proposal] = ()
    ) -> Proposal | None:
        """None when nothing is left to try. `on_disk` are the trials whose engines still exist."""
        waiting = [each for each in pending if each.origin not in ON_A_CACHE]

        def first_new(proposals: Iterator[Proposal]) -> Proposal | None:
            return next((each for each in proposals if not any(map(each.repeats, waiting))), None)

        if essential := first_new(self._essentials(history, on_disk)):
            return essential
        if history.ranking and not self._space.ranking(list(on_disk)):
            # Every engine that passed is lost, and builds no longer give one.
            return None
        origins = [*(trial.origin for trial in history.trials), *(each.origin for each in pending)]
        if self._warm_start.given and GIVEN_CACHE not in origins:
            return Proposal(self._space.start, GIVEN_CACHE, self._warm_start.given)
        families = live_families(history)
        tried = [trial.settings for trial in history.comparable] + [p.settings for p in waiting]
        if staged := first_new(self._stages(history, families, tried)):
            return staged
        if not families:
            return None
        if self._space.offer.repeat_best and history.ranking and origins[-1] != REPEAT:
            return history.proposal(history.best_settings, REPEAT)
        choices = {knob.name: list(knob.values) for knob in self._space.knobs}
        choices |= {self._family: families, **promising_routes(history)}
        settings = explore(history, choices, tried, self._seed)
        return history.proposal(settings, OPTUNA) if settings else None

    def _essentials(self, history: History, on_disk: Sequence[Trial]) -> Iterator[Proposal]:
        """What the race cannot do without: one engine that may win, and the baselines."""
        space, trials, ranking = self._space, history.trials, history.ranking
        built = space.baseline_contenders(list(on_disk))
        failures = [t.settings for t in trials if t.status == "failed" and t.recipe == NO_RECIPE]
        missing = [
            Proposal(settings, name)
            for name, settings in space.baselines.items()
            # A crash may have been bad luck, so a baseline gets a second try.
            if name not in built and failures.count(settings) < 2
        ]
        if not space.ranking(list(on_disk)):
            lost = (
                Proposal(each.trial.settings, REPEAT, recipe=each.trial.recipe) for each in ranking
            )
            misses = [t for t in trials if t.origin == REPEAT and t.status != "passed"]
            yield from islice((each for each in lost if sum(map(each.repeats, misses)) < 2), 1)
        # The likeliest winner goes first, so that the smallest budget stores a good engine.
        origin = INHERITED if self._warm_start.settings else OPENING
        first = self._warm_start.proposal(space, origin)
        if not trials and not any(map(first.repeats, missing)):
            yield first
        yield from sorted(missing, key=lambda proposal: not proposal.repeats(first))

    def _stages(
        self, history: History, families: list[Value], tried: list[Settings]
    ) -> Iterator[Proposal]:
        space = self._space
        allowed = [settings for settings in tried if space.allows(settings)]
        others = [knob for knob in space.knobs if knob.name != self._family]
        yield from self._precisions(history, families, allowed)
        yield from repairs(history, self._analysis)
        yield from self._within_memory(history, tried)
        yield from self._leads(history, families, allowed, [k for k in others if k.is_structural])
        if space.routes_were_asked_for:
            yield from screen_routes(history)
        # The other knobs change little but the draw of tactics, so they yield to that stage.
        yield from splicing(history, may_begin=history.builds_left < BUILDS_FOR_A_SPLICE + 2)
        yield from self._leads(history, families, allowed, others)
        if not space.offer.builds_vary and history.ranking:
            # Leads that were built side by side have not met. With noisy builds, luck would pick.
            combined = combine_gains(history)
            yield from [history.proposal(combined, OPENING)] if combined not in tried else []
        yield from splicing(history, may_begin=True)
        yield from screen_routes(history)

    def _precisions(
        self, history: History, families: list[Value], allowed: list[Settings]
    ) -> Iterator[Proposal]:
        knob = self._space.accuracy_knob
        for family in families:
            is_due = family in (*knob.leads, *knob.fallbacks)
            if is_due and all(settings[knob.name] != family for settings in allowed):
                yield history.proposal({**self._space.start, knob.name: family}, OPENING)

    def _within_memory(self, history: History, tried: list[Settings]) -> Iterator[Proposal]:
        """Less scratch memory for the engines that lead but for needing too much."""
        space = self._space
        leader_ms = history.ranking[0].screening_ms if history.ranking else float("inf")
        savers = [knob for knob in space.knobs if knob.name == space.offer.memory_knob]
        for trial in history.comparable:
            could_lead = trial.is_accurate and history.screening_ms(trial) < leader_ms
            if could_lead and may_save_enough(trial, space.request):
                smaller = ({**trial.settings, k.name: lead} for k in savers for lead in k.leads)
                untried = (each for each in smaller if each not in tried and space.allows(each))
                yield from (history.proposal(settings, OPENING) for settings in untried)

    def _leads(
        self, history: History, families: list[Value], allowed: list[Settings], knobs: list[Knob]
    ) -> Iterator[Proposal]:
        """One lead at a time, each on top of the best settings so far."""
        if not families:
            return
        best = history.best_settings
        family = best[self._family] if best[self._family] in families else families[0]
        siblings = [settings for settings in allowed if settings[self._family] == family]
        for knob in knobs:
            for lead in knob.leads:
                if all(settings[knob.name] != lead for settings in siblings):
                    settings = {**best, self._family: family, knob.name: lead}
                    yield history.proposal(settings, OPENING)
