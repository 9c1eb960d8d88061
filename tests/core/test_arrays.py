import numpy as np
import pytest

from tacticopt import InputError
from tacticopt.core.arrays.checks import convert
from tacticopt.core.arrays.saved_sets import load_sets, save_sets
from tacticopt.core.text import printable


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (np.array([0.1, np.inf]), "float32"),
        (np.array([7], "i4"), "int64"),
        (np.array([0, 1]), "bool"),
        # A mask from np.ones.
        (np.ones(2), "int64"),
    ],
)
def test_safe_conversions(array, dtype):
    converted = convert("x", array, dtype)
    assert converted.dtype == dtype
    np.testing.assert_allclose(converted, array)


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (np.array([1e6]), "float16"),
        (np.array([-1]), "uint8"),
        (np.array([2]), "bool"),
        (np.array([0.5]), "int64"),
        (np.array([np.nan]), "int64"),
        (np.array([1e30]), "int32"),
        # Pixels that were never scaled.
        (np.array([255], "u1"), "float32"),
        (np.array(["a"]), "float32"),
    ],
)
def test_conversions_that_lose_or_guess_are_refused(array, dtype):
    with pytest.raises(InputError, match="'x'"):
        convert("x", array, dtype)


def test_sets_keep_any_name_and_shape(tmp_path):
    sets = [{"../a:0": np.zeros((0, 3), "f2"), "file": np.array(True)}, {"names": np.arange(12)}]
    save_sets(tmp_path / "sets.npz", sets)
    np.testing.assert_equal(load_sets(tmp_path / "sets.npz"), sets)


def test_a_name_cannot_drive_the_terminal():
    assert printable("é\x1b[2J\r") == "é\\x1b[2J\\r"
