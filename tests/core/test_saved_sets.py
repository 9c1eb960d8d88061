import numpy as np
import pytest

from tacticopt import CorruptEntryError
from tacticopt.core.arrays.saved_sets import SavedSets, save_sets

TABLE = np.arange(24.0).reshape(2, 3, 4)
ARRAYS = {
    "a/b:0": TABLE,
    "fortran": np.asfortranarray(TABLE),
    "strided": TABLE[:, ::2].transpose(1, 0, 2),
    "scalar": np.array(True),
    "empty": np.zeros((0, 3), "i"),
    "no width": np.zeros((3, 0)),
    "names": np.array(["é.png", "b"]),
}


def test_arrays_come_back_as_they_were(tmp_path):
    save_sets(path := tmp_path / "sets.npz", [{}, ARRAYS, {"last": TABLE}])
    (found,) = SavedSets(path)[1:].select([0])
    assert list(found) == list(ARRAYS)
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def test_a_pickle_is_never_read(tmp_path):
    np.savez(path := tmp_path / "sets.npz", np.array([print], object), names='[["x"]]')
    with pytest.raises(CorruptEntryError):
        SavedSets(path)[0]
