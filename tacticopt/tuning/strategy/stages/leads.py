"""Coordinate search: try each knob's likely best values (leads) singly, then combined."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tacticopt.core.records.knobs import Settings, Value
from tacticopt.core.records.record import OPENING
from tacticopt.tuning.strategy.analysis import Analysis
from tacticopt.tuning.strategy.proposal import History, Proposal
from tacticopt.tuning.strategy.stages.precisions import leading_precision, live_precisions

_CLEAR_GAIN = 1.005


@dataclass(frozen=True)
class Leads:
    only_structural: bool = False

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        space = history.space
        if not (history.is_graph_settled and (precisions := live_precisions(history))):
            return
        precision = leading_precision(history, precisions)
        siblings = history.tried_in(precision)
        base = {**history.best_settings, space.accuracy_knob.name: precision}
        for knob in space.knobs:
            is_own = not (knob is space.accuracy_knob or knob.is_bundled or knob.needs_quantization)
            if is_own and (knob.is_structural or not self.only_structural):
                untried = (v for v in knob.leads if all(s[knob.name] != v for s in siblings))
                yield from (history.proposal({**base, knob.name: v}, OPENING) for v in untried)


@dataclass(frozen=True)
class CombinedLeads:
    """Combines the leads that gained in separate, parallel builds.

    Skipped where builds vary, since noise would decide which leads gained.
    """

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        if history.space.offer.builds_vary or not history.ranking:
            return
        if (combined := combine_gains(history)) not in history.tried:
            yield history.proposal(combined, OPENING)


def combine_gains(history: History) -> Settings:
    """The best settings, with every change of one knob that has gained somewhere."""
    space, passed = history.space, [t for t in history.comparable if history.space.can_win(t)]
    leading = [k.name for k in space.knobs if k.leads and k is not space.accuracy_knob]
    gains: list[tuple[float, str, Value]] = []
    for before, after in itertools.permutations(passed, 2):
        changed = [name for name, value in after.settings.items() if value != before.settings[name]]
        gain = history.screening_ms(before) / history.screening_ms(after)
        is_lead = len(changed) == 1 and changed[0] in leading
        if is_lead and gain > _CLEAR_GAIN:
            gains.append((gain, changed[0], after.settings[changed[0]]))
    start, best = space.start, history.best_settings
    ranked = sorted(gains, key=lambda each: each[0])
    return best | {name: value for _, name, value in ranked if best[name] == start[name]}
