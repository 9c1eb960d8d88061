"""Serving plans made up for tests of what stores, exports and shows them."""

from dataclasses import replace

from tacticopt.core.records.serving import CurvePoint, Goal, LoadRun, ServiceTime, ServingPlan
from tacticopt.store.entry import write_plan


def made_up_plan(**changes):
    plan = ServingPlan(
        created="2026-01-01T00:00:00+00:00",
        goal=Goal(p99_ms=10.0),
        max_batch=4,
        contexts=2,
        queue_delay_ms=0.25,
        rate_per_s=5000.0,
        p99_ms=7.5,
        gpus=1,
        shapes={"x": (1, 16)},
        memory_bytes=1 << 20,
        seconds=30.0,
        service_times=(ServiceTime(2, 2, 1.0), ServiceTime(2, 4, 1.25)),
        runs=(None,),
        curve=(CurvePoint(100, 1), CurvePoint(6000, 30)),
        unplanned_curve=(CurvePoint(10, 1), CurvePoint(900, 30)),
    )
    plan = replace(plan, **changes)
    run = LoadRun(plan.config, plan.rate_per_s, 20_000, 2.0, plan.p99_ms, 3.0, True, True)
    return replace(plan, runs=(replace(run, rate_per_s=6000.0, p99_ms=15.0, passed=False), run))


def planned(entry, **changes):
    write_plan(entry.folder, made_up_plan(**changes))
    return entry
