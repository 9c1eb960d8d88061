"""A name keeps a serving plan from night to night."""

from functools import partial

import pytest

from tacticopt import BackendError
from tacticopt.core.records.serving import Goal
from tacticopt.nightly.results import explanation
from tacticopt.serving import job
from tacticopt.serving.planner import Planner
from tacticopt.store.entry import read_plan
from tacticopt.store.exports import note_export
from tests.fakes.queueing import QueueingTestbed
from tests.serving.plans import planned

GOAL = Goal(p99_ms=2.0, rate_per_s=100.0)


@pytest.fixture
def device(monkeypatch):
    """Sets what the next plans are measured on."""

    monkeypatch.setattr("tacticopt.nightly.replanning.DEFAULT_BUDGET_S", 2.0)

    def use(**traits):
        testbed = QueueingTestbed(**traits)
        testbed.request = {}
        monkeypatch.setattr(job.PlanJob, "testbed", lambda *arguments: testbed)
        monkeypatch.setattr(job, "Planner", partial(Planner, clock=lambda: testbed.now))

    return use


def test_a_promotion_renews_the_plan_or_fails_until_it_can(site, noisy, device):
    site.configure(trials="trials = 1")
    assert site.one(noisy()).rate_per_s is None
    old = planned(site.serving(), goal=GOAL)
    note_export(site.store, site.folder, ["--format", "triton"], [("a", old)], True)
    site.train("a", seed=1)

    device(launch_ms=5)
    result = site.one(noisy())
    assert (result.status, result.changed, result.exit_status) == ("promoted", True, 1)
    assert "Nothing meets a p99 of 2 ms" in result.detail
    assert "is out of date: a now stands for another engine" in explanation(result)
    assert "plan would be renewed" in site.one(noisy(), dry_run=True).detail

    device(fits=0)
    result = site.one(noisy())
    assert (result.status, result.exit_status) == ("unchanged", BackendError.exit_status)

    device()
    result, plan = site.one(noisy()), read_plan(site.serving().folder)
    assert (result.exit_status, result.rate_per_s, result.p99_ms) == (0, 100, plan.p99_ms)
    assert (plan.goal, read_plan(old.folder).rate_per_s) == (GOAL, 5000)

    # An engine that has its plan is not measured again, and a new TensorRT inherits the goal.
    device(fits=0)
    assert site.one(noisy()).exit_status == 0
    device()
    assert site.one(noisy(version="0.1")).rate_per_s == 100
