"""Speeding up an accurate 8-bit engine: fewer kinds of node in 8 bits, and other Q/DQ forms."""

from collections.abc import Iterator
from dataclasses import dataclass

from tacticopt.core.records.origins import LEAVE_OUT, OPENING
from tacticopt.core.records.record import Trial
from tacticopt.tuning.strategy.analysis import EightBitAnalysis
from tacticopt.tuning.strategy.analysis_part import Analysis
from tacticopt.tuning.strategy.proposal import History, Proposal
from tacticopt.tuning.strategy.stages.quantization import (
    eight_bit_families,
    leaving_out,
    left_out_by,
)

# Often slower in 8 bits: thin layers cannot fill a tensor core, and the others may not fuse.
_DOUBTFUL_KINDS = ("stem", "depthwise", "product", "residual")
_HOPELESSLY_SLOW = 1.25


@dataclass(frozen=True)
class EightBitForms:
    only_if_leading: bool = False

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        exact = [c for c in history.ranking if history.space.is_exact(c.trial.settings)]
        for family in eight_bit_families(history):
            own = (c for c in history.ranking if history.family_of(c.trial.settings) == family)
            is_busy = any(history.family_of(each.settings) == family for each in history.waiting)
            if is_busy or not (best := next(own, None)):
                continue
            slack = 1.0 if self.only_if_leading else _HOPELESSLY_SLOW
            if best.screening_ms <= slack * (exact or history.ranking)[0].screening_ms:
                yield from _other_forms(history, analysis.eight_bits, best.trial)
                yield from _fewer_kinds(history, analysis.eight_bits, best.trial)


def _other_forms(history: History, analysis: EightBitAnalysis, base: Trial) -> Iterator[Proposal]:
    """The leader's approximations, and each untried 8-bit form that is predicted to pass."""
    space, leader = history.space, history.best_settings
    tried = [trial.settings for trial in history.of_family(history.family_of(base.settings))]
    settings, recipe = space.nearest(base.settings), base.recipe.for_accuracy
    approximations = {knob.name: leader[knob.name] for knob in space.bundled if not knob.is_exact}
    if not any(approximations.items() <= each.items() for each in tried):
        yield Proposal(settings | approximations, OPENING, recipe=recipe)
    assert base.accuracy
    for knob in (knob for knob in space.knobs if knob.needs_eight_bits):
        for value in (v for v in knob.values if all(each[knob.name] != v for each in tried)):
            changed = settings | {knob.name: value}
            before, after = (
                analysis.simulated_error(each, left_out_by(recipe)) for each in (settings, changed)
            )
            # The same error means the same graph: the knob found nothing to change.
            if before > 0 and after != before:
                error = base.accuracy.worst.error * after / before
                if error <= base.accuracy.tolerance:
                    yield Proposal(changed, OPENING, recipe=recipe, predicted_error=error)


def _fewer_kinds(history: History, analysis: EightBitAnalysis, base: Trial) -> Iterator[Proposal]:
    calibration = analysis.calibration(base.settings)
    siblings = history.of_family(history.family_of(base.settings))
    remaining = [calibration.without(left_out_by(trial.recipe)) for trial in siblings]
    for kind in _DOUBTFUL_KINDS:
        if all(any(site.kind == kind for site in sites) for sites in remaining):
            nodes = {site.node for site in calibration.sites if site.kind == kind}
            recipe = leaving_out(analysis, base, nodes)
            if calibration.without(left_out_by(recipe)):
                settings = history.space.nearest(base.settings)
                yield Proposal(settings, LEAVE_OUT, recipe=recipe, builds_on=base.number)
