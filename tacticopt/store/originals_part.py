"""What an export of entries must leave alone: their models, plugins and own files."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from tacticopt.core.errors import InputError
from tacticopt.core.files import existing_file
from tacticopt.core.records.tensors import is_file_of
from tacticopt.store.entry import Entry
from tacticopt.store.models import model_places
from tacticopt.store.originals import Originals, files_of


def originals_of(entries: Sequence[Entry], given_models: Iterable[Path] = ()) -> Originals:
    paths, given = list[Path](), list(given_models)
    for entry in entries:
        record = entry.record
        for place in (*model_places(entry), *given):
            paths += files_of(record.model, place)
        paths += (*map(Path, record.plugins), *entry.folder.iterdir())
    return Originals(paths, [entry.record.model for entry in entries])


def find_model(entry: Entry, given: str | None, reference: str) -> Path:
    """The entry's model: at `given`, or else at the entry's reference or where it was tuned."""
    record = entry.record
    places = [existing_file(given, "model")] if given else [Path(reference), *model_places(entry)]
    for path in places:
        if all(f.is_file() for f in files_of(record.model, path)) and is_file_of(
            record.model, path
        ):
            return path.absolute()
    if given:
        raise InputError(
            f"{given} is not the model that this entry was tuned from.",
            f"Give that {record.model.file_name}, with its weights, as --model.",
        )
    raise InputError(
        f"The graph is made from {record.model_path}, which has moved or changed.",
        "Give it with --model.",
    )
