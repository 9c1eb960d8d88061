"""Renews a name's serving plan once the name stands for an engine that has none."""

from dataclasses import replace

from tacticopt.core.errors import CorruptEntryError
from tacticopt.core.records.request import Target
from tacticopt.core.records.serving import Goal
from tacticopt.nightly.results import ModelResult
from tacticopt.serving.job import (
    EntryPlanning,
    PlanJob,
    PlanningResult,
    UnmetGoalError,
    plan_in_worker,
)
from tacticopt.serving.load_generator import FEWEST_REQUESTS
from tacticopt.serving.planner import DEFAULT_BUDGET_S
from tacticopt.store.entry import Entry, intact_plan, read_plan, write_plan
from tacticopt.store.names import Names
from tacticopt.store.store import Store
from tacticopt.tuning.lifecycle import Search
from tacticopt.tuning.stored import with_dimensions

# A plan that takes this many times its expected time has hung.
_PATIENCE = 20


def goal_to_renew(store: Store, name: str, target: Target) -> Goal | None:
    """The goal of the name's latest plan, on this target or else on another, such as an older one.

    It is read from the history, so that a night after a kill or a failure finds it again.
    """
    names = Names(store)
    found = []
    for naming in names.namings(name):
        folders = (names.folder_of(naming, place) for place in range(len(naming.reigns)))
        plans = [plan for folder in folders if folder and (plan := intact_plan(folder))]
        found += [(naming.target == target, plan.created, plan.goal) for plan in plans[-1:]]
    return max(found, key=lambda each: each[:2])[2] if found else None


def renew_plan(result: ModelResult, entry: Entry, goal: Goal, search: Search) -> ModelResult:
    search.progress.stage(f"Planning for {goal}")
    expected_s = DEFAULT_BUDGET_S + FEWEST_REQUESTS * entry.record.outcome.median_ms / 1000

    def in_worker(job: PlanJob) -> PlanningResult:
        with search.workers_for(entry) as (workers, _):
            return workers.call(plan_in_worker, job, _PATIENCE * expected_s)

    plugins = search.task.resolved.plugins
    planning = EntryPlanning(with_dimensions(entry), goal, DEFAULT_BUDGET_S, plugins)
    try:
        plan = planning.run(in_worker)
    except UnmetGoalError as error:
        detail = f"{result.detail} Its serving plan could not be renewed. {error.cause}"
        return replace(result, detail=detail, exit_status=max(result.exit_status, 1))
    write_plan(entry.folder, plan)
    return replace(result, detail=f"{result.detail} Its serving plan was renewed: {plan}.")


def with_plan(result: ModelResult) -> ModelResult:
    """The result with its entry's plan in brief, or with the reason why that cannot be read."""
    try:
        plan = read_plan(result.entry) if result.entry else None
    except CorruptEntryError as error:
        return replace(result, detail=f"{result.detail} {error.cause} {error.cure}")
    return replace(result, rate_per_s=plan.rate_per_s, p99_ms=plan.p99_ms) if plan else result
