"""A name's engines over time."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from tacticopt.store.names import Reign


@dataclass(frozen=True)
class Move:
    """The name's move to an engine."""

    when: datetime
    ms: float
    # Against the engine before, as a share of its latency.
    change: float | None
    cause: str
    is_this_entry: bool


def moves_of(reigns: Sequence[Reign], folder: Path) -> list[Move]:
    return [
        Move(
            datetime.fromisoformat(reign.since),
            reign.latency_ms,
            reign.latency_ms / last.latency_ms - 1 if last else None,
            _cause(last, reign),
            (reign.key, reign.generation) == (folder.parent.name, folder.name),
        )
        for last, reign in zip((None, *reigns), reigns, strict=False)
    ]


def _cause(last: Reign | None, reign: Reign) -> str:
    if last is None:
        return "the first engine"
    if reign.model_sha256 != last.model_sha256:
        return "a changed model"
    if reign.fingerprint == last.fingerprint:
        return "the same engine, filed anew"
    return "other options" if reign.key != last.key else "a new engine for the same model"
