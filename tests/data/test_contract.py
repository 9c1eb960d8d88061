"""What every dataset reader must do. A new reader needs a source in `SOURCES` that it takes."""

import tracemalloc

import numpy as np
import pytest

from tacticopt.core.records.tensors import ShapeRange, TensorSpec
from tacticopt.data.dataset import ArrayDataset, Batch
from tacticopt.data.readers import registry
from tacticopt.data.readers.files import NamedFiles
from tacticopt.data.reading import Reading
from tests import cases
from tests.networks import save

SPECS = [TensorSpec("x", "float32", ("batch", 3))]
RANGES = {"x": ShapeRange((1, 3), (2, 3), (2, 3))}
STACK = np.arange(12, dtype="f").reshape(4, 3)


def saved(folder):
    np.save(folder / "stack.npy", STACK)
    return folder


SOURCES = [
    lambda folder: {"x": STACK},
    lambda folder: [{"x": STACK[:2]}, {"x": STACK[2:]}],
    saved,
    lambda folder: saved(folder) / "stack.npy",
    lambda folder: NamedFiles("x:stack.npy", saved(folder)),
    lambda folder: ({"x": part} for part in (STACK[:2], STACK[2:])),
]
# Pictures and texts have tests of their own.
OF_ARRAYS = [r for r in registry.READERS if r not in (registry.read_pictures, registry.read_texts)]


@pytest.mark.parametrize("reader", OF_ARRAYS, ids=lambda reader: reader.__name__)
def test_a_reader_gives_repeatable_batches_under_one_fingerprint(reader, tmp_path):
    assert reader(object(), SPECS, Reading()) is None
    datasets = [reader(source(tmp_path), SPECS, Reading()) for source in SOURCES]
    datasets = [each.fitted(RANGES) for each in datasets if each is not None]
    assert datasets, "add a source that this reader takes"
    for dataset in datasets * 2:
        assert len(dataset) == 2
        np.testing.assert_equal([batch.inputs["x"] for batch in dataset], [STACK[:2], STACK[2:]])
        assert dataset.fingerprint() == registry.open_dataset(SOURCES[1](None), SPECS).fingerprint()
        assert dataset.fingerprint() != registry.open_dataset({"x": STACK}, SPECS).fingerprint()


def test_labels_are_cut_with_their_samples_and_count_in_the_fingerprint():
    def dataset(labels):
        return ArrayDataset(lambda: [Batch({"x": STACK[:3]}, {"class": labels})], SPECS)

    fitted = dataset(np.array([7, 8, 9])).fitted(RANGES)
    assert [batch.labels["class"].tolist() for batch in fitted] == [[7, 8], [8, 9]]
    assert fitted.fingerprint() != dataset(np.zeros(3, int)).fitted(RANGES).fingerprint()


def test_a_search_holds_no_more_of_a_large_dataset_than_of_a_small_one(
    search, noisy, tmp_path, monkeypatch
):
    # The outputs on which gates are chosen are bounded too, by more than these datasets hold.
    monkeypatch.setattr("tacticopt.accuracy.preview._MOST_BYTES", 4 << 20)
    tensors = [cases.value("x", [256, 1024])], [cases.value("y", [256, 1024])]
    path = save(cases.model([cases.node("Relu", ["x"], "y")], *tensors), tmp_path)
    peaks = {}
    # The first search imports, and from about 20 sets on every bounded buffer is full.
    for count in (2, 20, 60):
        (folder := tmp_path / f"{count}-mib").mkdir()
        for index in range(count):
            np.save(folder / f"{index}.npy", np.full((256, 1024), index + 1, "f"))
        tracemalloc.start()
        try:
            record = search(noisy(), trials=1, path=path, inputs=folder).record
            peaks[count] = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert record.evidence.input_sets == count
    assert peaks[60] < peaks[20] + (4 << 20)
