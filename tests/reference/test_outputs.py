import errno

import numpy as np
import pytest

from tacticopt import InputError
from tacticopt.core.arrays.saved_sets import save_sets
from tacticopt.reference.outputs import check_reference, write_reference


def test_a_reference_with_nothing_to_judge_is_refused():
    nan = np.full(3, np.nan)
    assert "'a'" in check_reference([{"a": nan, "b": np.ones(3)}])[0]
    with pytest.raises(InputError, match="--inputs"):
        check_reference([{"a": nan}])


def test_outputs_that_cannot_be_written_are_the_disks_fault_and_not_the_models(model, tmp_path):
    save_sets(tmp_path / "inputs.npz", [{"x": np.ones((4, 16), "f")}])
    with pytest.raises(OSError, match="missing") as raised:
        write_reference(model("plain"), tmp_path / "inputs.npz", tmp_path / "missing/out.npz", True)
    assert raised.value.errno == errno.ENOENT
