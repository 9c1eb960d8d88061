"""Datasets from a Python caller's own arrays: one dict of them, or a list of dicts."""

from collections.abc import Mapping, Sequence

from tacticopt.core.arrays.checks import conform
from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.data.dataset import ArrayDataset, Batch, Inputs
from tacticopt.data.own_labels import label_key
from tacticopt.data.reading_part import Reading


def read_arrays(source: object, specs: Sequence[TensorSpec], reading: Reading) -> Inputs | None:
    sets = [source] if isinstance(source, Mapping) else source
    if isinstance(sets, str) or not isinstance(sets, Sequence):
        return None
    if not sets:
        raise InputError("The list of input sets is empty.", "Give at least one, or None.")
    if not all(isinstance(arrays, Mapping) and not label_key(arrays, specs) for arrays in sets):
        return None
    batches = [Batch(conform(arrays, specs)) for arrays in sets]
    return ArrayDataset(lambda: batches, specs)
