"""The results of a nightly run. docs/nightly.md describes their JSON."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tacticopt.core.records.request import Target
from tacticopt.core.records.timing import Estimate
from tacticopt.core.text import counted
from tacticopt.nightly.staleness import Reason
from tacticopt.store.exports import StaleExport

# unchanged: the engine is up to date.
# stale: a dry run found the engine out of date.
# promoted: the name points to the new engine.
# kept: the current engine (the champion) stays, and the run succeeds.
# held: promotion is blocked, and the run fails.
# failed: an error stopped this model's job.
Status = Literal["unchanged", "stale", "promoted", "kept", "held", "failed"]


@dataclass(frozen=True)
class Scores:
    """The champion's score against labels and a new model's, on the same samples."""

    measure: str
    # Shares from 0 to 1. None for a user's metric that returns only an error.
    champion: float | None
    challenger: float | None
    samples: int
    # The champion's score less the challenger's, or that error.
    loss: float
    # The same from the name's best model: the sum of the nights' losses since.
    below_best: float = 0.0

    def __str__(self) -> str:
        samples = counted(self.samples, "sample")
        if self.champion is None or self.challenger is None:
            return f"On {samples}, {self.measure} finds the new model worse by {self.loss:.2g}."
        has_eroded = self.below_best > max(0.0, self.loss)
        erosion = f", {100 * self.below_best:.2f} points below the name's best" * has_eroded
        return (
            f"On {samples}, {self.measure} is {self.champion:.2%} for the champion and "
            f"{self.challenger:.2%} for the new model{erosion}."
        )


@dataclass(frozen=True)
class ModelResult:
    name: str
    model: Path
    target: Target | None
    status: Status
    reason: Reason | None = None
    why: str = ""
    detail: str = ""
    # Whether the name now stands for another engine.
    changed: bool = False
    # The name's entry and its latency, now and before the run.
    entry: Path | None = None
    latency_ms: float | None = None
    previous_entry: Path | None = None
    previous_ms: float | None = None
    # The challenger against the champion, if they raced.
    speedup: Estimate | None = None
    seconds: float = 0.0
    exit_status: int = 0
    # What the serving plan of the name's entry was confirmed at, if it has one.
    rate_per_s: float | None = None
    p99_ms: float | None = None
    stale_exports: tuple[StaleExport, ...] = ()
    # How far a new version of the model answers from the last, as a share.
    output_change: float | None = None
    scores: Scores | None = None
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Night:
    manifest: Path
    store: Path
    started: str
    seconds: float
    dry_run: bool
    changed: bool
    exit_status: int
    models: tuple[ModelResult, ...]
