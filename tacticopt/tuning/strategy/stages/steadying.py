"""An engine whose answers wander, built again with the setting that rules out a race."""

from collections.abc import Iterator
from dataclasses import dataclass

from tacticopt.core.records.record import wanders
from tacticopt.tuning.strategy.analysis_part import Analysis
from tacticopt.tuning.strategy.proposal import History, Proposal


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
