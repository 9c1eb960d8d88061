"""The input of a report: an entry or a nightly run, and a name's version history."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from tacticopt.store.entry import Entry
from tacticopt.store.names import NameVersion


@dataclass(frozen=True)
class Instruction:
    """A command or code snippet under a heading."""

    title: str
    code: str
    remark: str = ""


@dataclass(frozen=True)
class ReportSubject:
    title: str
    entry: Entry
    instructions: tuple[Instruction, ...] = ()
    # Each name's version history on the entry's target.
    versions: dict[str, tuple[NameVersion, ...]] = field(default_factory=dict)
    # Each graph rewrite's description, by its knob.
    rewrites: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class NightRow:
    """One model on one target."""

    name: str
    target: str
    status: str
    latency: str
    explanation: str
    subject: ReportSubject | None
    # Why there is no subject.
    absence: str = ""


@dataclass(frozen=True)
class NightSubject:
    headline: str
    started: str
    duration: str
    manifest: str
    dry_run: bool
    rows: tuple[NightRow, ...]


@dataclass(frozen=True)
class Move:
    """One change of the engine that a name points to."""

    when: datetime
    ms: float
    # The relative change in latency from the previous engine.
    change: float | None
    cause: str
    is_this_entry: bool


def moves_of(versions: Sequence[NameVersion], folder: Path) -> list[Move]:
    return [
        Move(
            datetime.fromisoformat(version.since),
            version.latency_ms,
            version.latency_ms / last.latency_ms - 1 if last else None,
            _cause(last, version),
            (version.key, version.generation) == (folder.parent.name, folder.name),
        )
        for last, version in zip((None, *versions), versions, strict=False)
    ]


def _cause(last: NameVersion | None, version: NameVersion) -> str:
    if last is None:
        return "the first engine"
    if version.model_sha256 != last.model_sha256:
        return "a changed model"
    if version.fingerprint == last.fingerprint:
        return "the same engine, stored again"
    return "other options" if version.key != last.key else "a new engine for the same model"
