"""The expert baseline's settings again, with FP32 for the nodes that FP16 would spoil."""

from collections.abc import Iterator
from dataclasses import dataclass

from tacticopt.core.records.origins import OPENING
from tacticopt.core.records.recipe import Recipe
from tacticopt.tuning.strategy.analysis_part import Analysis
from tacticopt.tuning.strategy.proposal import History, Proposal


@dataclass(frozen=True)
class GuardedExpert:
    """An unguarded expert cannot win, so its precision needs another build to stay in the race."""

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        space = history.space
        expert = next((t for t in history.trials if t.unguarded and space.allows(t.settings)), None)
        if expert is None:
            return
        twin = Proposal(expert.settings, OPENING, recipe=Recipe(fp32_nodes=expert.unguarded))
        family = history.family_of(expert.settings)
        is_waiting = any(history.family_of(each.settings) == family for each in history.waiting)
        has_stand_in = any(space.can_win(t) or twin.repeats(t) for t in history.of_family(family))
        if not (is_waiting or has_stand_in):
            yield twin
