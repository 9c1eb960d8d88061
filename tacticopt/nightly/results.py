"""The results of a nightly run. docs/nightly.md describes their JSON."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tacticopt.core.request import Target
from tacticopt.core.timing import Estimate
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
