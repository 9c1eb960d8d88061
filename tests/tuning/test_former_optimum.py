"""Release 0.1.0 took the optimum from the first input set, and its keys hold that shape."""

import numpy as np
import pytest

from tacticopt.data.shapes import ShapeOptions
from tests.searching import Recorder


@pytest.fixture
def run(search, noisy, model):
    sets = [{"x": np.ones((rows, 16), "f")} for rows in (1, 4, 4, 8)]
    backend, path = noisy(), model("open_batch")

    def once(*dims, **more):
        shapes = ShapeOptions(dims=dims)
        return search(backend, trials=2, path=path, inputs=sets, shapes=shapes, **more)

    return once


def test_a_new_search_is_tuned_at_the_typical_shape(run):
    assert run().record.request.shapes["x"].opt == (4, 16)


def test_an_entry_with_the_first_sets_optimum_still_answers(run):
    stored, progress = run("batch=1:1:8"), Recorder()
    again = run(progress=progress)
    assert (again.status, again.entry) == ("cached", stored.entry)
    assert progress.notices[0].endswith("search with: --dim batch=1:4:8")
    typical = run("batch=1:4:8")
    assert (typical.status, run().entry) == ("tuned", typical.entry)
