"""A name's version history, for the report's History section."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from tacticopt.store.names import NameVersion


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
