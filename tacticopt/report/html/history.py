"""A name's engines over time."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from tacticopt.store.names import NameVersion


@dataclass(frozen=True)
class Move:
    """The name's move to an engine."""

    when: datetime
    ms: float
    # Against the engine before, as a share of its latency.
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
        return "the same engine, filed anew"
    return "other options" if version.key != last.key else "a new engine for the same model"
