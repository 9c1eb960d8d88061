"""The input of a report: an entry or a nightly run, with the data that higher packages supply."""

from dataclasses import dataclass, field

from tacticopt.store.entry import Entry
from tacticopt.store.names import NameVersion


@dataclass(frozen=True)
class Instruction:
    """A command or code snippet under a heading."""

    title: str
    code: str
    remark: str = ""


@dataclass(frozen=True)
class Subject:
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
    subject: Subject | None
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
