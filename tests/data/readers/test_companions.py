"""Labels and settings that are saved with the inputs, or beside them."""

import json

import numpy as np
import pytest

from tacticopt import InputError
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.data.readers.registry import open_dataset
from tacticopt.data.reading import Reading

SPECS = [TensorSpec("x", "float32", (4, 3))]
STACK = np.random.default_rng(0).random((8, 3), np.float32)
CLASSES = np.arange(8) % 2


def fingerprint(source, labels=None, specs=SPECS):
    return open_dataset(source, specs, Reading(labels=labels)).fitted({}).fingerprint()


@pytest.mark.parametrize("name", ["labels.npy", "y_val.npy", "y_val.json"])
def test_the_label_file_may_lie_among_the_inputs(tmp_path, name):
    np.save(tmp_path / "x_val.npy", STACK)
    if name.endswith(".npy"):
        np.save(tmp_path / name, CLASSES)
    else:
        (tmp_path / name).write_text(json.dumps(CLASSES.tolist()))
    assert fingerprint(tmp_path, tmp_path / name) == fingerprint({"x": STACK}, CLASSES)
    assert open_dataset(tmp_path, SPECS, Reading(labels=tmp_path / name)).notices == []


def test_labels_that_were_not_given_are_left_out_and_offered(tmp_path):
    np.save(tmp_path / "images.npy", STACK)
    np.save(tmp_path / "labels.npy", CLASSES)
    assert fingerprint(tmp_path) == fingerprint({"x": STACK})
    (notice,) = open_dataset(tmp_path, SPECS).notices
    assert "labels.npy, give it as --labels" in notice


@pytest.mark.parametrize("key", ["labels", "target"])
def test_a_saved_set_may_hold_its_labels(tmp_path, key):
    for first in (0, 4):
        rows = slice(first, first + 4)
        np.savez(tmp_path / f"{first}.npz", x=STACK[rows], **{key: CLASSES[rows]})
    assert fingerprint(tmp_path) == fingerprint({"x": STACK}, CLASSES)
    assert fingerprint(tmp_path, 1 - CLASSES) == fingerprint({"x": STACK}, 1 - CLASSES)


def test_an_input_that_is_named_like_labels_stays_an_input(tmp_path):
    specs = [*SPECS, TensorSpec("target", "int64", (4,))]
    arrays = {"x": STACK, "target": CLASSES}
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    assert fingerprint(tmp_path, specs=specs) == fingerprint(arrays, specs=specs)
    np.savez(both := tmp_path / "both.npz", **arrays)
    assert not any(batch.labels for batch in open_dataset(both, specs).fitted({}))


@pytest.mark.parametrize("labelled", ["a.npz", "b.npz"])
def test_sets_of_which_only_some_have_labels_are_refused(tmp_path, labelled):
    for name in ("a.npz", "b.npz"):
        np.savez(tmp_path / name, x=STACK, **({"labels": CLASSES} if name == labelled else {}))
    with pytest.raises(InputError, match="Only some"):
        fingerprint(tmp_path)


def test_too_few_saved_labels_are_refused_with_their_file(tmp_path):
    np.savez(tmp_path / "a.npz", x=STACK, labels=CLASSES[:5])
    with pytest.raises(InputError, match=r"a\.npz: it has 5 labels for 8 samples"):
        fingerprint(tmp_path)


@pytest.mark.parametrize("settings", ['{"mean": [0.5]}', '["cat", "dog"]', "3"])
@pytest.mark.parametrize("place", ["day/a.npz", "day/a.json", "a.json"])
def test_json_that_names_no_input_is_left_out(tmp_path, settings, place):
    (tmp_path / "day").mkdir()
    if place.endswith(".npz"):
        np.savez(tmp_path / place, x=STACK)
    else:
        (tmp_path / place).write_text(json.dumps({"x": STACK.tolist()}))
    (tmp_path / "meta.json").write_text(settings)
    assert fingerprint(tmp_path) == fingerprint({"x": STACK})
    assert "meta.json" in open_dataset(tmp_path, SPECS).notices[0]


@pytest.mark.parametrize(
    ("text", "cause"), [('{"y": [1]}', "no input 'y'"), ('[{"x": [[0.5', "not whole JSON")]
)
def test_json_that_was_meant_as_inputs_still_says_what_is_wrong(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        fingerprint(tmp_path)
