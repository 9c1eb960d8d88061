"""Graph rewrites: the exact ones in one build, the inexact ones on top, and then one by one."""

from collections.abc import Iterator
from dataclasses import dataclass

from tacticopt.core.origins import OPENING
from tacticopt.tuning.analysis import Analysis
from tacticopt.tuning.proposal import History, Proposal
from tacticopt.tuning.stages.precisions import bundle_has_failed, leading_family, live_families


@dataclass(frozen=True)
class RewritesTogether:
    """Tries all rewrites at once, at the fastest precision that may pass and at the leader's."""

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        space, families = history.space, live_families(history)
        if not (space.bundled and families):
            return
        approximations = {k.name: k.leads[0] for k in space.bundled if not k.is_exact}
        for family in dict.fromkeys([families[0], leading_family(history, families)]):
            best = {**history.best_settings, space.accuracy_knob.name: family}
            tried = [space.bundle_of(settings) for settings in history.tried_in(family)]
            if space.exact_bundle not in tried and not bundle_has_failed(history):
                yield history.proposal(best | space.exact_bundle, OPENING)
            if any(approximations.items() <= bundle.items() for bundle in tried):
                continue
            waiting = (
                p.settings for p in history.waiting if history.family_of(p.settings) == family
            )
            passed = (c.trial.settings for c in history.ranking)
            bases = [
                *(each for each in waiting if space.bundle_of(each) == space.exact_bundle),
                *(each for each in passed if history.family_of(each) == family),
            ]
            if approximations and bases:
                yield history.proposal(bases[0] | approximations, OPENING)


@dataclass(frozen=True)
class RewritesApart:
    """Ablation: toggles each rewrite on the leader, to find any that hurts or helps by itself."""

    only_after_failure: bool = False

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        space, best = history.space, history.best_settings
        if not history.ranking or (self.only_after_failure and not bundle_has_failed(history)):
            return
        if any(space.bundle_of(p.settings) == space.exact_bundle for p in history.waiting):
            return
        tried = [space.bundle_of(each) for each in history.tried_in(history.family_of(best))]
        for knob in space.bundled:
            for value in knob.values:
                is_compared = any(
                    {**bundle, knob.name: value} in tried
                    for bundle in tried
                    if bundle[knob.name] != value
                )
                if value != best[knob.name] and not is_compared:
                    yield history.proposal({**best, knob.name: value}, OPENING)
