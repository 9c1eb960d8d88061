"""How a search tells what it is doing."""

import logging

from tacticopt.core.record import Trial

_log = logging.getLogger("tacticopt")


class Progress:
    """Writes to the `tacticopt` logger. Override the methods to show progress another way."""

    def notice(self, message: str) -> None:
        """Something was assumed or left out that the user should know of."""
        _log.warning("%s", message)

    def stage(self, message: str, spent_s: float = 0.0, budget_s: float | None = None) -> None:
        """What the search turns to now."""
        _log.info("%s", message)

    def trial(self, trial: Trial) -> None:
        _log.info("Trial %d %s: %s", trial.number, trial.status, trial.settings)
