"""Graph rewrites: the exact ones in one build, the inexact ones on top, and then one by one."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tacticopt.core.records.knobs import Value
from tacticopt.core.records.recipe import NO_RECIPE
from tacticopt.core.records.record import OPENING
from tacticopt.tuning.strategy.analysis import Analysis
from tacticopt.tuning.strategy.proposal import History, Proposal
from tacticopt.tuning.strategy.stages.precisions import (
    bundle_has_failed,
    leading_precision,
    live_precisions,
)


@dataclass(frozen=True)
class RewritesTogether:
    """Tries all rewrites at once, at the fastest precision that may pass and at the leader's."""

    # A repair has taken builds already, so the larger gains go before its approximations.
    only_if_unrepaired: bool = False

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        space, precisions = history.space, live_precisions(history)
        if not (space.bundled and precisions):
            return
        approximations = {k.name: k.leads[0] for k in space.bundled if not k.is_exact}
        for precision in dict.fromkeys([precisions[0], leading_precision(history, precisions)]):
            best = {**history.best_settings, space.accuracy_knob.name: precision}
            if self.only_if_unrepaired and history.recipe_for(best).repair != NO_RECIPE:
                continue
            tried = [space.bundle_of(settings) for settings in history.tried_in(precision)]
            if space.exact_bundle not in tried and not bundle_has_failed(history):
                yield history.proposal(best | space.exact_bundle, OPENING)
            if any(approximations.items() <= bundle.items() for bundle in tried):
                continue
            # A second choice must show that it works before it gets a second build.
            pending = () if precision in space.accuracy_knob.second_choices else history.waiting
            waiting = (p.settings for p in pending if history.precision_of(p.settings) == precision)
            passed = (c.trial.settings for c in history.ranking)
            bases = [
                *(each for each in waiting if space.bundle_of(each) == space.exact_bundle),
                *(each for each in passed if history.precision_of(each) == precision),
            ]
            if approximations and bases:
                yield history.proposal(bases[0] | approximations, OPENING)


@dataclass(frozen=True)
class RewritesApart:
    """Ablation: toggles each rewrite on the leader, to find any that hurts or helps by itself."""

    # Unless the rewrites failed or lost together, toggle only the builder's own bundled flags.
    only_if_in_doubt: bool = False

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        space, best = history.space, history.best_settings
        if not history.ranking or any(
            space.bundle_of(each.settings) == space.exact_bundle for each in history.waiting
        ):
            return
        precision, has_failed = history.precision_of(best), bundle_has_failed(history)
        passed = (each.trial.settings for each in history.ranking)
        rewritten = (
            settings
            for settings in passed
            if history.precision_of(settings) == precision
            and any(settings[knob.name] != knob.default for knob in space.bundled)
        )
        # Rewrites that failed together are added one by one, and slow ones are taken away.
        base = best if has_failed else next(rewritten, best)
        is_in_doubt = has_failed or _have_lost_somewhere(history)
        tried = [space.bundle_of(each) for each in history.tried_in(precision)]
        for knob in space.bundled:
            if self.only_if_in_doubt and knob.is_structural and not is_in_doubt:
                continue
            for value in (each for each in knob.values if each != base[knob.name]):
                others = (bundle for bundle in tried if bundle[knob.name] != value)
                is_compared = any({**bundle, knob.name: value} in tried for bundle in others)
                if not is_compared and knob.name not in analysis.idle_rewrites(base):
                    yield history.proposal({**base, knob.name: value}, OPENING)


def _have_lost_somewhere(history: History) -> bool:
    """Whether at some precision the model as given is ahead of every rewritten one."""
    space = history.space
    by_precision: dict[Value, list[bool]] = defaultdict(list)
    for settings in (each.trial.settings for each in history.ranking):
        is_rewritten = any(settings[knob.name] != knob.default for knob in space.bundled)
        by_precision[history.precision_of(settings)].append(is_rewritten)
    return any(any(ranked) and not ranked[0] for ranked in by_precision.values())
