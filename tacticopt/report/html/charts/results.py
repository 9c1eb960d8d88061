"""Charts of the result: against the baselines, step by step, over the nights, and under load."""

import math
from collections.abc import Sequence
from datetime import datetime, timedelta

import numpy as np
from matplotlib import dates

from tacticopt.core.records.serving import ServerConfig, ServingPlan, format_rate
from tacticopt.core.text import format_ms
from tacticopt.report.html.charts.canvas import COLOURS, Canvas, chart
from tacticopt.report.html.runners import GainStep, Runner
from tacticopt.report.html.subjects import Move

_BAR = 0.34


@chart
def latencies(runners: Sequence[Runner]) -> Canvas:
    canvas = Canvas()
    labels = [(runner.label, f"{format_ms(runner.latency.value)} ms") for runner in runners]
    axes = canvas.rows(labels, "latency (ms)")
    for row, runner in enumerate(runners):
        latency = runner.latency
        axes.barh(row, latency.value, _BAR, color=COLOURS[runner.roles[0]])
        if math.isfinite(latency.high):
            axes.plot([latency.low, latency.high], [row, row], "|-", color=COLOURS["ink"], lw=1)
    axes.set_xlim(left=0)
    return canvas


@chart
def waterfall(steps: Sequence[GainStep]) -> Canvas:
    canvas, first, last = Canvas(), steps[0].before_ms, steps[-1].after_ms
    labels = [
        ("default", f"{format_ms(first)} ms"),
        *((s.cause, f"{s.after_ms - s.before_ms:+.3g} ms") for s in steps),
        ("winner", f"{format_ms(last)} ms"),
    ]
    axes = canvas.rows(labels, "latency (ms)")
    axes.barh(0, first, _BAR, color=COLOURS["default"])
    for row, step in enumerate(steps, 1):
        colour = COLOURS["good" if step.gain >= 1 else "bad"]
        axes.barh(row, step.before_ms, _BAR, color=COLOURS["band"])
        axes.barh(row, step.after_ms - step.before_ms, _BAR, left=step.before_ms, color=colour)
    axes.barh(len(steps) + 1, last, _BAR, color=COLOURS["winner"])
    axes.set_xlim(0, max(first, *(step.after_ms for step in steps)))
    return canvas


@chart
def history(moves: Sequence[Move], today: datetime) -> Canvas:
    canvas = Canvas()
    (axes,) = canvas.panels(1, 150)
    # Another machine's clock may have been ahead, and the axis needs some length.
    end = max(today, max(move.when for move in moves) + timedelta(minutes=10))
    days = np.array([when.timestamp() for when in (*(move.when for move in moves), end)]) / 86400
    times = [move.ms for move in moves]
    axes.step(days, [*times, times[-1]], where="post", color=COLOURS["winner"])
    for day, move in zip(days, moves, strict=False):
        tip = canvas.tip(f"{move.when:%Y-%m-%d %H:%M}: {format_ms(move.ms)} ms, {move.cause}")
        axes.plot(day, move.ms, "o", color=COLOURS["winner"], markersize=5, gid=tip)
    locator = dates.AutoDateLocator(tz="UTC", minticks=2, maxticks=5)  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, "UTC"))  # type: ignore[no-untyped-call]
    axes.set(ylim=(0, 1.15 * max(times)), title="latency (ms)")
    axes.grid(axis="y")
    return canvas


@chart
def p99_by_rate(plan: ServingPlan) -> Canvas:
    canvas = Canvas()
    (axes,) = canvas.panels(1, 200)
    curves = [("plan", "winner", plan.curve)]
    if plan.config != ServerConfig():
        curves.append(("no plan", "default", plan.unplanned_curve))
    for label, role, curve in curves:
        rates, p99s = [point.rate_per_s for point in curve], [point.p99_ms for point in curve]
        axes.plot(rates, p99s, color=COLOURS[role], label=label)
    top = 2 * max(plan.goal.p99_ms or 0.0, plan.p99_ms)
    if limit_ms := plan.goal.p99_ms:
        # A limit far above anything that was measured would flatten the curves.
        top = min(top, 10 * plan.p99_ms)
        axes.axhline(limit_ms, color=COLOURS["bad"], linestyle="--", lw=1, label="limit")
    for run in plan.runs:
        if run.config == plan.config and run.p99_ms < top:
            tip = f"{format_rate(run.rate_per_s)} requests/s: p99 {format_ms(run.p99_ms)} ms"
            mark, role = ("D", "ink") if run is plan.runs[-1] else ("o", "muted")
            axes.plot(run.rate_per_s, run.p99_ms, mark, ms=5, c=COLOURS[role], gid=canvas.tip(tip))
    axes.set(xlim=(0, None), ylim=(0, top), xlabel="requests a second", title="p99 (ms)")
    axes.legend(loc="lower right", bbox_to_anchor=(1.04, 1), ncols=3, handlelength=1.2)
    axes.grid(axis="y")
    return canvas
