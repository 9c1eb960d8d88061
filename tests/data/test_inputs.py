import numpy as np
import pytest

from tacticopt import InputError
from tacticopt.core.records.tensors import ShapeRange, TensorSpec
from tacticopt.data.readers.registry import open_dataset
from tacticopt.data.synthetic import make_inputs
from tacticopt.model.reading import read_model
from tests.data.reading import read_inputs

ONE = [TensorSpec("x", "float32", (2, 3))]
TWO = [*ONE, TensorSpec("ids", "int64", (2,))]
X = np.arange(6.0).reshape(2, 3)


def test_made_up_ids_fill_their_table_and_masks_keep_something(model):
    specs = read_model(model("token_ids")).inputs
    sets = make_inputs(specs, {spec.name: ShapeRange(*[(8, 64)] * 3) for spec in specs})
    for arrays in sets:
        assert set(np.unique(arrays["input_ids"])) == set(range(50))
        assert set(np.unique(arrays["token_type_ids"])) == {0, 1}
        assert arrays["attention_mask"].any(axis=1).all()
    assert [int(arrays["attention_mask"][0].sum()) for arrays in sets] == [64, 48, 32]


def test_a_made_up_switch_takes_both_ways_and_pixels_span_their_range(model):
    sets = make_inputs(read_model(model("if_branches")).inputs, {})
    assert {bool(arrays["flag"]) for arrays in sets} == {True, False}
    image = make_inputs(read_model(model("uint8_image")).inputs, {})[0]["image"]
    assert (image.dtype, image.min() < 5, image.max() > 250) == (np.uint8, True, True)


def test_every_way_of_saving_gives_the_same_set(tmp_path):
    np.save(tmp_path / "a.npy", X)
    np.savez(tmp_path / "b.npz", x=X.astype("f"))
    np.savez_compressed(tmp_path / "c.npz", X)
    sets = read_inputs(tmp_path, ONE) + read_inputs({"x": X}, ONE)
    assert len(sets) == 4
    assert len({open_dataset(arrays, ONE).fingerprint() for arrays in sets}) == 1


def test_a_folder_with_a_file_for_each_input_is_one_set(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "ids.npy", np.array([1, 2], "i4"))
    (arrays,) = read_inputs(tmp_path, TWO)
    assert [array.dtype.name for array in arrays.values()] == ["float32", "int64"]


def test_a_stack_is_cut_into_batches():
    stack = np.arange(15.0).reshape(5, 3)
    batches = open_dataset({"x": stack}, ONE).fitted({})
    np.testing.assert_equal(
        [batch.inputs["x"] for batch in batches], [stack[:2], stack[2:4], stack[3:]]
    )


@pytest.mark.parametrize(
    ("save", "words"),
    [
        (lambda path: np.savez(path, x=X, idz=[1, 2]), "Did you mean 'ids'"),
        (lambda path: np.savez(path, x=X), "'ids' is missing"),
        (lambda path: np.savez(path, X), "nameless"),
        (lambda path: np.savez(path, x=X.T, ids=[1, 2]), "3x2, but the engine takes 2x3"),
        (lambda path: np.savez(path, x=np.array([{}]), ids=[1, 2]), "pickles are never read"),
        (lambda path: path.write_bytes(b""), "not a whole"),
        (lambda path: None, "does not exist"),
    ],
)
def test_bad_files_are_refused_with_their_cause(tmp_path, save, words):
    save(tmp_path / "set.npz")
    with pytest.raises(InputError, match=words):
        list(open_dataset(tmp_path / "set.npz", TWO).fitted({}))
