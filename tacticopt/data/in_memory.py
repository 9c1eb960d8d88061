"""Datasets from a Python caller's own arrays: one dict of them, or a list of dicts."""

from collections.abc import Mapping, Sequence

from tacticopt.core.arrays import conform
from tacticopt.core.errors import InputError
from tacticopt.core.tensors import TensorSpec
from tacticopt.data.dataset import ArrayDataset, Batch, Inputs
from tacticopt.data.iterables import LABEL_KEYS
from tacticopt.data.reading import Reading


def read_arrays(source: object, specs: Sequence[TensorSpec], reading: Reading) -> Inputs | None:
    sets = [source] if isinstance(source, Mapping) else source
    if isinstance(sets, str) or not isinstance(sets, Sequence):
        return None
    if not sets:
        raise InputError("The list of input sets is empty.", "Give at least one, or None.")
    label_keys = set(LABEL_KEYS).difference(spec.name for spec in specs)
    if not all(isinstance(arrays, Mapping) and label_keys.isdisjoint(arrays) for arrays in sets):
        return None
    batches = [Batch(conform(arrays, specs)) for arrays in sets]
    return ArrayDataset(lambda: batches, specs)
