"""Engines with one fault, built again with its remedy.

One over `--max-memory` gets a smaller workspace, and one whose answers wander gets the setting
that rules out a race.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tacticopt.core.records.record import OPENING, wanders
from tacticopt.tuning.strategy.analysis import Analysis
from tacticopt.tuning.strategy.proposal import History, Proposal
from tacticopt.tuning.strategy.space import may_save_enough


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


@dataclass(frozen=True)
class Steadying:
    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        leader_ms = history.ranking[0].screening_ms if history.ranking else float("inf")
        for trial in history.trials:
            if wanders(trial.accuracy) and history.screening_ms(trial) < leader_ms:
                twin = history.steadied(trial)
                is_new = not any(map(twin.repeats, history.trials))
                if is_new and history.space.allows(twin.settings):
                    yield twin
