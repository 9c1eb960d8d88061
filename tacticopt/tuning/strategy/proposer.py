"""Choosing the next build: first the baselines, then the stages in order, and last Optuna."""

from collections.abc import Iterator, Sequence
from itertools import islice

from tacticopt.core.records.knobs import Value
from tacticopt.core.records.recipe import NO_RECIPE
from tacticopt.core.records.record import (
    GIVEN_CACHE,
    INHERITED,
    OPENING,
    OPTUNA,
    REPAIR,
    REPEAT,
    TRACE,
    Trial,
)
from tacticopt.tuning.strategy.analysis import Analysis
from tacticopt.tuning.strategy.proposal import WAIT, History, Proposal
from tacticopt.tuning.strategy.space import Space
from tacticopt.tuning.strategy.stages import order
from tacticopt.tuning.strategy.stages.leads import promising_routes
from tacticopt.tuning.strategy.stages.precisions import live_precisions
from tacticopt.tuning.strategy.stages.quantization import quantized_precisions
from tacticopt.tuning.strategy.stages.sampling import explore
from tacticopt.tuning.strategy.warm_start import Replay, WarmStart


def spares_analysis(history: History) -> bool:
    """An 8-bit stage may run the model for minutes, which a build past the limits is not worth."""
    return history.builds_left < 1 and bool(history.ranking and quantized_precisions(history))


def _builds_alone(history: History, proposal: Proposal) -> bool:
    """What is built beside a repair or new forms tunes an engine that is about to lose the lead."""
    has_new_forms = proposal.recipe.forms != history.recipe_for(proposal.settings).forms
    is_forming = has_new_forms and bool(proposal.recipe.forms and history.ranking)
    return is_forming or proposal.origin in (TRACE, REPAIR)


class Proposer:
    def __init__(self, space: Space, analysis: Analysis, seed: int, warm_start: WarmStart) -> None:
        self.replay = Replay(space, warm_start)
        self._warm_start = warm_start
        self.space = space
        self._analysis = analysis
        self._seed = seed

    def propose(self, history: History, on_disk: Sequence[Trial]) -> Proposal | None:
        """Return the next proposal, if any. `on_disk` are the trials whose engines still exist."""

        def first_new(proposals: Iterator[Proposal]) -> Proposal | None:
            return next((p for p in proposals if not any(map(p.repeats, history.waiting))), None)

        if essential := first_new(self._essentials(history, on_disk)):
            return essential
        if spares_analysis(history):
            return None
        if any(_builds_alone(history, each) for each in history.pending):
            return None
        if history.ranking and not self.space.ranking(list(on_disk)):
            # Every engine that passed is gone from disk, and rebuilding has not replaced one.
            return None
        origins = [*(t.origin for t in history.trials), *(p.origin for p in history.pending)]
        if self._warm_start.given and GIVEN_CACHE not in origins:
            purpose = "on the given timing cache"
            return Proposal(self.space.start, GIVEN_CACHE, self._warm_start.given, purpose=purpose)
        for stage in order.STAGES:
            if staged := first_new(stage.propose(history, self._analysis)):
                return None if staged is WAIT else staged
        if not (history.is_graph_settled and (precisions := live_precisions(history))):
            return None
        if self.space.offer.repeat_best and history.ranking and origins[-1] != REPEAT:
            return history.proposal(history.best_settings, REPEAT)
        settings = explore(history, self._choices(history, precisions), history.tried, self._seed)
        return history.proposal(settings, OPTUNA) if settings else None

    def _choices(self, history: History, precisions: list[Value]) -> dict[str, list[Value]]:
        """Every allowed value, less the precisions, routes and approximations that have lost."""
        space = self.space
        choices = {knob.name: list(knob.values) for knob in space.knobs}
        for knob in space.bundled:
            own = [t for t in history.trials if t.settings[knob.name] == knob.leads[0]]
            if not knob.is_exact and own and not any(trial.is_accurate for trial in own):
                choices[knob.name] = [space.exact_bundle[knob.name]]
        # These would repeat a float engine, and their own stage has tried them in 8 bits.
        choices |= {
            k.name: [history.best_settings[k.name]] for k in space.knobs if k.needs_quantization
        }
        # Switching off a rewrite that changed nothing would give the same engine again.
        choices |= (
            {name: [True] for name in self._analysis.idle_rewrites(history.best_settings)}
            if history.ranking
            else {}
        )
        return choices | {space.accuracy_knob.name: precisions, **promising_routes(history)}

    def _essentials(self, history: History, on_disk: Sequence[Trial]) -> Iterator[Proposal]:
        """Propose the builds that the race needs: one engine that may win, and the baselines."""
        space, trials, ranking = self.space, history.trials, history.ranking
        built = space.baseline_contenders(list(on_disk))
        failed = [t for t in trials if t.status == "failed" and t.recipe == NO_RECIPE]
        failures = [trial.settings for trial in failed]
        unloadable = [trial.settings for trial in failed if trial.failed_to_load]
        missing = [
            Proposal(settings, name)
            for name, settings in space.baselines.items()
            # A crash may have been bad luck, so a baseline gets a second try.
            if name not in built and failures.count(settings) < 2 and settings not in unloadable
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
