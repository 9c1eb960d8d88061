"""Progress reporting for a search."""

import logging

from tacticopt.core.record import Trial

_log = logging.getLogger("tacticopt")


class Progress:
    """Writes to the `tacticopt` logger. Override the methods to show progress another way."""

    def notice(self, message: str) -> None:
        """Warn that the search assumed something or left something out."""
        _log.warning("%s", message)

    def stage(self, message: str, spent_s: float = 0.0, budget_s: float | None = None) -> None:
        """Announce the search's next step."""
        _log.info("%s", message)

    def advance(self, step: str, done: int, total: int | None) -> None:
        """Report how many input sets a long step has been through, such as judging a candidate."""

    def trial(self, trial: Trial) -> None:
        _log.info("Trial %d %s: %s", trial.number, trial.status, trial.settings)
