"""Plans for a device whose true behaviour is known."""

from dataclasses import replace

import numpy as np
import pytest

from tacticopt.core.records.request import Served
from tacticopt.core.records.serving import Goal, ServerConfig
from tacticopt.serving.load_generator import FEWEST_REQUESTS, poisson_arrivals
from tacticopt.serving.planner import Planner
from tacticopt.serving.testbed import Choices, batch_sizes
from tests.fakes.queueing import QueueingTestbed
from tests.searching import Recorder

BUDGET_S = 6.0


def plan_for(goal, testbed=None, largest=16, contexts=3):
    testbed = testbed or QueueingTestbed()
    choices = Choices(batch_sizes(largest, ()), contexts)
    return Planner(testbed, choices, goal, BUDGET_S, Recorder(), lambda: testbed.now).plan()


def true_p99_ms(config, rate, seed=0, lengths=None):
    testbed = QueueingTestbed(seed=seed, lengths=lengths)
    testbed.warm(config.contexts, range(1, config.max_batch + 1))
    arrivals = poisson_arrivals(rate, 10_000, np.random.default_rng(seed))
    return 1000 * np.quantile(testbed.serve(config, arrivals).latencies, 0.99)


@pytest.fixture(scope="module")
def fastest():
    return plan_for(Goal(p99_ms=5)).plan


def test_the_rate_holds_in_fresh_runs_and_a_fifth_more_holds_with_no_configuration(fastest):
    assert all(true_p99_ms(fastest.config, fastest.rate_per_s, seed) <= 5 for seed in range(10))
    for config in (ServerConfig(16, contexts, delay) for contexts in (1, 2, 3) for delay in (0, 1)):
        assert true_p99_ms(config, 1.2 * fastest.rate_per_s) > 5
    assert (fastest.max_batch, fastest.gpus) == (16, 1)
    assert fastest.contexts > 1


def test_the_figures_are_those_of_a_last_run_within_the_budget(fastest):
    *trials, last = fastest.runs
    assert (last.config, last.rate_per_s, last.p99_ms) == (
        fastest.config,
        fastest.rate_per_s,
        fastest.p99_ms,
    )
    assert last.passed
    assert last.requests > max(run.requests for run in trials) >= FEWEST_REQUESTS
    assert len({run.config for run in trials}) > 1
    assert fastest.seconds < BUDGET_S


def test_a_plan_for_a_mix_holds_for_it_and_one_for_its_commonest_length_does_not(fastest):
    lengths = {1: 0.7, 4: 0.2, 16: 0.1}
    plan = plan_for(Goal(p99_ms=5), QueueingTestbed(lengths=lengths)).plan
    fresh = [true_p99_ms(plan.config, plan.rate_per_s, seed, lengths) for seed in range(5)]
    assert max(fresh) <= 5 < true_p99_ms(plan.config, 1.25 * plan.rate_per_s, 0, lengths)
    assert plan.p99_ms == pytest.approx(np.mean(fresh), rel=0.15)
    assert true_p99_ms(fastest.config, fastest.rate_per_s, 0, lengths) > 50
    assert max(each.mean_batch for each in plan.service_times) < 2.3


@pytest.mark.parametrize(("share", "is_met"), [(0.05, False), (0.001, True)])
def test_a_slow_shape_rules_a_limit_out_only_if_it_is_within_the_p99(share, is_met):
    testbed = QueueingTestbed(lengths={1: 1 - share, 100: share})
    planned = plan_for(Goal(5, rate_per_s=10), testbed, largest=1, contexts=1)
    assert (planned.plan is not None) == is_met
    assert planned.best_p99_ms == pytest.approx(0.585 if is_met else 6.6, rel=0.1)


def test_real_runs_overrule_the_simulation():
    testbed = QueueingTestbed()
    testbed.slowdown = 1.6
    plan = plan_for(Goal(p99_ms=20), testbed, largest=1, contexts=1).plan
    assert not plan.runs[0].passed
    assert 0.7 < plan.rate_per_s * 1.6 * 0.56e-3 < 1


def test_a_stall_extends_a_short_confirmation_and_costs_no_device():
    testbed = QueueingTestbed()
    testbed.stalls = 1
    plan = plan_for(Goal(5, rate_per_s=10), testbed, largest=1, contexts=1).plan
    assert (plan.gpus, [run.requests for run in plan.runs]) == (1, [5 * FEWEST_REQUESTS])


def test_a_plan_far_below_its_promise_says_so():
    testbed = QueueingTestbed()
    testbed.slowdown = 8
    assert "plan again" in plan_for(Goal(20), testbed, largest=1, contexts=1).plan.notices[0]


def test_a_light_load_gets_the_plainest_server():
    plan = plan_for(Goal(rate_per_s=2), largest=4).plan
    assert (plan.contexts, plan.queue_delay_ms, plan.gpus, plan.rate_per_s) == (1, 0, 1, 2)
    assert plan.p99_ms < 0.7


@pytest.mark.parametrize(("limit", "gpus"), [(None, 4), (5.0, 5)])
def test_a_rate_beyond_one_device_is_shared_among_the_fewest(limit, gpus):
    plan = plan_for(Goal(limit, rate_per_s=5800), largest=1, contexts=1).plan
    assert (plan.gpus, plan.rate_per_s) == (gpus, 5800 / gpus)
    assert limit is None or true_p99_ms(plan.config, 5800 / (gpus - 1)) > limit >= plan.p99_ms


@pytest.mark.parametrize("rate", [None, 100])
@pytest.mark.parametrize("limit", [0.1, 0.57])
def test_a_limit_that_nothing_meets_gives_the_best_p99(limit, rate):
    planned = plan_for(Goal(limit, rate), largest=2, contexts=1)
    assert planned.plan is None
    assert planned.best_p99_ms == pytest.approx(0.585, rel=0.03)


def test_the_memory_limit_bounds_contexts_and_batches():
    plan = plan_for(Goal(p99_ms=5, max_memory=155 << 20)).plan
    assert (plan.contexts, plan.max_batch, plan.memory_bytes) == (1, 4, 154 << 20)


def test_a_context_that_does_not_fit_ends_the_sweep_and_not_the_plan():
    plan = plan_for(Goal(p99_ms=5), QueueingTestbed(fits=1), largest=2).plan
    assert plan.contexts == 1
    assert "OUT_OF_MEMORY" in plan.notices[0]


@pytest.mark.parametrize(
    "fault",
    [
        {"contexts": "2 } x {"},
        {"max_batch": 0},
        {"runs": ()},
        {"mix": (Served({"other": (1,)}, 1.0),)},
    ],
)
def test_impossible_settings_are_no_plan(fastest, fault):
    with pytest.raises(ValueError, match="impossible"):
        replace(fastest, **fault)
