"""What an entry allows a plan: its testbed, and the advice on its shapes."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from tacticopt.core.records.serving import Goal, ServerConfig, ServiceTime
from tacticopt.core.records.tensors import ShapeRange
from tacticopt.data.shapes.resolve import ShapeOptions
from tacticopt.serving.job import EntryPlanning, advise
from tacticopt.serving.testbed import DeviceTestbed
from tests.conftest import remade
from tests.serving.plans import made_up_plan
from tests.store.targets import TARGET

GROWING = (ServiceTime(2, 4, 1.0), ServiceTime(2, 8, 1.2))
FLAT = (ServiceTime(2, 4, 1.0), ServiceTime(2, 8, 2.0))


def with_batches(record, *batches):
    shapes = {"x": ShapeRange(*((batch, 16) for batch in batches))}
    return remade(record, target=TARGET, request=replace(record.request, shapes=shapes))


def test_every_batch_size_runs_its_own_graph_on_shared_weights(runtime, built):
    _, plan = built("open_batch", ["batch=1:4:8"])
    with ExitStack() as opened:
        testbed = DeviceTestbed(runtime, plan, [({"x": np.ones((4, 16), "f")}, 1.0)], True, opened)
        testbed.warm(2, range(1, 9))
        before = runtime.driver.graph_launches
        for size in (8, 3, 5):
            testbed.serve(ServerConfig(size), [0.0] * (size + 1))
        assert runtime.driver.graph_launches - before == 6
    assert testbed.request["x"].shape == (1, 16)
    weights, activations = plan.engine.stat().st_size, 1 << 20
    assert testbed.footprint.of(ServerConfig(8, 2)) == weights + 2 * (activations + 8 * 128)


def test_every_shape_of_a_mix_has_its_graphs_and_the_largest_sets_the_memory(runtime, built):
    _, plan = built("token_ids", shapes=ShapeOptions(dims=["batch=1:4:8", "tokens=2:4:8"]))
    names = ("input_ids", "token_type_ids", "attention_mask")
    short, long = ({name: np.ones((1, length), "i8") for name in names} for length in (2, 8))
    with ExitStack() as opened:
        testbed = DeviceTestbed(runtime, plan, [(short, 0.9), (long, 0.1)], True, opened)
        testbed.warm(1, range(1, 4))
        before = runtime.driver.graph_launches
        testbed.serve(ServerConfig(3), [0.0] * 7, kinds=[0, 0, 0, 0, 1, 1, 0])
        assert runtime.driver.graph_launches - before == 4
        assert (
            testbed.footprint == DeviceTestbed(runtime, plan, [(long, 1)], True, opened).footprint
        )


def test_a_graph_that_triton_would_lose_is_not_planned_on(tuned):
    outcome = replace(tuned.record.outcome, settings={"cuda_graph": True})
    request = replace(with_batches(tuned.record, 2, 4, 8).request, max_memory=1 << 30)
    job = EntryPlanning(tuned.add(target=TARGET, outcome=outcome, request=request), Goal(5), 1).job
    assert (job.plan.settings, job.choices.batch_sizes) == ({"cuda_graph": False}, (1,))
    assert (job.is_batched, job.goal.max_memory) == (False, 1 << 30)


@pytest.mark.parametrize(
    ("batches", "plan", "advised"),
    [
        ((1, 1, 1), {"max_batch": 1}, (1, 8, 32)),
        ((8, 8, 8), {"max_batch": 1}, (1, 8, 8)),
        ((1, 4, 8), {"max_batch": 8, "service_times": GROWING}, (1, 16, 32)),
        ((1, 4, 8), {"max_batch": 8, "service_times": FLAT}, None),
        ((1, 4, 8), {"max_batch": 8, "service_times": GROWING, "goal": Goal(3)}, None),
        ((1, 32, 32), {}, (1, 3, 32)),
        ((1, 1, 1), {"goal": Goal(rate_per_s=5), "rate_per_s": 5.0}, None),
        ((1, 32, 32), None, (1, 1, 32)),
        ((1, 1, 32), None, None),
    ],
)
def test_other_shapes_are_advised_only_where_they_would_help(tuned, batches, plan, advised):
    record, limit = with_batches(tuned.record, *batches), batches[2] * (batches[0] == 1)
    advice = advise(record, True, limit, None if plan is None else made_up_plan(**plan))
    assert (advice and advice.shapes) == (advised and with_batches(record, *advised).request.shapes)


def test_a_model_with_no_batch_axis_must_be_exported_again(tuned):
    advice = advise(tuned.record, False, 0, made_up_plan())
    assert ("dynamic batch axis" in advice.reason, advice.shapes) == (True, {})
