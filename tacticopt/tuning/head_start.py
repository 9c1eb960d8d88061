"""What a search may take over from earlier work."""

from dataclasses import dataclass, field
from pathlib import Path

from tacticopt.core.knobs import Settings

# The origins of the trials that come of it.
INHERITED = "inherited"
REPLAY = "replay"
GIVEN_CACHE = "given cache"
# Their tactics were chosen by another build, so they stand for no baseline.
ON_A_CACHE = (REPLAY, GIVEN_CACHE)


@dataclass(frozen=True)
class HeadStart:
    # An earlier winner's, to be tried first.
    settings: Settings = field(default_factory=dict)
    # Build just those, on that winner's timing cache if it has one, and stop if they pass.
    replays: bool = False
    cache: Path | None = None
    # The user's timing cache, on which one candidate is built.
    given: Path | None = None
