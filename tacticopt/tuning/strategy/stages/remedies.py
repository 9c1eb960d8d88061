"""A smaller workspace for the engines that would lead but for `--max-memory`."""

from collections.abc import Iterator
from dataclasses import dataclass

from tacticopt.core.records.origins import OPENING
from tacticopt.tuning.strategy.analysis_part import Analysis
from tacticopt.tuning.strategy.constraints import may_save_enough
from tacticopt.tuning.strategy.proposal import History, Proposal


@dataclass(frozen=True)
class WithinMemory:
    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        space = history.space
        leader_ms = history.ranking[0].screening_ms if history.ranking else float("inf")
        savers = [knob for knob in space.knobs if knob.name == space.offer.memory_knob]
        for trial in history.comparable:
            could_lead = trial.is_accurate and history.screening_ms(trial) < leader_ms
            if could_lead and may_save_enough(trial, space.request):
                smaller = ({**trial.settings, k.name: lead} for k in savers for lead in k.leads)
                untried = (
                    each for each in smaller if each not in history.tried and space.allows(each)
                )
                yield from (history.proposal(settings, OPENING) for settings in untried)
