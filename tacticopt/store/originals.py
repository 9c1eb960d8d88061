"""What an export of entries must leave alone: their models, plugins and own files."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from tacticopt.core.originals import Originals, files_of
from tacticopt.store.entry import Entry
from tacticopt.store.models import model_places


def originals_of(entries: Sequence[Entry], given_models: Iterable[Path] = ()) -> Originals:
    paths, given = list[Path](), list(given_models)
    for entry in entries:
        record = entry.record
        for place in (*model_places(entry), *given):
            paths += files_of(record.model, place)
        paths += (*map(Path, record.plugins), *entry.folder.iterdir())
    return Originals(paths, [entry.record.model for entry in entries])
