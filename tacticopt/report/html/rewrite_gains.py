"""What each graph rewrite gained, from the builds that differ in that rewrite alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tacticopt.core.records.record import Record
from tacticopt.report.html.effects import Effect


@dataclass(frozen=True)
class RewriteGain:
    knob: str
    description: str
    is_in_winner: bool
    # From off to on. None if no two builds differ in this rewrite alone.
    effect: Effect | None


def rewrite_gains(
    record: Record, effects: Sequence[Effect], descriptions: Mapping[str, str]
) -> list[RewriteGain]:
    """Every rewrite that some trial used: the winner's first, and the largest gain first."""
    by_knob = {effect.knob: _switching_on(effect) for effect in effects}
    gains = (
        RewriteGain(
            knob,
            descriptions.get(knob, ""),
            bool(record.winner.settings.get(knob)),
            by_knob.get(knob),
        )
        for knob in {**descriptions, **record.model.rewrites}
        if any(trial.settings.get(knob) for trial in record.trials)
    )
    return sorted(
        gains, key=lambda g: (not g.is_in_winner, -g.effect.speedup.value if g.effect else 0)
    )


def _switching_on(effect: Effect) -> Effect:
    if effect.new is not False:
        return effect
    ratios = tuple(1 / ratio for ratio in effect.ratios)
    return replace(effect, old=False, new=True, ratios=ratios, spoiled=0)
