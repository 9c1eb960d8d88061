"""The times of each distinct layer's forms, which every search for one target shares."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tacticopt.core.errors import CorruptEntryError, MachineError
from tacticopt.core.records.request import Target
from tacticopt.core.serial import digest
from tacticopt.store.documents import read_document, write_document

FORMS_FOLDER = "forms"


@dataclass(frozen=True)
class FormTimes:
    """Of one cut-out. A form that could not be built, or that was wrong, is absent."""

    # For whoever reads the file.
    layer: str
    as_written_ms: float | None
    by_form_ms: dict[str, float]


class FormTimings:
    """A file for each layer, written whole, so that searches need no lock to share them."""

    def __init__(self, store: Path, target: Target) -> None:
        self._folder = store / FORMS_FOLDER / digest(target.canonical())[:16]

    def read(self, key: str) -> FormTimes | None:
        # What is missing or damaged is timed again.
        with suppress(CorruptEntryError, MachineError):
            return read_document(self._folder / f"{key}.json", FormTimes)
        return None

    def write(self, key: str, times: FormTimes) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        write_document(self._folder / f"{key}.json", times)
