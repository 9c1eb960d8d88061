"""Many processes on one store."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tacticopt.store.names import Names
from tacticopt.store.store import Store
from tests.faults.conftest import check_whole


@pytest.mark.slow
def test_of_eight_searches_at_once_one_does_each_models_work(tacticopt, model, tmp_path):
    plain, other = model("plain"), model("scalar_input")
    # The same content under another file name is the same key.
    paths = [plain] * 3 + [shutil.copy(plain, tmp_path / "copy.onnx")] * 2 + [other] * 2
    paths.append(model("external_data"))

    def search(number):
        words = ("--backend", "cpu", "--trials", 2, "--name", f"n{number % 7}", "--json")
        return tacticopt("search", paths[number], *words)

    with ThreadPoolExecutor(8) as threads:
        runs = list(threads.map(search, range(8)))
    for alike in (runs[:5], runs[5:7], runs[7:]):
        assert [run.json["status"] for run in alike].count("tuned") == 1
        assert len({run.json["entry"] for run in alike}) == 1
        assert sum(run.stderr.count("passed") for run in alike) == 2
    store = Store(tmp_path / "engines")
    check_whole(store)
    assert [len(slot.generations()) for slot in store.slots()] == [1, 1, 1]
    assert Names(store).all() == [f"n{number}" for number in range(7)]
    # Two models raced for the first name. It went to one, and remembers the other.
    (naming,) = Names(store).namings("n0")
    assert len({reign.key for reign in naming.reigns}) == 2
