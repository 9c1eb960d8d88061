"""A finding: one sentence with its evidence, and the next thing to try."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    kind: str
    evidence: str
    advice: str
    # Seconds into the run at which it began, where that is known.
    start_s: float | None = None
