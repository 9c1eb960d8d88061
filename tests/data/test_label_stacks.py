"""`--labels` with several labels in each row."""

import numpy as np
import pytest

from tacticopt import InputError
from tacticopt.core.arrays.saved_sets import CLASS
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.data.readers.registry import open_dataset
from tacticopt.data.reading import Reading

MAPS = np.arange(6).repeat(4).reshape(6, 2, 2)


def labels_by_input(labels):
    inputs, specs = {"x": np.arange(6, dtype="f")[:, None]}, [TensorSpec("x", "float32", (2, 1))]
    batches = open_dataset(inputs, specs, Reading(labels=labels)).fitted({})
    pairs = (zip(b.inputs["x"].ravel(), b.labels[CLASS].tolist(), strict=True) for b in batches)
    return {int(x): label for batch in pairs for x, label in batch}


def test_each_sample_gets_its_own_map(tmp_path):
    np.save(tmp_path / "maps.npy", MAPS)
    wanted = dict(enumerate(MAPS.tolist()))
    assert labels_by_input(tmp_path / "maps.npy") == labels_by_input(MAPS) == wanted


def test_classes_may_be_stacked_by_batch():
    assert labels_by_input(np.arange(6).reshape(3, 2)) == {n: n for n in range(6)}


def test_too_few_maps_are_refused():
    with pytest.raises(InputError, match="5x2x2 for 6 samples"):
        labels_by_input(MAPS[:5])
