import numpy as np
import pytest

from tacticopt import InputError
from tacticopt.core.arrays.saved_sets import CLASS
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.data.readers.registry import open_dataset
from tacticopt.data.reading import Reading

SPECS = [TensorSpec("x", "float32", (4, 2))]
ROWS = np.arange(20, dtype="f").reshape(10, 2)
LABELS = np.arange(10) // 5
PARTS = [slice(0, 4), slice(4, 8), slice(8, 10)]


class Tensor:
    """As much of a PyTorch tensor on a GPU as is used."""

    def __init__(self, array):
        self.cpu = lambda: array
        self.detach = lambda: self


class Items:
    """A PyTorch Dataset."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return Tensor(ROWS[index]), int(LABELS[index])


LABELLED = {
    "data loader": lambda: [[Tensor(ROWS[part]), Tensor(LABELS[part])] for part in PARTS],
    "dataset": Items,
    "dicts": lambda: [{"x": ROWS[part], "labels": LABELS[part]} for part in PARTS],
    "one dict": lambda: {"x": ROWS, "label": LABELS},
    "one pair": lambda: (ROWS, LABELS),
    "pairs": lambda: (({"x": ROWS[part]}, LABELS[part]) for part in PARTS),
    "shuffled": lambda: zip(ROWS[::-1], LABELS[::-1], strict=True),
    "function": lambda: Items,
}


def fitted(source, **options):
    return open_dataset(source, SPECS, Reading(**options)).fitted({})


@pytest.mark.parametrize("source", LABELLED.values(), ids=LABELLED)
def test_any_iterable_gives_each_sample_once_with_its_label(source):
    dataset = fitted(source())
    found = [
        (row[0], label)
        for batch in dataset
        for row, label in list(zip(batch.inputs["x"], batch.labels[CLASS], strict=True))[
            batch.repeated :
        ]
    ]
    assert sorted(found) == list(zip(ROWS[:, 0], LABELS, strict=True))
    assert dataset.fingerprint() == fitted(Items()).fingerprint()


def test_a_file_labels_arrays_in_their_order(tmp_path):
    np.save(tmp_path / "labels.npy", LABELS)
    dataset = fitted({"x": ROWS}, labels=tmp_path / "labels.npy")
    assert dataset.fingerprint() == fitted(Items()).fingerprint()


def test_a_short_last_batch_is_filled():
    batches = list(fitted(ROWS[part] for part in PARTS))
    assert {batch.inputs["x"].shape for batch in batches} == {(4, 2)}
    assert sum(4 - batch.repeated for batch in batches) == 10


@pytest.mark.parametrize(
    "text", ["feeds:load_data", "feeds.py", "feeds.py:load_data", "x:load_data"]
)
def test_a_loader_is_named_as_polygraphy_names_it(tmp_path, monkeypatch, capsys, text):
    script = (
        "import numpy\ndef load_data():\n    print('hi')\n    yield {'x': numpy.ones((4, 2))}\n"
    )
    for name in ("feeds.py", "x.py"):
        (tmp_path / name).write_text(script)
    monkeypatch.chdir(tmp_path)
    (batch,) = fitted(text)
    assert batch.inputs["x"].sum() == 8
    assert capsys.readouterr() == ("", "hi\n")


def test_a_loader_is_not_read_if_preprocess_would_be_ignored():
    with pytest.raises(InputError, match="is for a folder of pictures"):
        fitted(failing, preprocess="unit")


def test_a_detectors_targets_are_told_where_they_belong():
    with pytest.raises(InputError) as refusal:
        fitted([(ROWS[:4], [{"boxes": ROWS}] * 4)])
    assert "COCO's JSON" in refusal.value.cure


def failing():
    yield {"x": ROWS[:4]}
    raise OSError("the disk of the data is gone")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (failing, "item 1: OSError"),
        (iter(()), "only once"),
        (iter([{"y": ROWS}]), "Item 0.*no input 'y'"),
        (iter([(ROWS, LABELS, LABELS)]), "3 arrays, but the model takes x"),
        (iter([(ROWS, LABELS[:3])]), "3 labels for 10 samples"),
        (iter([(ROWS, LABELS), ROWS]), "Only some"),
        (iter(["a.jpg"]), "it is text"),
        (lambda size: [], "takes no argument"),
        ("no_such_module:load", "cannot be imported"),
        (7, "neither a path"),
    ],
)
def test_a_fault_of_an_iterable_is_named(source, words):
    with pytest.raises(InputError, match=f"(?s){words}"):
        fitted(source)


def test_batches_that_are_sorted_by_class_are_dealt_out():
    split = fitted([{"x": ROWS[:4] + number} for number in range(12)]).split()
    for part in (split.calibration, split.selection, split.held_out):
        assert {index // 4 for index in part} == {0, 1, 2}
