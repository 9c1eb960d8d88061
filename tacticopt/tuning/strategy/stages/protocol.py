"""The `Stage` protocol."""

from collections.abc import Iterator
from typing import Protocol

from tacticopt.tuning.strategy.analysis_part import Analysis
from tacticopt.tuning.strategy.proposal import History, Proposal


class Stage(Protocol):
    """Keeps no state, so that a resumed search goes on just where it was."""

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        """Candidates that have no trial yet, the likeliest first. The supply must run out."""
