"""Which release of tacticopt last searched for an engine, to tell when a newer one has more to try.

The record says so, unless a note in the key's folder corrects it: a replay of old settings is no
search, and a search that finds nothing better leaves the old record.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

from tacticopt.core import version
from tacticopt.core.errors import CorruptEntryError
from tacticopt.core.records.record import Record
from tacticopt.core.text import counted
from tacticopt.rewrites import registry
from tacticopt.store.documents import read_document, write_document
from tacticopt.store.entry import Entry

_NOTE_FILE = "searched.json"


@dataclass(frozen=True)
class Searched:
    version: str
    # The graph rewrites that the release looked for.
    rewrites: tuple[str, ...]
    is_exhausted: bool
    generation: str = ""

    @classmethod
    def by(cls, record: Record) -> "Searched":
        release, stopped_by = (
            str(record.environment.get("tacticopt") or ""),
            record.effort.stopped_by,
        )
        return cls(release, tuple(record.model.rewrites), stopped_by == "exhausted")

    @classmethod
    def of(cls, entry: Entry) -> "Searched":
        with suppress(CorruptEntryError):
            note = read_document(entry.folder.parent / _NOTE_FILE, cls)
            if note.generation == entry.folder.name:
                return note
        return cls.by(entry.record)

    def note_for(self, entry: Entry) -> None:
        if replace(Searched.of(entry), generation="") != replace(self, generation=""):
            note = replace(self, generation=entry.folder.name)
            write_document(entry.folder.parent / _NOTE_FILE, note)

    def notice(self) -> str | None:
        unknown = [spec for spec in registry.REWRITES if spec.knob not in self.rewrites]
        is_other = self.version not in ("", version.__version__)
        if not (is_other or unknown):
            return None
        earlier = f"tacticopt {self.version}" if is_other else "an earlier tacticopt"
        more = f", which has {counted(len(unknown), 'more graph rewrite')}" if unknown else ""
        return (
            f"This engine was found by {earlier}, and this is {version.__version__}{more}. "
            "After an upgrade, `rebuild --improve` gives new rewrites and stages their turn, "
            "and so does `search --force`."
        )
