"""A rebuild's first try: the earlier winner, refitted or built again on its timing cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tacticopt.core.records.origins import REFIT, REPLAY
from tacticopt.core.records.record import Trial
from tacticopt.tuning.strategy.proposal import Proposal
from tacticopt.tuning.strategy.space import Space
from tacticopt.tuning.strategy.warm_start import WarmStart


@dataclass(frozen=True)
class Replay:
    """Goes before all other stages, has its rounds to itself, and may end the search."""

    space: Space
    warm_start: WarmStart

    def next_round(self, trials: Sequence[Trial], has_engine: bool) -> list[Proposal] | None:
        """An empty round once the earlier winner has passed, and None if a search is needed."""
        origins = {trial.origin for trial in trials}
        if not (self.warm_start.replays and origins <= {REFIT, REPLAY}):
            return None
        if has_engine:
            return []
        if self.warm_start.refittable and REFIT not in origins:
            refit = self._earlier_winner(REFIT, "nothing: the earlier winner is refitted")
            return [replace(refit, refits=self.warm_start.refittable)]
        if REPLAY not in origins:
            replay = self._earlier_winner(REPLAY, "the earlier winner again")
            return [replace(replay, cache=self.warm_start.cache)]
        return None

    def _earlier_winner(self, origin: str, purpose: str) -> Proposal:
        proposal = self.warm_start.proposal(self.space, origin, keeps_tactics=True)
        return replace(proposal, purpose=purpose)
