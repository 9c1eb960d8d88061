"""The input sets and reference outputs on which an entry of the zoo was searched."""

from pathlib import Path

from tacticopt.core.arrays.saved_sets import SavedSets
from tacticopt.data.readers.registry import open_dataset
from tacticopt.data.reading import Reading
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.store.entry import Entry
from tacticopt.store.store import Slot


def input_sets(entry: Entry, inputs: Path, scratch: Path) -> ValidationSets:
    """Read again, and split as the search did, since an entry keeps only a few."""
    specs, request = entry.record.model.inputs, entry.record.request
    dataset = open_dataset(inputs, specs, Reading(preprocess=request.preprocess))
    return ValidationSets(scratch / "all.npz", dataset.fitted(request.shapes), specs, request)


def reference_outputs(entry: Entry) -> SavedSets:
    (path,) = Slot(entry.folder.parent).references.iterdir()
    return SavedSets(path)
