"""Charts of the result: against the baselines, step by step, and over the nights."""

import math
from collections.abc import Sequence
from datetime import datetime, timedelta

import numpy as np
from matplotlib import dates

from tacticopt.core.text import format_ms
from tacticopt.report.html.charts.canvas import COLOURS, Canvas, chart
from tacticopt.report.html.history import Move
from tacticopt.report.html.runners import Runner, Step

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
def waterfall(steps: Sequence[Step]) -> Canvas:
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
