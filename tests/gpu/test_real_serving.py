"""Several contexts and a serving plan on a real GPU."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import tacticopt as library
from tacticopt.backends.choice import BackendChoice
from tacticopt.backends.matching import stored_plan

pytestmark = pytest.mark.gpu


@pytest.fixture
def found(model, tmp_path, sources):
    options = {"dims": {"batch": (1, 4, 16)}, "trials": 1, "tactic_sources": sources}
    knobs = {"cuda_graph": [True]}
    return library.search(model("open_batch"), store=tmp_path, knobs=knobs, **options)


def batches(count):
    random = np.random.default_rng(0)
    return [{"x": random.normal(size=(1 + n % 16, 16)).astype("f")} for n in range(count)]


def test_four_contexts_give_each_of_many_threads_what_one_context_gives(found):
    calls = batches(16)
    with library.load(found.entry) as one, library.load(found.entry, contexts=4) as four:
        expected = [one(inputs)["y"] for inputs in calls]

        def keep_calling(index):
            for _ in range(500):
                np.testing.assert_allclose(four(calls[index])["y"], expected[index], atol=1e-3)

        with ThreadPoolExecutor(len(calls)) as threads:
            list(threads.map(keep_calling, range(len(calls))))


def test_the_graphs_that_a_context_keeps_in_tritons_place_stay_right(found):
    runtime, calls = BackendChoice(found.backend).runtime(), batches(64)[::-1]
    plan = stored_plan(found.entry, found.record)
    with closing(runtime.open(plan)) as plain, closing(runtime.open(plan)) as keeping:
        keeping.run_as_triton(is_batched=True)
        for inputs in calls:
            np.testing.assert_allclose(keeping.run(inputs)["y"], plain.run(inputs)["y"], atol=1e-3)


@pytest.mark.measures
def test_a_plan_batches_and_is_confirmed(found, tacticopt):
    plan = tacticopt("plan", found.entry, "--p99", "200ms", "--budget", "10s", "--json").json
    assert plan["max_batch"] > 1
    assert plan["runs"][-1]["passed"]
