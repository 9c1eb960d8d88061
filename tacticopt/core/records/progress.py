"""Progress reporting for a search."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tacticopt.core.records.knobs import Settings
from tacticopt.core.records.record import Trial

LOG = logging.getLogger("tacticopt")
# Takes a build's phase and its seconds so far. A worker's passes them on to its parent's.
BUILD_WATCHER: ContextVar[Callable[[str, float], None]] = ContextVar(
    "build watcher", default=lambda phase, seconds: None
)


class Progress:
    """Writes to the `tacticopt` logger. Override the methods to show progress another way."""

    def notice(self, message: str) -> None:
        """Warn that the search assumed something or left something out."""
        LOG.warning("%s", message)

    def stage(self, message: str, spent_s: float = 0.0, budget_s: float | None = None) -> None:
        """Announce the search's next step."""
        LOG.info("%s", message)

    def advance(self, step: str, done: int, total: int | None) -> None:
        """Report how many input sets a long step has been through, such as judging a candidate."""

    def searching(self, defaults: Settings) -> None:
        """Announce that the trials begin, with each knob's default."""

    def building(self, phase: str, seconds: float) -> None:
        """Report a running build several times a second. The phase is empty if it is not known."""

    def forecast(self, message: str) -> None:
        """Say how long the search will take, once a build has shown it."""
        LOG.info("%s", message)

    def trial(self, trial: Trial) -> None:
        LOG.info("Trial %d %s: %s", trial.number, trial.status, trial.settings)


@contextmanager
def watching_builds(progress: Progress) -> Iterator[None]:
    token = BUILD_WATCHER.set(progress.building)
    try:
        yield
    finally:
        BUILD_WATCHER.reset(token)
